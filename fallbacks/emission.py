"""Adds a recipe's scratch and launches to the Inductor graph being lowered."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.lowering import empty_strided
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Min

from flexind.fallbacks import runtime
from flexind.fallbacks.node import LaunchNode, Place, TuneNode
from flexind.fallbacks.package_inputs import check_package_inputs
from flexind.fallbacks.packing import packed
from flexind.fallbacks.signature import Signature, arguments, offset_bytes, tensor_names
from flexind.templates.launch import Launch, Recipe
from flexind.templates.tensor import Size, Tensor


def tunes() -> bool:
    """Whether the graph asks for timed choices. A C++ wrapper cannot make them, and they may differ between runs."""
    repeatable = config.deterministic or torch.are_deterministic_algorithms_enabled()
    return config.max_autotune and not (V.graph.cpp_wrapper or repeatable)


def emit(
    recipe: Recipe,
    tensors: Mapping[str, ir.IRNode],
    device: torch.device,
    alternatives: Sequence[Recipe] = (),
    *,
    unless_zero: Size = 1,
    expected: Sequence[Launch] = (),
) -> None:
    """`tensors` holds all that the launches name beside scratch: realised, in the layouts that they were made for.

    Where `tunes()`, there may be other recipes for the same results. The fastest on the first call then runs.
    Nothing is launched in a call where the size `unless_zero` is zero.
    The kernels of `expected` launches, which a later graph is likely to hold, may be compiled beside these.
    """
    check_package_inputs(device)
    recipes, place = [recipe, *alternatives], Place(device, unless_zero)
    given = {name: node for one in recipes for name, node in _given(one, tensors).items()}
    if alternatives:
        token = _allocate(Tensor.contiguous("token", torch.uint8, [1]), device)
        place = replace(place, tuning=TuneNode(recipes, given, token, place))
    else:
        runtime.compile_ahead(recipe.launches, device, expected)
    for choice, one in enumerate(recipes):
        _add(one, _given(one, given), replace(place, choice=choice))


def _given(recipe: Recipe, tensors: Mapping[str, ir.IRNode]) -> dict[str, ir.IRNode]:
    scratch = {tensor.name for tensor in recipe.scratch}
    return {name: _storage(tensors[name]) for name in tensor_names(recipe.launches) if name not in scratch}


def _add(recipe: Recipe, given: Mapping[str, ir.IRNode], place: Place) -> None:
    if all(runtime.takes_addresses(launch.kernel, runtime.nvidia_arch(place.device)) for launch in recipe.launches):
        recipe = packed(recipe)
    scratch, bound = {tensor.name: tensor for tensor in recipe.scratch}, dict(given)
    stream = V.graph.current_node.meta.get("custom", {}).get("stream")
    for position, launch in enumerate(recipe.launches):
        names = tensor_names([launch])
        fresh = [name for name in names if name not in bound]
        work = (_work(launch, bound, scratch), place.key, stream) if launch.shared else None
        if work is not None and (earlier := _already_done(work)):
            bound |= {name: earlier.inputs[names.index(name)] for name in fresh}
        else:
            bound |= {name: _allocate(_if_launched(scratch[name], place), place.device) for name in fresh}
            LaunchNode(recipe, position, bound, place, work)


def _storage(node: ir.IRNode) -> ir.IRNode:
    # Not realize_input: it copies a bare buffer, and a result would be written to the copy.
    node.realize()
    return ir.InputsKernel.unwrap_storage_for_input(node)


def _if_launched(scratch: Tensor, place: Place) -> Tensor:
    """It is empty in a call that launches nothing."""
    return replace(scratch, sizes=(scratch.sizes[0] * Min(place.unless_zero, 1), *scratch.sizes[1:]))


def _allocate(tensor: Tensor, device: torch.device) -> ir.IRNode:
    sizes, strides = (list(map(sympy.sympify, values)) for values in (tensor.sizes, tensor.strides))
    return _storage(empty_strided(sizes, strides, dtype=tensor.dtype, device=device))


def _work(launch: Launch, bound: Mapping[str, ir.IRNode], scratch: Mapping[str, Tensor]) -> Hashable:
    """Equal for launches that fill their scratch alike, whatever their recipes call the tensors."""
    names = tensor_names([launch])
    places = tuple(
        (bound[name].get_name(), bound[name].get_layout().offset)
        if name in bound
        else (scratch[name].sizes, scratch[name].strides)
        for name in names
    )
    values = tuple(
        (names.index(value.name), offset_bytes(value)) if isinstance(value, Tensor) else value
        for value in arguments(launch)
    )
    return Signature.of(launch), places, values


def _already_done(work: Hashable) -> LaunchNode | None:
    """The earlier launch of this work, unless the graph has changed one of its inputs in place since."""
    changed: set[str] = set()
    for operation in reversed(V.graph.operations):
        if isinstance(operation, LaunchNode) and operation.work is not None:
            if operation.work == work:
                filled = {name for output in operation.get_outputs() for name in output.get_mutation_names()}
                return None if changed & {node.get_name() for node in operation.inputs} - filled else operation
        else:
            changed.update(name for output in operation.get_outputs() for name in output.get_mutation_names())
    return None
