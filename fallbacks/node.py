"""The operations that a recipe adds to an Inductor graph."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.virtualized import V

from flexind.fallbacks import cpp_wrapper, inductor_triton, python_wrapper, runtime, symbols
from flexind.fallbacks.signature import Argument, Signature, Value, arguments, tensor_names
from flexind.templates.launch import Launch, Recipe
from flexind.templates.tensor import Tensor


class _Node(ir.ExternKernel):
    """It allocates nothing: its results are written through pointers to buffers that Inductor owns."""

    def __init__(
        self, read: Sequence[ir.IRNode], written: Iterable[ir.IRNode], sizes: Sequence[sympy.Expr], device: torch.device
    ) -> None:
        super().__init__(None, ir.NoneLayout(device=device), read, sizes)
        buffers = {node.get_name(): node for node in written}
        self.mutation_outputs = [ir.MutationOutput(self.layout, buffer, self) for buffer in buffers.values()]
        V.graph.register_operation(self)

    def get_outputs(self) -> list[ir.Buffer]:
        return list(self.mutation_outputs)


class TuneNode(_Node):
    """Chooses among recipes. Their launches read the `token`, which keeps them behind this node."""

    def __init__(
        self, recipes: Sequence[Recipe], tensors: Mapping[str, ir.IRNode], token: ir.IRNode, device: torch.device
    ) -> None:
        self.recipes = [dataclasses.replace(recipe, config=str(recipe.config)) for recipe in recipes]
        self.key, self.names, self.token = repr(self.recipes), list(tensors), token
        sizes = [size for recipe in recipes for launch in recipe.launches for size in _sizes(launch)]
        sizes += [size for recipe in recipes for one in recipe.scratch for size in (*one.sizes, *one.strides)]
        used = sorted({symbol for size in sizes for symbol in sympy.sympify(size).free_symbols}, key=str)
        super().__init__([*tensors.values(), token], [token], used, device)

    def tuner(self, wrapper: Any) -> str:
        """Layers with equal recipes have one tuner, so they choose alike and can share launches."""
        if self.key not in wrapper.src_to_kernel:
            name = wrapper.src_to_kernel[self.key] = f"flexind_tuner_{wrapper.next_kernel_suffix()}"
            wrapper.add_import_once("from flexind.fallbacks.tuner import Tuner as FlexindTuner")
            wrapper.define_kernel(name, f"FlexindTuner({pickle.dumps(self.recipes)!r})", gpu=False)
        return str(wrapper.src_to_kernel[self.key])

    def codegen(self, wrapper: Any) -> None:
        tuner = self.tuner(wrapper)
        values = {symbol.name: V.graph.sizevars.simplify(symbol) for symbol in self.constant_args}
        symbols.require_bound(wrapper, tuner, values.values())
        tensors = (f"{name!r}: {node.codegen_reference()}" for name, node in zip(self.names, self.inputs, strict=False))
        sizes = (f"{name!r}: {pexpr(value)}" for name, value in values.items())
        wrapper.writeline(f"if {tuner}.choice is None: {tuner}.tune({{{', '.join(tensors)}}}, {{{', '.join(sizes)}}})")


@dataclass(frozen=True)
class Gate:
    """A launch runs only if its recipe is the one chosen."""

    tuning: TuneNode
    recipe: int
    launch: int


class LaunchNode(_Node):
    def __init__(
        self, launch: Launch, tensors: Mapping[str, ir.IRNode], device: torch.device, work: Hashable, gate: Gate | None
    ) -> None:
        self.launch, self.work, self.gate = launch, work, gate
        read = [tensors[name] for name in tensor_names([launch])] + ([gate.tuning.token] if gate else [])
        written = [tensors[name] for name in tensor_names([launch], only_written=True)]
        super().__init__(read, written, _sizes(launch), device)

    def codegen(self, wrapper: Any) -> None:
        values = [self._value(argument) for argument in arguments(self.launch)]
        symbols.require_bound(wrapper, self.launch.kernel.name, [v for v in values if isinstance(v, sympy.Basic)])
        signature, device = Signature.of(self.launch), self.get_device()
        arch = runtime.nvidia_arch(device)
        if self.gate is not None:
            tuner, printed = self.gate.tuning.tuner(wrapper), python_wrapper.print_values(signature, values, arch)
            wrapper.writeline(
                f"if {tuner}.choice == {self.gate.recipe}: {tuner}.functions[{self.gate.launch}]({printed})"
            )
        elif not V.graph.cpp_wrapper:
            python_wrapper.write_call(wrapper, signature, values, arch)
        elif runtime.takes_addresses(signature.kernel, arch):
            cpp_wrapper.write_call(wrapper, signature, values, arch)
        else:
            inductor_triton.write_call(wrapper, signature, values, device)

    def _value(self, argument: Argument) -> Value:
        if isinstance(argument, Tensor):
            return self.inputs[tensor_names([self.launch]).index(argument.name)]
        return argument if isinstance(argument, float) else V.graph.sizevars.simplify(sympy.sympify(argument))


def _sizes(launch: Launch) -> list[sympy.Expr]:
    return [sympy.sympify(value) for value in arguments(launch) if not isinstance(value, Tensor | float)]
