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
    """The packs of a batch entry that have lines of their own: one, or all where lists differ by head."""
    sharers: Value
    """The packs of one line: all of them, or one where lists differ by head."""
    query_tiles: Value
    lines: Value


class Splitting(NamedTuple):
    """A program does one job: a share of one line's steps, or what is left after whole shares.

    Program n begins line n, and the programs after those help with the later jobs of lines that have several.
    """

    pooled: Value
    """All lines have one share, and helpers go where they are needed. Otherwise each line has as many."""
    shares: Value
    """Into how many each line is cut, or if `pooled` the steps of all lines together."""
    least_steps: Value
    """Of a share."""
    lines_at_once: Value


class Job(NamedTuple):
    line: Value
    """Past the last, for a helper that no line needs."""
    rank: Value
    """Among the jobs of its line."""
    pool_share: Value


@triton.jit
def _place(packing: Packing, line: tl.tensor, sharer: tl.tensor) -> tuple[tl.tensor, ...]:
    """The batch, KV head, first head within the group, and query tile."""
    pack = line // packing.query_tiles % packing.own_packs + sharer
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
def _steps_from(packing: Packing, walk: Walk, splitting: Splitting, start: tl.tensor) -> tl.tensor:
    lines = start + tl.arange(0, splitting.lines_at_once)
    return tl.where(lines < packing.lines, open_numbered(packing, walk, tl.minimum(lines, packing.lines - 1)).steps, 0)


@triton.jit
def _share_of(splitting: Splitting, steps: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.cdiv(steps, splitting.shares), splitting.least_steps)


@triton.jit
def _pool_share(packing: Packing, walk: Walk, splitting: Splitting) -> tl.tensor:
    """It costs less for each program to measure all lines than to launch a planner."""
    total = 0
    for start in range(0, packing.lines, splitting.lines_at_once):
        total += tl.sum(_steps_from(packing, walk, splitting, start))
    return _share_of(splitting, total)


@triton.jit
def _helpers_from(packing: Packing, walk: Walk, splitting: Splitting, start: tl.tensor, share: tl.tensor) -> tl.tensor:
    return tl.maximum(_steps_from(packing, walk, splitting, start) - 1, 0) // share


@triton.jit
def helper_job(packing: Packing, walk: Walk, splitting: Splitting, helper: tl.tensor) -> Job:
    """The helpers of a line are consecutive."""
    if splitting.pooled:
        share = _pool_share(packing, walk, splitting)
        line, rank, taken = tl.zeros_like(helper), helper + 1, tl.zeros_like(helper)
        for start in range(0, packing.lines, splitting.lines_at_once):
            needed = _helpers_from(packing, walk, splitting, start, share)
            before = taken + tl.cumsum(needed, 0) <= helper
            line += tl.sum(before.to(tl.int32))
            rank -= tl.sum(tl.where(before, needed, 0))
            taken += tl.sum(needed)
        job = Job(line, rank, share)
    else:
        each = tl.maximum(splitting.shares - 1, 1)
        job = Job(helper // each, helper % each + 1, tl.zeros_like(helper))
    return job


@triton.jit
def second_job(packing: Packing, walk: Walk, splitting: Splitting, line: tl.tensor) -> tuple[Job, tl.tensor]:
    """And the helper that does it, if the line is long enough to have one."""
    if splitting.pooled:
        share, helper = _pool_share(packing, walk, splitting), tl.zeros_like(line)
        for start in range(0, line, splitting.lines_at_once):
            before = start + tl.arange(0, splitting.lines_at_once) < line
            helper += tl.sum(tl.where(before, _helpers_from(packing, walk, splitting, start, share), 0))
    else:
        share, helper = tl.zeros_like(line), line * (splitting.shares - 1)
    return Job(line, tl.zeros_like(line) + 1, share), helper


@triton.jit
def find_job(packing: Packing, walk: Walk, splitting: Splitting, program: tl.tensor) -> Job:
    line, rank, share = program, tl.zeros_like(program), tl.zeros_like(program) + splitting.least_steps
    if program >= packing.lines:
        line, rank, share = helper_job(packing, walk, splitting, program - packing.lines)
    elif splitting.pooled:  # noqa: SIM102 (one test is made by the compiler, the other by the kernel)
        # A line within the least share is whole, whatever the others hold.
        if open_numbered(packing, walk, line).steps > share:
            share = _pool_share(packing, walk, splitting)
    return Job(line, rank, share)


@triton.jit
def split_line(splitting: Splitting, job: Job, line: Line) -> tuple[tl.tensor, tl.tensor]:
    """The steps in a share of the job's line, and the number of its jobs."""
    share = job.pool_share if splitting.pooled else _share_of(splitting, line.steps)
    return share, tl.maximum(tl.cdiv(line.steps, share), 1)
