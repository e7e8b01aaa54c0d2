"""Block lists as Triton and Gluon kernels read and write them."""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value, View, view
from flexind.templates.launch import Scalar
from flexind.templates.problem import Problem

# What a line's lists say of a block.
UNLISTED, PARTIAL, FULL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class List(NamedTuple):
    counts: Value
    indices: Value
    entries: Value


def lists_of(problem: Problem, *, by_query: bool) -> tuple[List, ...]:
    return tuple(
        List(view(listed.counts, problem.sizes), view(listed.indices, problem.sizes), Scalar(listed.indices.sizes[3]))
        for listed in problem.block_lists(by_query=by_query)
    )


@triton.jit
def list_row(tensor: View, b: tl.tensor, h: tl.tensor, line: tl.tensor) -> tl.tensor:
    """Where a row begins, in a tensor whose first axes are batch, head and line or position."""
    head = tensor.base + b.to(tl.int64) * tensor.strides[0] + h.to(tl.int64) * tensor.strides[1]
    return head + line.to(tl.int64) * tensor.strides[2]


@triton.jit
def append(entries: tl.tensor, count: tl.tensor, values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Stores the chosen values after the first `count` entries, and returns the new count."""
    places = tl.cumsum(chosen.to(tl.int32), 0)
    tl.store(entries + count + places - 1, values, chosen)
    return count + tl.sum(chosen.to(tl.int32))
