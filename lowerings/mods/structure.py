"""The operations that move, gather or reduce elements. Each takes its `Step`, then the arguments of its ATen schema."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from flexind.lowerings.mods.arrays import Array, Entry, Index, Scope, Shape, combine, position
from flexind.templates.mods.build import Term, clamp, constant, convert, maximum, minimum, size, where
from flexind.templates.problem import Unsupported
from flexind.templates.tensor import Size


@dataclass(frozen=True)
class Step:
    """One operation of the graph, and its result as traced."""

    scope: Scope
    shape: Shape
    dtype: torch.dtype


def _put(index: Sequence[Any], dim: int, *values: Any) -> tuple[Any, ...]:
    """`index` with its item at `dim` replaced by any number of others."""
    dim %= len(index)
    return (*index[:dim], *values, *index[dim + 1 :])


def _moved(step: Step, x: Array, source: Callable[[Index], Index], target: Callable[[Index], Index]) -> Array:
    """A rearrangement: `source` maps its indices to those of `x`, and `target` back."""
    entries = x.entries and tuple((target(index), value) for index, value in x.entries)
    return replace(Array.of(step.shape, lambda index: x.at(source(index))), entries=entries)


def _regroup(index: Index, shape: Shape, new_shape: Shape) -> Index:
    """The same element in row-major order. Dimensions that both shapes begin or end with keep their indices."""
    old = [(i, extent) for i, extent in zip(index, shape, strict=True) if extent != 1]
    new = [axis for axis, extent in enumerate(new_shape) if extent != 1]
    result = [position(0)] * len(new_shape)
    for end in (0, -1):
        while old and new and old[end][1] == new_shape[new[end]]:
            result[new.pop(end)] = old.pop(end)[0]
    flat = position(0)
    for i, extent in old:
        flat = flat * size(extent) + i
    for axis in reversed(new):
        result[axis], flat = flat if axis == new[0] else flat % size(new_shape[axis]), flat // size(new_shape[axis])
    return tuple(result)


def _reshape(step: Step, x: Array, *_: Any, **__: Any) -> Array:
    return _moved(step, x, lambda i: _regroup(i, step.shape, x.shape), lambda i: _regroup(i, x.shape, step.shape))


def _permute(step: Step, x: Array, dims: Sequence[int]) -> Array:
    order = [dim % len(dims) for dim in dims]
    back = [order.index(axis) for axis in range(len(order))]
    return _moved(step, x, lambda i: tuple(i[axis] for axis in back), lambda i: tuple(i[axis] for axis in order))


def _flip(step: Step, x: Array, dims: Sequence[int]) -> Array:
    flipped = {dim % len(x.shape) for dim in dims}

    def mirror(index: Index) -> Index:
        return tuple(size(x.shape[axis] - 1) - i if axis in flipped else i for axis, i in enumerate(index))

    return _moved(step, x, mirror, mirror)


def _expand(step: Step, x: Array, *_: Any, **__: Any) -> Array:
    return x if x.shape == step.shape else Array.of(step.shape, x.broadcast_at)


def _scalar(value: Any) -> Term:
    return value.at(()) if isinstance(value, Array) else size(value)


def _select(step: Step, x: Array, dim: int, chosen: Any) -> Array:
    def at(index: Index) -> Term:
        axis = dim % len(x.shape)
        return x.at((*index[:axis], step.scope.checked(_scalar(chosen), x.shape[axis]), *index[axis:]))

    return Array.of(step.shape, at)


def _unbind(step: Step, x: Array, dim: int = 0) -> list[Array]:
    part = replace(step, shape=_put(x.shape, dim))
    return [_select(part, x, dim, place.constant) for (place,) in step.scope.every([x.shape[dim]])]


def _slice_start(start: Any, extent: Size) -> Term:
    first = _scalar(start or 0)
    return clamp(where(first < 0, first + size(extent), first), 0, size(extent))


def _slice(step: Step, x: Array, dim: int = 0, start: Any = None, end: Any = None, stride: Size = 1) -> Array:
    first = _slice_start(start, x.shape[dim])
    return Array.of(step.shape, lambda index: x.at(_put(index, dim, first + index[dim] * size(stride))))


def _split(step: Step, x: Array, widths: Any, dim: int = 0) -> list[Array]:
    if not isinstance(widths, Sequence):
        whole, rest = divmod(int(x.shape[dim]), int(widths))
        widths = [widths] * whole + [rest] * bool(rest)
    parts = zip(itertools.accumulate(widths, initial=0), widths, strict=False)
    return [_slice(replace(step, shape=_put(x.shape, dim, width)), x, dim, start) for start, width in parts]


def _cat(step: Step, parts: Sequence[Array], dim: int = 0) -> Array:
    def at(index: Index) -> Term:
        result, start = constant(0, step.dtype), position(0)
        for part in (part for part in parts if 0 not in part.shape):
            inside = clamp(index[dim] - start, 0, size(part.shape[dim] - 1))
            result = where(index[dim] >= start, part.at(_put(index, dim, inside)), result)
            start = start + size(part.shape[dim])
        return result

    return Array.of(step.shape, at)


def _indexer(step: Step, shape: Shape, indices: Sequence[Array | None]) -> Callable[[Index], Index]:
    """Maps an index of `x[indices]` to one of `x`, by NumPy's rules."""
    used = {axis: array for axis, array in enumerate(indices) if array is not None}
    rank = max((len(array.shape) for array in used.values()), default=0)
    first = min(used) if used and max(used) - min(used) + 1 == len(used) else 0

    def checked(axis: int, index: Index) -> Term:
        chosen = used[axis].broadcast_at(index)
        if chosen.dtype == torch.bool:
            raise Unsupported("it indexes with a boolean mask")
        return step.scope.checked(chosen, shape[axis])

    def source(index: Index) -> Index:
        inner, others = index[first : first + rank], iter(index[:first] + index[first + rank :])
        return tuple(checked(axis, inner) if axis in used else next(others) for axis in range(len(shape)))

    return source


