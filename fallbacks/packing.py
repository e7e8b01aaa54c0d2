"""Packs scratch tensors into fewer buffers. An allocation costs the host about as much as a launch does."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import sympy
import torch

from flexind.fallbacks.signature import Part, tensor_names
from flexind.templates.launch import Parameter, Recipe, Scalar
from flexind.templates.tensor import Size, Tensor, ceil_div

_ALIGNMENT_BYTES = 128


def packed(recipe: Recipe) -> Recipe:
    """What a shared launch fills may outlive the recipe, so it has a buffer of its own. All the rest has another."""
    shared = [tensor_names([launch], only_written=True) for launch in recipe.launches if launch.shared]
    groups: dict[int | None, list[Tensor]] = defaultdict(list)
    for tensor in recipe.scratch:
        groups[next((number for number, names in enumerate(shared) if tensor.name in names), None)].append(tensor)
    places: dict[str, tuple[str, Size]] = {}
    buffers = []
    for first, *others in groups.values():
        end: Size = 0
        for tensor in (first, *others):
            places[tensor.name] = first.name, end
            end += ceil_div(_span(tensor) * tensor.dtype.itemsize, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        buffers.append(Tensor.contiguous(first.name, torch.uint8, [end]) if others else first)

    def moved(parameter: Parameter) -> Parameter:
        if isinstance(parameter, Scalar) or parameter.tensor.name not in places:
            return parameter
        old = parameter.tensor
        name, offset = places[old.name]
        return replace(parameter, tensor=Part(name, old.dtype, old.sizes, old.strides, old.aligned, offset))

    launches = tuple(replace(launch, parameters=tuple(map(moved, launch.parameters))) for launch in recipe.launches)
    return replace(recipe, launches=launches, scratch=tuple(buffers))


def _span(tensor: Tensor) -> Size:
    """At least the elements from its first to its last."""
    if tensor == Tensor.contiguous(tensor.name, tensor.dtype, tensor.sizes):
        return tensor.numel
    steps = zip(tensor.sizes, tensor.strides, strict=True)
    return 1 + sum(sympy.Max(size - 1, 0) * stride for size, stride in steps)
