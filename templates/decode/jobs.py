"""How the keys of each line are shared out among programs.

A line is the block list of one tile of queries. Packs of heads that share it are split alike.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value
from flexind.templates.portable.tiles import Lanes
from flexind.templates.portable.walk import held_span, open_line

_LINES_AT_ONCE = tl.constexpr(256)


class Packing(NamedTuple):
    """A tile's rows are `heads` heads of one group, for each of a few queries."""

    rows: Value
    heads: Value
    group: Value
    packs: Value
    """In all the heads of a batch entry."""
    sharers: Value
    """The packs of one line: all of them, or one where lists differ by head."""
    query_tiles: Value
    lines: Value


class Plan(NamedTuple):
    """A line's jobs fill consecutive slots."""

    first_slots: Value
    """For each line, and then the number of slots."""
    slot_lines: Value
    merged_lines: Value
    """Their number, and then the lines whose jobs leave partial results."""


class Splitting(NamedTuple):
    most: Value
    """Jobs of a line. With no plan, every line has this many."""
    least_steps: Value
    always_merge: Value
    plan: Value


@triton.jit
def _place(packing, line, sharer):
    """The batch, KV head, first head within the group, and query tile."""
    own_packs = packing.packs // packing.sharers
    pack = line // packing.query_tiles % own_packs + sharer
    per_group: tl.constexpr = (packing.group + packing.heads - 1) // packing.heads
    b = line // packing.query_tiles // own_packs
    return b, pack // per_group, pack % per_group * packing.heads, line % packing.query_tiles


@triton.jit
def open_numbered(packing, walk, line):
    b, kv_head, member, tile = _place(packing, line, 0)
    return open_line(walk, b, kv_head * packing.group + member, tile // walk.held.tiles_per_block)


@triton.jit
def packed_lanes(packing, walk, line, sharer, rows):
    """The queries on these rows of a tile, and their KV head."""
    b, kv_head, member, tile = _place(packing, line, sharer)
    start, end = held_span(walk.held, tile)
    member += rows % packing.heads
    index = start + rows // packing.heads
    live = (rows < packing.heads * walk.held.tile) & (member < packing.group) & (index < end)
    return Lanes(b, kv_head * packing.group + tl.minimum(member, packing.group - 1), start, index, live), kv_head


@triton.jit
def slots_of(splitting, line):
    """The first slot of a line, and how many it has."""
    if splitting.plan is None:
        first, count = line * splitting.most, tl.zeros_like(line) + splitting.most
    else:
        first = tl.load(splitting.plan.first_slots + line)
        count = tl.load(splitting.plan.first_slots + line + 1) - first
    return first, count


@triton.jit
def _steps_of(packing, walk, lines):
    steps = open_numbered(packing, walk, tl.minimum(lines, packing.lines - 1)).steps
    return tl.where(lines < packing.lines, steps, 0)


@triton.jit
def plan(packing, walk, splitting, wanted_jobs):
    """Cuts lines into about `wanted_jobs` equal jobs. With None, a line's jobs depend on that line alone."""
    lanes = tl.arange(0, _LINES_AT_ONCE)
    share = splitting.least_steps
    if wanted_jobs is not None:
        total = tl.zeros([], tl.int64)
        for start in range(0, packing.lines, _LINES_AT_ONCE):
            total += tl.sum(_steps_of(packing, walk, start + lanes).to(tl.int64))
        share = tl.maximum(tl.cdiv(total, wanted_jobs).to(tl.int32), share)
    slots = tl.zeros([], tl.int32)
    merged = tl.zeros([], tl.int32)
    for start in range(0, packing.lines, _LINES_AT_ONCE):
        lines = start + lanes
        real = lines < packing.lines
        jobs = tl.minimum(tl.maximum(tl.cdiv(_steps_of(packing, walk, lines), share), 1), splitting.most)
        jobs = tl.where(real, jobs, 0)
        first = slots + tl.cumsum(jobs, 0) - jobs
        tl.store(splitting.plan.first_slots + lines, first, real)
        for job in range(tl.max(jobs)):
            tl.store(splitting.plan.slot_lines + first + job, lines, job < jobs)
        merges = (jobs > (0 if splitting.always_merge else 1)).to(tl.int32)
        tl.store(splitting.plan.merged_lines + merged + tl.cumsum(merges, 0), lines, merges == 1)
        slots += tl.sum(jobs)
        merged += tl.sum(merges)
    tl.store(splitting.plan.first_slots + packing.lines, slots)
    tl.store(splitting.plan.merged_lines, merged)
