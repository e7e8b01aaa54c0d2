"""Block lists as Triton and Gluon kernels read and write them."""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value, View, view
from flexind.templates.launch import Scalar
from flexind.templates.mods.build import Term
from flexind.templates.mods.program import Mod
from flexind.templates.problem import Problem

# What a line's lists say of a block.
UNLISTED, PARTIAL, FULL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

_AT_ONCE = tl.constexpr(1024)


class List(NamedTuple):
    counts: Value
    indices: Value
    entries: Value


def lists_of(problem: Problem, *, by_query: bool) -> tuple[List, ...]:
    return tuple(
        List(view(listed.counts, problem.sizes), view(listed.indices, problem.sizes), Scalar(listed.indices.sizes[3]))
        for listed in problem.block_lists(by_query=by_query)
    )


def under_states(mask: Mod | None, state: Term, may_be_full: Term | bool = True) -> Mod:
    """The mask as the lists bind it, given the state of each score's block."""
    partial, full = state.eq(PARTIAL.value), state.eq(FULL.value) & may_be_full
    if mask is None:
        return Mod((partial | full).node)
    return Mod((full | (partial & Term(mask.result))).node, mask.fault and (partial & Term(mask.fault)).node)


@triton.jit
def list_row(tensor: View, b: tl.tensor, h: tl.tensor, line: tl.tensor) -> tl.tensor:
    """Where a row begins, in a tensor whose first axes are batch, head and line or position."""
    head = tensor.base + b.to(tl.int64) * tensor.strides[0] + h.to(tl.int64) * tensor.strides[1]
    return head + line.to(tl.int64) * tensor.strides[2]


@triton.jit
def list_count(listed: List, b: tl.tensor, h: tl.tensor, line: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many of a line's entries may be read, and whether its stated count is out of range."""
    stated = tl.load(list_row(listed.counts, b, h, line))
    count = tl.minimum(tl.maximum(stated, 0), listed.entries).to(tl.int32)
    return count, count != stated


@triton.jit
def spread(
    lists: tl.tuple, b: tl.tensor, h: tl.tensor, line: tl.tensor, states: tl.tensor, blocks: tl.tensor
) -> tl.tensor:
    """Turns a line's lists into one state a block, and returns whether a count or an index is out of range.

    The caller needs a barrier before it reads the states.
    """
    bad = b < 0
    for start in range(0, blocks, _AT_ONCE):
        block = start + tl.arange(0, _AT_ONCE)
        tl.store(states + block, UNLISTED, block < blocks)
    for kind in tl.static_range(len(lists)):
        count, bad_count = list_count(lists[kind], b, h, line)
        bad |= bad_count
        tl.debug_barrier()
        for start in range(0, count, _AT_ONCE):
            entry = start + tl.arange(0, _AT_ONCE)
            places = list_row(lists[kind].indices, b, h, line) + entry.to(tl.int64) * lists[kind].indices.strides[3]
            block = tl.load(places, entry < count, other=0)
            inside = (block >= 0) & (block < blocks)
            tl.store(states + block, PARTIAL + kind, inside & (entry < count))
            bad |= tl.min(inside.to(tl.int32)) == 0
    return bad


@triton.jit
def append(entries: tl.tensor, count: tl.tensor, values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Stores the chosen values after the first `count` entries, and returns the new count."""
    places = tl.cumsum(chosen.to(tl.int32), 0)
    tl.store(entries + count + places - 1, values, chosen)
    return count + tl.sum(chosen.to(tl.int32))
