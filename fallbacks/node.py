"""Adds a recipe's launches to the Inductor graph being lowered."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import empty_strided
from torch._inductor.virtualized import V

from flexind.fallbacks import cpp_wrapper, cuda, inductor_triton, python_wrapper, runtime, symbols
from flexind.fallbacks.package_inputs import check_package_inputs
from flexind.fallbacks.signature import Argument, Signature, Value, arguments
from flexind.templates.launch import Launch, Recipe, Scalar
from flexind.templates.tensor import Tensor


class LaunchNode(ir.ExternKernel):
    """One launch. It allocates nothing: its results are written through pointers to buffers that Inductor owns."""

    def __init__(self, launch: Launch, tensors: Mapping[str, ir.IRNode], device: torch.device, work: Hashable) -> None:
        self.launch, self.work = launch, work
        self.tensor_names = _names(launch)
        numbers = [sympy.sympify(value) for value in arguments(launch) if not isinstance(value, Tensor | float)]
        super().__init__(None, ir.NoneLayout(device=device), [tensors[name] for name in self.tensor_names], numbers)
        written = {tensors[name].get_name(): tensors[name] for name in _names(launch, only_written=True)}
        self.mutation_outputs = [ir.MutationOutput(self.layout, buffer, self) for buffer in written.values()]
        V.graph.register_operation(self)

    @property
    def tensors(self) -> dict[str, ir.IRNode]:
        return dict(zip(self.tensor_names, self.inputs, strict=True))

    def get_outputs(self) -> list[ir.Buffer]:
        return list(self.mutation_outputs)

    def codegen(self, wrapper: Any) -> None:
        values = [self._value(argument) for argument in arguments(self.launch)]
        symbols.require_bound(wrapper, self.launch.kernel.name, [v for v in values if isinstance(v, sympy.Basic)])
        signature, device = Signature.of(self.launch), self.get_device()
        arch = runtime.nvidia_arch(device)
        if not V.graph.cpp_wrapper:
            python_wrapper.write_call(wrapper, signature, values, arch)
        elif runtime.takes_addresses(signature.kernel, arch):
            cpp_wrapper.write_call(wrapper, signature, values, arch)
        else:
            inductor_triton.write_call(wrapper, signature, values, device)

    def _value(self, argument: Argument) -> Value:
        if isinstance(argument, Tensor):
            return self.tensors[argument.name]
        return argument if isinstance(argument, float) else V.graph.sizevars.simplify(sympy.sympify(argument))


def emit(recipe: Recipe, tensors: Mapping[str, ir.IRNode], device: torch.device) -> None:
    """Allocates the scratch and adds the launches. `tensors` holds every other tensor that they name.

    Each must be realised, with the frozen layout that the recipe was made for.
    """
    check_package_inputs()
    scratch = {tensor.name: tensor for tensor in recipe.scratch}
    bound: dict[str, ir.IRNode] = {}
    for launch in recipe.launches:
        names = _names(launch)
        bound |= {name: _storage(tensors[name]) for name in names if name not in bound and name not in scratch}
        fresh = [name for name in names if name not in bound]
        work = _work(launch, bound, scratch) if launch.shared else None
        if work is not None and (earlier := _already_done(work)):
            bound |= {name: earlier.inputs[names.index(name)] for name in fresh}
            continue
        bound |= {name: _allocate(scratch[name], device) for name in fresh}
        LaunchNode(launch, bound, device, work)
        if (arch := runtime.nvidia_arch(device)) is not None:
            cuda.binary(Signature.of(launch), arch)  # Compiles while Inductor goes on with the graph.


def _names(launch: Launch, *, only_written: bool = False) -> list[str]:
    pointers = (parameter for parameter in launch.parameters if not isinstance(parameter, Scalar))
    return list(dict.fromkeys(pointer.tensor.name for pointer in pointers if pointer.writes or not only_written))


def _storage(node: ir.IRNode) -> ir.IRNode:
    return ir.InputsKernel.unwrap_storage_for_input(ir.ExternKernel.realize_input(node))


def _allocate(tensor: Tensor, device: torch.device) -> ir.IRNode:
    sizes, strides = (list(map(sympy.sympify, values)) for values in (tensor.sizes, tensor.strides))
    return _storage(empty_strided(sizes, strides, dtype=tensor.dtype, device=device))


def _work(launch: Launch, bound: Mapping[str, ir.IRNode], scratch: Mapping[str, Tensor]) -> Hashable:
    """Equal for launches that fill their scratch alike, whatever their recipes call the tensors."""
    names = _names(launch)
    places = tuple(
        (bound[name].get_name(), bound[name].get_layout().offset)
        if name in bound
        else (scratch[name].sizes, scratch[name].strides)
        for name in names
    )
    values = tuple(names.index(value.name) if isinstance(value, Tensor) else value for value in arguments(launch))
    return Signature.of(launch), places, values


def _already_done(work: Hashable) -> LaunchNode | None:
    """The earlier launch of this work, unless the graph has changed one of its tensors in place since."""
    changed: set[str] = set()
    for operation in reversed(V.graph.operations):
        if isinstance(operation, LaunchNode) and operation.work is not None:
            if operation.work == work:
                return None if changed & {node.get_name() for node in operation.inputs} else operation
        else:
            changed.update(name for output in operation.get_outputs() for name in output.get_mutation_names())
    return None