def _index(step: Step, x: Array, indices: Sequence[Array | None]) -> Array:
    source = _indexer(step, x.shape, indices)
    return Array.of(step.shape, lambda index: x.at(source(index)))


def _gather(step: Step, x: Array, dim: int, chosen: Array, **_: Any) -> Array:
    return Array.of(step.shape, lambda i: x.at(_put(i, dim, step.scope.checked(chosen.at(i), x.shape[dim]))))


def _search(step: Step, edges: Array, values: Any, *, right: bool = False, side: Any = None, **more: Any) -> Array:
    """A binary search, which takes the same steps on every lane."""
    length, sizes = edges.shape[-1], step.scope.sizes
    bits = sizes.hint(length).bit_length()
    if more.get("sorter") is not None or not sizes.guard(length < 2**bits):
        raise Unsupported("it takes a sorter, or its boundaries have no bound on their number")

    def at(index: Index) -> Term:
        value, below = values.at(index) if isinstance(values, Array) else values, position(0)
        for bit in reversed(range(bits)):
            further = minimum(below + 2**bit, size(length))
            edge = edges.at((*index[: len(edges.shape) - 1], further - 1))
            below = where(edge > value if right or side == "right" else edge >= value, below, further)
        return below.to(step.dtype)

    return Array.of(step.shape, at)


def _added(step: Step, base: Array | None, values: Array, target: Callable[[Index], Index]) -> Array:
    entries: list[Entry] = [(target(index), value) for index, value in step.scope.entries(values)]
    return Array.sparse(step.shape, [*(step.scope.entries(base) if base else ()), *entries], step.dtype)


def _zeros_and_scatter(step: Step, shape: Shape, indices: Sequence[Array], values: Array) -> Array:
    return _added(step, None, values, _indexer(step, step.shape, indices))


def _index_put(step: Step, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False) -> Array:
    if not accumulate:
        raise Unsupported("it writes to a tensor")
    return _added(step, x, values, _indexer(step, step.shape, indices))


def _masked_index_put(step: Step, x: Array, mask: Array, indices: Sequence[Array | None], values: Array) -> Array:
    masked = Array.of(values.shape, lambda index: where(mask.broadcast_at(index), values.at(index), 0))
    return _index_put(step, x, indices, masked, accumulate=True)


def _zeros_only(x: Array) -> None:
    if x.entries != ():
        raise Unsupported("it writes to a tensor")


def _select_scatter(step: Step, x: Array, values: Array, dim: int, chosen: Any) -> Array:
    _zeros_only(x)
    axis, place = dim % len(x.shape), step.scope.checked(_scalar(chosen), x.shape[dim])
    return _added(step, None, values, lambda index: (*index[:axis], place, *index[axis:]))


