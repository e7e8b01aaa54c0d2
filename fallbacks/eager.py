"""Runs a recipe on real tensors, outside any graph. For tuning and tests."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import sympy
import torch
from torch._inductor.async_compile import AsyncCompile

from flexind.fallbacks import runtime
from flexind.fallbacks.signature import Argument, Signature, arguments
from flexind.templates.launch import Launch, Recipe
from flexind.templates.tensor import Size, Tensor


class BoundRecipe:
    """A recipe compiled for the tensors' device, with its scratch. Calling it launches on the current stream."""

    def __init__(
        self, recipe: Recipe, tensors: Mapping[str, torch.Tensor], symbols: Mapping[str, float] | None = None
    ) -> None:
        self._device = next(iter(tensors.values())).device
        self._arch, self._symbols = runtime.nvidia_arch(self._device), symbols or {}
        self.functions = compile_launches(recipe, self._device)
        self.tensors = {**tensors, **{tensor.name: self._allocate(tensor) for tensor in recipe.scratch}}
        self.launches = list(map(self._bind, recipe.launches, self.functions))

    def __call__(self) -> None:
        for launch in self.launches:
            launch()

    def _number(self, value: Size | float) -> sympy.Expr:
        expression = sympy.sympify(value)
        return expression.subs({symbol: self._symbols[symbol.name] for symbol in expression.free_symbols})

    def _allocate(self, tensor: Tensor) -> torch.Tensor:
        sizes, strides = ([int(self._number(size)) for size in extents] for extents in (tensor.sizes, tensor.strides))
        return torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=self._device)

    def _bind(self, launch: Launch, function: Callable[..., None]) -> Callable[[], None]:
        addresses = runtime.takes_addresses(launch.kernel, self._arch)

        def value(argument: Argument, word: torch.dtype | None) -> torch.Tensor | float:
            if isinstance(argument, Tensor):
                return self.tensors[argument.name].data_ptr() if addresses else self.tensors[argument.name]
            return (float if word is not None and word.is_floating_point else int)(self._number(argument))

        values = list(map(value, arguments(launch), Signature.of(launch).words))
        return lambda: function(*values)


def compile_launches(recipe: Recipe, device: torch.device) -> list[Callable[..., None]]:
    arch = runtime.nvidia_arch(device)
    pending = [runtime.start(Signature.of(launch), arch, AsyncCompile()) for launch in recipe.launches]
    return [finish() for finish in pending]
