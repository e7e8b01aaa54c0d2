"""Named axes from a flat mesh."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch.distributed.device_mesh import DeviceMesh


def split_mesh(world: DeviceMesh, /, *, backends: Mapping[str, Any] | None = None, **sizes: int) -> DeviceMesh:
    """Splits a one-dimensional mesh into named axes, outermost first: `split_mesh(world, data=-1, tensor=8)`.

    One size may be -1, which takes the ranks that are left. `backends` gives an axis another process-group
    backend, its options, or a pair of both. Every rank must make the same call.
    """
    if world.ndim != 1:
        raise ValueError(f"split_mesh takes a one-dimensional mesh, but this one has the shape {world.shape}")
    asked = ", ".join(f"{name}={size!r}" for name, size in sizes.items()) or "no axes"
    values = list(sizes.values())
    if not values or values.count(-1) > 1 or not all(isinstance(n, int) and (n > 0 or n == -1) for n in values):
        raise ValueError(f"axes need positive integer sizes, of which one may be -1, but got {asked}")
    product = abs(math.prod(values))
    shape = tuple(world.size() // product if size == -1 else size for size in values)
    if math.prod(shape) != world.size():
        raise ValueError(f"{asked} cannot split {world.size()} ranks: the given sizes multiply to {product}")
    if unknown := sorted(set(backends or ()) - set(sizes)):
        raise ValueError(f"backends names {unknown}, but the axes are {list(sizes)}")
    # torch empties the dict that it is given.
    return world._unflatten(0, shape, tuple(sizes), dict(backends or {}))
