"""Which part of an attention call this rank computes, and the local tensors that it needs for it."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from flexind.lowerings import compat

BATCH, HEADS, SEQUENCE = range(3)


def quotients(indices: Tensor, divisor: int) -> Tensor:
    """Given `arange(n) // divisor`, Inductor's C++ would split the loop by the divisor and drop its remainder."""
    return (2 * indices + 1) // (2 * divisor)


@dataclass(frozen=True)
class Span:
    start: int
    size: int

    def indices(self, device: torch.device) -> Tensor:
        return torch.arange(self.start, self.start + self.size, dtype=torch.int32, device=device)


@dataclass(frozen=True)
class Shards:
    """Every score is computed by the rank that holds its query, so the query's placements divide the work."""

    mesh: DeviceMesh
    axes: tuple[int | None, ...]
    """For each dimension of the mesh, the query's axis that it splits. Along the others, ranks repeat the work."""
    sizes: tuple[int, ...]
    """The query's global batch, heads and length."""
    heads_inside: bool
    """The query lies in memory as (batch, position, head, dim), and so does the output."""

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor) -> Shards:
        mesh, *others = (tensor.device_mesh for tensor in (query, key, value) if isinstance(tensor, DTensor))
        if any(other != mesh for other in others):
            raise ValueError(f"query, key and value must lie on one device mesh, but they lie on {[mesh, *others]}")
        for length in (query.size(2), key.size(2)):
            compat.guard_dtensor_size(length)
        queries, keys = (_on_mesh(tensor, mesh).placements for tensor in (query, key))
        axes = tuple(map(_split_axis, queries, keys))
        return cls(mesh, axes, tuple(query.shape[:3]), query.stride(1) < query.stride(2))

    def mesh_dims(self, axis: int) -> list[int]:
        """Those that split the axis, outermost first."""
        return [dim for dim, split in enumerate(self.axes) if split == axis and self.mesh.size(dim) > 1]

    def ranks(self, axis: int) -> int:
        return math.prod(self.mesh.size(dim) for dim in self.mesh_dims(axis))

    def spans(self, axis: int, size: int) -> list[Span]:
        """The whole of an axis of this size, then what is left to this rank after each of `mesh_dims`."""
        spans = [Span(0, size)]
        for dim in self.mesh_dims(axis):
            coordinate = self.mesh.get_coordinate()[dim]  # type: ignore[index]
            left, offset = Shard.local_shard_size_and_offset(spans[-1].size, self.mesh.size(dim), coordinate)
            spans.append(Span(spans[-1].start + offset, left))
        return spans

    def span(self, axis: int) -> Span:
        return self.spans(axis, self.sizes[axis])[-1]

    def position(self, axis: int) -> int:
        """This rank's place among those that split the axis."""
        return self.spans(axis, self.ranks(axis))[-1].start

    def local(self, tensor: Tensor, split: Container[int] = (BATCH, HEADS, SEQUENCE)) -> Tensor:
        """This rank's part along the `split` axes, and all of the others. Ranks that share a part sum its gradient."""
        source = _on_mesh(tensor, self.mesh)
        placements = self._placements(split)
        if source.placements != placements or source is not tensor:
            source = redistributed(source, placements)
        summed = [axis is not None and axis not in split for axis in self.axes]
        grads = [Partial() if sums else placement for sums, placement in zip(summed, placements, strict=True)]
        return source.to_local(grad_placements=grads)

    def local_keys(self, tensor: Tensor) -> Tensor:
        """All the keys or values of this rank's queries, with heads that form GQA groups with the local queries."""
        split = [BATCH] if tensor.size(0) == self.sizes[BATCH] else []
        group = self.sizes[HEADS] // tensor.size(1)
        if group == 1 or tensor.size(1) % self.ranks(HEADS) == 0:
            return self.local(tensor, [*split, HEADS])
        whole, heads = self.local(tensor, split), self.span(HEADS)
        first, last = heads.start // group, (heads.start + heads.size - 1) // group
        local_group = math.gcd(group, heads.start, heads.size)
        if first >= last or local_group == group:
            return whole[:, first : last + 1 if heads.size else first]
        return whole.index_select(1, quotients(heads.indices(whole.device)[::local_group], group))

    def local_capture(self, capture: Any) -> Any:
        """Mods use global indices, so each rank needs the whole of a tensor that they read."""
        if isinstance(capture, DTensor):
            whole = redistributed(capture, [Replicate()] * capture.device_mesh.ndim)
            capture = whole if whole.device_mesh == self.mesh else whole.to_local()
        is_shared = isinstance(capture, DTensor) or (isinstance(capture, Tensor) and capture.requires_grad)
        return self.local(capture, ()) if is_shared else capture

    def result(self, local: Tensor) -> DTensor:
        """The output or a row statistic, placed as the work was."""
        shape = (*self.sizes, *local.shape[3:])
        order = [0, 2, 1, 3] if self.heads_inside and local.dim() == 4 else list(range(local.dim()))
        # Each of the two orders is its own inverse.
        strides = tuple(math.prod(shape[axis] for axis in order[place + 1 :]) for place in order)
        local = local.permute(order).contiguous().permute(order)
        placements = self._placements((BATCH, HEADS, SEQUENCE))
        return DTensor.from_local(local, self.mesh, placements, shape=torch.Size(shape), stride=strides)

    def _placements(self, split: Container[int]) -> tuple[Placement, ...]:
        return tuple(Shard(axis) if axis is not None and axis in split else Replicate() for axis in self.axes)


def redistributed(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    """`DTensor.redistribute`, by one mesh dimension at a time where several split an axis unevenly.

    If those dimensions have been flattened, torch 2.11 to 2.16 merge their gathers into one, which misplaces rows.
    """
    mesh, current = tensor.device_mesh, list(tensor.placements)
    splits = [
        (size, [mesh.size(dim) for dim, placement in enumerate(side) if placement.is_shard(axis)])
        for side in (current, placements)
        for axis, size in enumerate(tensor.shape)
    ]
    if not any(len(ranks) > 1 and size % math.prod(ranks) for size, ranks in splits):
        return tensor.redistribute(placements=placements)
    gathers = [(dim, Replicate()) for dim in reversed(range(mesh.ndim)) if current[dim] != placements[dim]]
    for dim, placement in [*gathers, *enumerate(placements)]:
        current[dim] = placement
        tensor = tensor.redistribute(placements=tuple(current))
    return tensor


def _on_mesh(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    """A plain tensor is global: every rank holds the same."""
    return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh)


def _split_axis(query: Placement, key: Placement) -> int | None:
    if type(query) is Shard and query.dim in (BATCH, HEADS, SEQUENCE):
        return query.dim
    # Cutting up a query is cheaper than gathering keys.
    return key.dim if type(key) is Shard and key.dim in (BATCH, HEADS) else None
