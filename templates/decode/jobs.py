"""How the keys of each line are shared out among programs.

A line is the block list of one tile of queries. Packs of heads that share it are split alike.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value
from flexind.templates.portable.tiles import Lanes
from flexind.templates.portable.walk import Line, Walk, held_span, open_line


class Packing(NamedTuple):
    """A tile's rows are `heads` heads of one group, for each of a few queries."""

    rows: Value
    heads: Value
    group: Value
    own_packs: Value
    """The lines of one tile of queries."""
    sharers: Value
    """The packs of one line, which are neighbours and have the same lists."""
    query_tiles: Value
    lines: Value


class Splitting(NamedTuple):
    """Each program takes one share of the steps. The part of a share that lies in one line is a job."""

    pooled: Value
    """The lines are laid end to end, and cut into equal shares wherever those fall. Otherwise each is cut alone."""
    shares: Value
    """Of each line, or if `pooled` of all together."""
    least_steps: Value
    """Of a share."""
    gap_steps: Value
    """Precede each pooled line, and stand for the time that it takes to end a job and begin the next."""
    slack_steps: Value
    """About so many of each pooled line are masked. Its last ones count for nothing, and go with the step before."""
    lines_at_once: Value
    measured: Value
    """The number of pooled lines, or `lines_at_once` if that is known to cover them."""


class Share(NamedTuple):
    line: Value
    """Past the last, if there is nothing left for this share."""
    start: Value
    """Counted from the line's first step, so it is negative if the share began before."""
    steps: Value


@triton.jit
def _place(packing: Packing, line: tl.tensor, sharer: tl.tensor) -> tuple[tl.tensor, ...]:
    """The batch, KV head, first head within the group, and query tile."""
    pack = line // packing.query_tiles % packing.own_packs * packing.sharers + sharer
    per_group: tl.constexpr = (packing.group + packing.heads - 1) // packing.heads
    b = line // packing.query_tiles // packing.own_packs
    return b, pack // per_group, pack % per_group * packing.heads, line % packing.query_tiles


@triton.jit
def open_numbered(packing: Packing, walk: Walk, line: tl.tensor) -> Line:
    """Here lists have one head for each KV head."""
    b, kv_head, _, tile = _place(packing, line, 0)
    return open_line(walk, b, kv_head, tile // walk.held.tiles_per_block)


@triton.jit
def packed_lanes(
    packing: Packing, walk: Walk, line: tl.tensor, sharer: tl.tensor, rows: tl.tensor
) -> tuple[Lanes, tl.tensor]:
    """The queries on these rows of a tile, and their KV head."""
    b, kv_head, member, tile = _place(packing, line, sharer)
    start, end = held_span(walk.held, tile)
    member += rows % packing.heads
    index = start + rows // packing.heads
    live = (rows < packing.heads * walk.held.tile) & (member < packing.group) & (index < end)
    return Lanes(b, kv_head * packing.group + tl.minimum(member, packing.group - 1), start, index, live), kv_head


@triton.jit
def counted_steps(splitting: Splitting, line: Line) -> tl.tensor:
    """An empty line takes a step too, so that some program writes its results."""
    return tl.maximum(line.steps - splitting.slack_steps, 1)


@triton.jit
def _extent(splitting: Splitting, line: Line) -> tl.tensor:
    return splitting.gap_steps + counted_steps(splitting, line)


@triton.jit
def _extents(packing: Packing, walk: Walk, splitting: Splitting, lines: tl.tensor) -> tl.tensor:
    extents = _extent(splitting, open_numbered(packing, walk, tl.minimum(lines, packing.lines - 1)))
    return tl.where(lines < packing.lines, extents, 0)


@triton.jit
def _share_steps(splitting: Splitting, steps: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.cdiv(steps, splitting.shares), splitting.least_steps)


@triton.jit
def pooled_share(packing: Packing, walk: Walk, splitting: Splitting, program: tl.tensor, lanes: tl.tensor) -> Share:
    """It costs less for each program to measure all lines than to launch a planner."""
    total = 0
    for first in tl.range(0, splitting.measured, splitting.lines_at_once, num_stages=1):
        total += tl.sum(_extents(packing, walk, splitting, first + lanes))
    steps = _share_steps(splitting, total)
    line, start, earlier = 0, program * steps - splitting.gap_steps, 0
    for first in tl.range(0, splitting.measured, splitting.lines_at_once, num_stages=1):
        extents = _extents(packing, walk, splitting, first + lanes)
        passed = earlier + tl.cumsum(extents, 0) <= program * steps
        line += tl.sum(passed.to(tl.int32))
        start -= tl.sum(tl.where(passed, extents, 0))
        earlier += tl.sum(extents)
    return Share(line, start, steps)


@triton.jit
def find_share(packing: Packing, walk: Walk, splitting: Splitting, program: tl.tensor) -> Share:
    if splitting.pooled:
        share = pooled_share(packing, walk, splitting, program, tl.arange(0, splitting.lines_at_once))
    else:
        line = program // splitting.shares
        steps = _share_steps(splitting, open_numbered(packing, walk, line).steps)
        share = Share(line, program % splitting.shares * steps, steps)
    return share


@triton.jit
def in_next_line(splitting: Splitting, share: Share, line: Line) -> Share:
    """The same pooled share, as seen from the line after this one."""
    return Share(share.line + 1, share.start - _extent(splitting, line), share.steps)


@triton.jit
def slot_of(splitting: Splitting, line: tl.tensor, program: tl.tensor) -> tl.tensor:
    """Where a job leaves its partial results. The slots of a line's jobs are consecutive."""
    return program + line if splitting.pooled else program


@triton.jit
def job_steps(splitting: Splitting, share: Share, line: Line) -> tuple[tl.tensor, tl.tensor]:
    """The first of a line's steps that lies in a share, and the one after the last."""
    end = share.start + share.steps
    return tl.maximum(share.start, 0), tl.where(end < counted_steps(splitting, line), end, line.steps)


@triton.jit
def has_job(packing: Packing, share: Share) -> tl.tensor:
    return (share.line < packing.lines) & (share.start + share.steps > 0)
