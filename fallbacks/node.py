"""The operations that a recipe adds to an Inductor graph."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, override

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.virtualized import V

from flexind.fallbacks import cpp_wrapper, inductor_triton, python_wrapper, runtime, symbols
from flexind.fallbacks.signature import Address, Argument, Call, Signature, Value, arguments, offset_bytes, tensor_names
from flexind.templates.launch import Launch, Recipe
from flexind.templates.tensor import Size, Tensor


class _Node(ir.ExternKernel):
    """It allocates nothing: its results are written through pointers to buffers that Inductor owns."""

    inputs: Sequence[ir.IRNode]

    def __init__(
        self, read: Sequence[ir.IRNode], written: Iterable[ir.IRNode], sizes: Sequence[sympy.Expr], device: torch.device
    ) -> None:
        super().__init__(None, ir.NoneLayout(device=device), read, sizes)
        buffers = {node.get_name(): node for node in written}
        self.mutation_outputs = [ir.MutationOutput(self.layout, buffer, self) for buffer in buffers.values()]
        V.graph.register_operation(self)

    @override
    def get_outputs(self) -> list[ir.Buffer]:
        return list(self.mutation_outputs)


class TuneNode(_Node):
    """Chooses among recipes. Their launches read the `token`, which keeps them behind this node."""

    def __init__(
        self, recipes: Sequence[Recipe], tensors: Mapping[str, ir.IRNode], token: ir.IRNode, place: Place
    ) -> None:
        self.recipes = [dataclasses.replace(recipe, config=str(recipe.config)) for recipe in recipes]
        self.key, self.names, self.token, self.place = repr(self.recipes), list(tensors), token, place
        sizes = [size for recipe in recipes for launch in recipe.launches for size in _sizes(launch)]
        sizes += [size for recipe in recipes for one in recipe.scratch for size in (*one.sizes, *one.strides)]
        used = {symbol for size in (*sizes, place.unless_zero) for symbol in sympy.sympify(size).free_symbols}
        super().__init__([*tensors.values(), token], [token], sorted(used, key=str), place.device)

    def tuner(self, wrapper: Any) -> str:
        """Layers with equal recipes have one tuner, so they choose alike and can share launches."""
        if self.key not in wrapper.src_to_kernel:
            name = wrapper.src_to_kernel[self.key] = f"flexind_tuner_{wrapper.next_kernel_suffix()}"
            wrapper.add_import_once("from flexind.fallbacks.tuner import Tuner as FlexindTuner")
            wrapper.define_kernel(name, f"FlexindTuner({pickle.dumps(self.recipes)!r})", gpu=False)
        return str(wrapper.src_to_kernel[self.key])

    @override
    def codegen(self, wrapper: Any) -> None:
        tuner = self.tuner(wrapper)
        symbols.require_bound(wrapper, tuner, map(_simple, self.constant_args))
        tensors = (f"{name!r}: {node.codegen_reference()}" for name, node in zip(self.names, self.inputs, strict=False))
        sizes = (f"{symbol.name!r}: {pexpr(_simple(symbol))}" for symbol in self.constant_args)
        tune = f"{tuner}.tune({{{', '.join(tensors)}}}, {{{', '.join(sizes)}}})"
        wrapper.writeline(python_wrapper.guarded(tune, _simple(self.place.unless_zero), f"{tuner}.choice is None"))


@dataclass(frozen=True)
class Place:
    """Where, and whether, a recipe's launches run."""

    device: torch.device
    unless_zero: Size
    tuning: TuneNode | None = None
    choice: int = 0
    """What `tuning` must have chosen."""

    @property
    def key(self) -> Hashable:
        return self.unless_zero, self.tuning and self.tuning.key, self.choice


class LaunchNode(_Node):
    def __init__(
        self, recipe: Recipe, position: int, tensors: Mapping[str, ir.IRNode], place: Place, work: Hashable
    ) -> None:
        self.launch, self.position, self.place, self.work = recipe.launches[position], position, place, work
        self.names = tensor_names([self.launch])
        read = [tensors[name] for name in self.names] + ([place.tuning.token] if place.tuning else [])
        written = [tensors[name] for name in tensor_names([self.launch], only_written=True)]
        super().__init__(read, written, [*_sizes(self.launch), sympy.sympify(place.unless_zero)], place.device)

    @override
    def codegen(self, wrapper: Any) -> None:
        launch, place = self.launch, self.place
        symbols.require_bound(wrapper, launch.kernel.name, map(_simple, self.constant_args))
        values = tuple(map(self._value, arguments(launch)))
        call = Call(Signature.of(launch), values, runtime.nvidia_arch(place.device), _simple(place.unless_zero))
        if place.tuning is not None:
            tuner = place.tuning.tuner(wrapper)
            statement = f"{tuner}.functions[{self.position}]({python_wrapper.print_values(call)})"
            wrapper.writeline(python_wrapper.guarded(statement, call.unless_zero, f"{tuner}.choice == {place.choice}"))
        elif not V.graph.cpp_wrapper:
            python_wrapper.write_call(wrapper, call)
        elif runtime.takes_addresses(launch.kernel, call.arch):
            cpp_wrapper.write_call(wrapper, call)
        else:
            inductor_triton.write_call(wrapper, call, place.device)

    def _value(self, argument: Argument) -> Value:
        if isinstance(argument, Tensor):
            return Address(self.inputs[self.names.index(argument.name)], _simple(offset_bytes(argument)))
        return argument if isinstance(argument, float) else _simple(argument)


def _sizes(launch: Launch) -> list[sympy.Expr]:
    values = (value for value in arguments(launch) if not isinstance(value, float))
    return [offset_bytes(value) if isinstance(value, Tensor) else sympy.sympify(value) for value in values]


def _simple(size: Size) -> sympy.Expr:
    return V.graph.sizevars.simplify(sympy.sympify(size))