def _slice_scatter(
    step: Step, x: Array, values: Array, dim: int = 0, start: Any = None, end: Any = None, stride: Size = 1
) -> Array:
    _zeros_only(x)
    first = _slice_start(start, x.shape[dim])
    return _added(step, None, values, lambda index: _put(index, dim, first + index[dim] * size(stride)))


def _filled(step: Step, value: Any) -> Array:
    term = convert(value.at(()) if isinstance(value, Array) else value, step.dtype)
    return Array.sparse(step.shape, (), step.dtype) if term.constant == 0 else Array.full(step.shape, term)


def _iota(traced: Step, length: Size, *, start: Size = 0, step: Size = 1, **_: Any) -> Array:
    return Array.of(traced.shape, lambda index: (index[0] * step + start).to(traced.dtype))


def _reduction(function: Callable[[Term, Term], Term], neutral: float) -> Callable[..., Array]:
    def reduce(step: Step, x: Array, dim: Any = None, keepdim: bool = False, **_: Any) -> Array:
        rank = len(x.shape)
        dims = [dim] if isinstance(dim, int) else dim or range(rank)
        axes = sorted({axis % rank for axis in dims}) if rank else []
        kept = [axis for axis in range(rank) if keepdim or axis not in axes]
        if x.entries is not None and function is operator.add:
            return _added(step, None, x, lambda i: tuple(position(0) if a in axes else i[a] for a in kept))

        def at(index: Index) -> Term:
            terms = []
            for inner in step.scope.every([x.shape[axis] for axis in axes]):
                places = dict(zip(kept, index, strict=True)) | dict(zip(axes, inner, strict=True))
                terms.append(x.at(tuple(places[axis] for axis in range(rank))).to(step.dtype))
            return combine(function, terms) if terms else constant(neutral, step.dtype)

        return Array.of(step.shape, at)

    return reduce


_sum = _reduction(operator.add, 0)


def _mean(step: Step, x: Array, *args: Any, **kwargs: Any) -> Array:
    total = _sum(step, x, *args, **kwargs)
    count = size(sympy.prod(x.shape), step.dtype) / size(sympy.prod(step.shape), step.dtype)
    return Array.of(step.shape, lambda index: total.at(index) / count)


def _matmul(step: Step, left: Array, right: Array) -> Array:
    def at(index: Index) -> Term:
        row, column = index[: len(left.shape) - 1], index[len(left.shape) - 1 :]
        inner = step.scope.every(left.shape[-1:])
        return combine(operator.add, [left.at(row + k) * right.at(row[:-1] + k + column) for k in inner])

    return Array.of(step.shape, at)


STRUCTURE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh_copy", "prims::device_put"), lambda step, x, *_, **__: x),
    **dict.fromkeys(("view", "reshape", "_unsafe_view", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("index", "_unsafe_index"), _index),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), _index_put),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("dot", "mv", "mm", "bmm"), _matmul),
    **dict.fromkeys(("amax", "max"), _reduction(maximum, -math.inf)),
    **dict.fromkeys(("amin", "min"), _reduction(minimum, math.inf)),
    "_local_scalar_dense": _reshape,
    "permute": _permute,
    "prims::rev": _flip,
    "expand": _expand,
    "select": _select,
    "unbind": _unbind,
    "slice": _slice,
    "cat": _cat,
    "gather": _gather,
    "searchsorted": _search,
    "bucketize": lambda step, values, edges, **options: _search(step, edges, values, **options),
    "embedding": lambda step, table, rows, *_: _index(step, table, [rows]),
    "flex_lib::zeros_and_scatter": _zeros_and_scatter,
    "_unsafe_masked_index_put_accumulate": _masked_index_put,
    "select_scatter": _select_scatter,
    "slice_scatter": _slice_scatter,
    "full": lambda step, shape, value, **_: _filled(step, value),
    "scalar_tensor": lambda step, value, **_: _filled(step, value),
    "prims::iota": _iota,
    "flexind::positions": lambda step, *_: Array.of(step.shape, lambda index: index[0]),
    "sum": _sum,
    "mean": _mean,
    "prod": _reduction(operator.mul, 1),
    "any": _reduction(operator.or_, False),
    "all": _reduction(operator.and_, True),
}
