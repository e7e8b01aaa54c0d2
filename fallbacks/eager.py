"""Runs a recipe with static sizes on real tensors, outside any graph. For tuning and tests."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch._inductor.async_compile import AsyncCompile

from flexind.fallbacks import runtime
from flexind.fallbacks.signature import Argument, Signature, arguments
from flexind.templates.launch import Launch, Recipe
from flexind.templates.tensor import Tensor


class BoundRecipe:
    """A recipe compiled for the tensors' device, with its scratch. Calling it launches on the current stream."""

    def __init__(self, recipe: Recipe, tensors: Mapping[str, torch.Tensor]) -> None:
        device = next(iter(tensors.values())).device
        self._arch = runtime.nvidia_arch(device)
        pending = [runtime.start(Signature.of(launch), self._arch, AsyncCompile()) for launch in recipe.launches]
        self.tensors = {**tensors, **{tensor.name: allocate(tensor, device) for tensor in recipe.scratch}}
        self.launches = [self._bind(launch, finish()) for launch, finish in zip(recipe.launches, pending, strict=True)]

    def __call__(self) -> None:
        for launch in self.launches:
            launch()

    def _bind(self, launch: Launch, function: Callable[..., None]) -> Callable[[], None]:
        addresses = runtime.takes_addresses(launch.kernel, self._arch)

        def value(argument: Argument, word: torch.dtype | None) -> torch.Tensor | float:
            if isinstance(argument, Tensor):
                return self.tensors[argument.name].data_ptr() if addresses else self.tensors[argument.name]
            return float(argument) if word is not None and word.is_floating_point else int(argument)

        values = list(map(value, arguments(launch), Signature.of(launch).words))
        return lambda: function(*values)


def allocate(tensor: Tensor, device: torch.device) -> torch.Tensor:
    sizes, strides = (list(map(int, values)) for values in (tensor.sizes, tensor.strides))
    return torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=device)
