"""How the keys of each line are shared out among programs.

A line is the block list of one tile of queries. Packs of heads that share it are split alike.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value
from flexind.templates.portable.tiles import Lanes
from flexind.templates.portable.walk import Line, Walk, held_span, open_line

RECORD = tl.constexpr(3)
START_UP = tl.constexpr(2)
"""What beginning a line costs, in steps."""
_LINES_AT_ONCE = tl.constexpr(128)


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


class Splitting(NamedTuple):
    """A job takes some steps of one line. The jobs of a line leave their partial results in consecutive slots."""

    programs: Value
    """For each line, or if `balanced` for all lines together."""
    balanced: Value
    """Lines are laid end to end, and each program takes an equal stretch."""
    least_steps: Value
    records: Value
    """Tells each merge its line, first slot and jobs. None if every line has a job for each of its programs."""


class Stretch(NamedTuple):
    """A program's part of all the steps, and the lines that it meets."""

    begin: Value
    length: Value
    first_line: Value
    end_line: Value
    offset: Value
    """Where the first line begins."""


@triton.jit
def _place(packing: Packing, line: tl.tensor, sharer: tl.tensor) -> tuple[tl.tensor, ...]:
    """The batch, KV head, first head within the group, and query tile."""
    own_packs = packing.packs // packing.sharers
    pack = line // packing.query_tiles % own_packs + sharer
    per_group: tl.constexpr = (packing.group + packing.heads - 1) // packing.heads
    b = line // packing.query_tiles // own_packs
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
def _spans(packing: Packing, walk: Walk, start: tl.tensor) -> tl.tensor:
    lines = start + tl.arange(0, _LINES_AT_ONCE)
    steps = open_numbered(packing, walk, tl.minimum(lines, packing.lines - 1)).steps
    return tl.where(lines < packing.lines, steps + START_UP, 0)


@triton.jit
def find_stretch(packing: Packing, walk: Walk, splitting: Splitting, program: tl.tensor) -> Stretch:
    """There are few programs, so it costs less for each to measure all lines than to launch a planner."""
    total = tl.zeros_like(program)
    for start in range(0, packing.lines, _LINES_AT_ONCE):
        total += tl.sum(_spans(packing, walk, start))
    length = tl.maximum(tl.cdiv(total, splitting.programs), splitting.least_steps + START_UP)
    begin = program * length
    passed, first_line, end_line, offset = total * 0, total * 0, total * 0, total * 0
    for start in range(0, packing.lines, _LINES_AT_ONCE):
        spans = _spans(packing, walk, start)
        ends = passed + tl.cumsum(spans, 0)
        first_line += tl.sum(((spans > 0) & (ends <= begin)).to(tl.int32))
        end_line += tl.sum(((spans > 0) & (ends - spans < begin + length)).to(tl.int32))
        offset += tl.sum(tl.where(ends <= begin, spans, 0))
        passed += tl.sum(spans)
    return Stretch(begin, length, first_line, end_line, offset)


@triton.jit
def write_record(
    splitting: Splitting, place: tl.tensor, line: tl.tensor, first_slot: tl.tensor, jobs: tl.tensor
) -> None:
    tl.store(splitting.records + place * RECORD, line)
    tl.store(splitting.records + place * RECORD + 1, first_slot)
    tl.store(splitting.records + place * RECORD + 2, jobs)


@triton.jit
def read_record(splitting: Splitting, place: tl.tensor) -> tuple[tl.tensor, ...]:
    if splitting.records is None:
        record = place, place * splitting.programs, tl.zeros_like(place) + splitting.programs
    else:
        fields = splitting.records + place * RECORD
        record = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    return record
