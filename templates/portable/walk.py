"""Which tiles a program visits. It holds one tile of one axis, and steps along the other through a line of blocks.

Full and partial blocks form one sequence, so that a kernel has one loop to compile and one pipeline to fill.
"""

# Triton builds tuples by growing them, which mypy takes for a change of type.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value, View
from flexind.templates.portable.errors import BAD_BLOCK
from flexind.templates.portable.tiles import Lanes


class Axis(NamedTuple):
    """Queries or keys, cut into blocks and tiles. Without lists a block is a tile."""

    length: Value
    block: Value
    tile: Value
    tiles_per_block: Value
    gathered: Value
    """Blocks are laid end to end and cut into tiles afresh, so a step may hold parts of several."""
    ragged: Value
    """A tile may have padding lanes, other than those after the last of a line's gathered blocks."""


class List(NamedTuple):
    counts: Value
    indices: Value
    entries: Value


class Walk(NamedTuple):
    held: Value
    stepped: Value
    lists: Value
    """Empty, (partial,) or (partial, full)."""


class Line(NamedTuple):
    pointers: Value
    partial: Value
    """The number of partial blocks. They come first."""
    blocks: Value
    steps: Value
    bad: Value


class Order(NamedTuple):
    """Maps programs to tiles: a bunch of heads at a time to share the L2 cache, and within it the long lines first."""

    heads: Value
    pairs: Value
    """Batch times heads."""
    bunch: Value
    tiles: Value


@triton.jit
def locate(order: Order, reverse: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's batch, head and tile."""
    first = tl.program_id(0) // (order.bunch * order.tiles) * order.bunch
    within = tl.program_id(0) - first * order.tiles
    width = tl.minimum(order.bunch, order.pairs - first)
    pair = first + within % width
    tile = within // width
    if reverse:
        tile = order.tiles - 1 - tile
    return pair // order.heads, pair % order.heads, tile


@triton.jit
def _lanes(axis: Axis, b: tl.tensor, h: tl.tensor, start: tl.tensor, end: tl.tensor) -> Lanes:
    index = start + tl.arange(0, axis.tile)
    live = index < end if axis.ragged else tl.full([axis.tile], True, tl.int1)
    return Lanes(b, h, start, index, live)


@triton.jit
def held_span(axis: Axis, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first position of a tile, and the end of its block."""
    first = tile // axis.tiles_per_block * axis.block
    return first + tile % axis.tiles_per_block * axis.tile, first + tl.minimum(axis.block, axis.length - first)


@triton.jit
def held_lanes(axis: Axis, b: tl.tensor, h: tl.tensor, tile: tl.tensor) -> tuple[Lanes, tl.tensor]:
    """The lanes of a tile, and the line that they lie in."""
    start, end = held_span(axis, tile)
    return _lanes(axis, b, h, start, end), tile // axis.tiles_per_block


@triton.jit
def list_row(view: View, b: tl.tensor, h: tl.tensor, line: tl.tensor) -> tl.tensor:
    head = view.base + b.to(tl.int64) * view.strides[0] + h.to(tl.int64) * view.strides[1]
    return head + line.to(tl.int64) * view.strides[2]


@triton.jit
def open_line(walk: Walk, b: tl.tensor, h: tl.tensor, line: tl.tensor) -> Line:
    """Its arguments may be vectors, to measure many lines at once."""
    pointers = ()
    bad = b < 0
    if len(walk.lists) == 0:
        blocks = tl.zeros_like(b) + tl.cdiv(walk.stepped.length, walk.stepped.block)
        partial = blocks
    else:
        blocks = tl.zeros_like(b)
        for kind in tl.static_range(len(walk.lists)):
            stated = tl.load(list_row(walk.lists[kind].counts, b, h, line))
            count = tl.minimum(tl.maximum(stated, 0), walk.lists[kind].entries).to(tl.int32)
            bad |= count != stated
            blocks += count
            pointers += (list_row(walk.lists[kind].indices, b, h, line),)
            if kind == 0:
                partial = count
    if walk.stepped.gathered:
        steps = tl.cdiv(blocks * walk.stepped.block, walk.stepped.tile)
    else:
        steps = blocks * walk.stepped.tiles_per_block
    return Line(pointers, partial, blocks, steps, bad)


@triton.jit
def _entry(axis: Axis, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The place of a step in its line's lists, and its offset within that block."""
    step = tl.cast(step, tl.int32)
    if axis.gathered:
        position = step * axis.tile + tl.arange(0, axis.tile)
        entry, offset = position // axis.block, position % axis.block
    else:
        entry, offset = step // axis.tiles_per_block, step % axis.tiles_per_block * axis.tile
    return entry, offset


@triton.jit
def fetch(walk: Walk, line: Line, step: tl.tensor) -> tl.tuple:
    """What each list holds for a step, or zero.

    Loops fetch one step ahead and carry the result. Triton would otherwise spend half its stages on these loads.
    """
    entry, _ = _entry(walk.stepped, step)
    if len(walk.lists) == 0:
        fetched = (entry,)
    else:
        pointer = line.pointers[0] + entry.to(tl.int64) * walk.lists[0].indices.strides[3]
        fetched = (tl.load(pointer, entry < line.partial, other=0),)
        if len(walk.lists) == 2:
            pointer = line.pointers[1] + (entry - line.partial).to(tl.int64) * walk.lists[1].indices.strides[3]
            fetched += (tl.load(pointer, (entry >= line.partial) & (entry < line.blocks), other=0),)
    return fetched


class Step(NamedTuple):
    lanes: Value
    full: Value
    """Whether mask_mod is skipped: a scalar, or one a lane where they are gathered."""
    edge: Value
    """Whether any lane may be masked or padding."""
    bad: Value
    """Whether a block index is out of range. Block 0 is visited in its place."""


@triton.jit
def take_step(walk: Walk, line: Line, step: tl.tensor, fetched: tl.tuple, b: tl.tensor, h: tl.tensor) -> Step:
    entry, offset = _entry(walk.stepped, step)
    block = fetched[0]
    if len(fetched) == 2:
        block += fetched[1]
    bad = (block < 0) | (block > (walk.stepped.length - 1) // walk.stepped.block)
    start = tl.where(bad, 0, block).to(tl.int32) * walk.stepped.block + offset
    full = entry >= line.partial
    if walk.stepped.gathered:
        lanes = Lanes(b, h, step, start, (entry < line.blocks) & (start < walk.stepped.length))
        edge = (step * walk.stepped.tile < line.partial * walk.stepped.block) | (step == line.steps - 1)
        edge |= walk.stepped.ragged
    else:
        lanes = _lanes(walk.stepped, b, h, start, walk.stepped.length)
        edge = ~full
        if walk.stepped.ragged:
            edge |= start > walk.stepped.length - walk.stepped.tile
    return Step(lanes, full, edge, bad)


@triton.jit
def no_bad_blocks(walk: Walk) -> tl.tensor:
    """The start of a running `or` of `Step.bad`."""
    return tl.zeros([walk.stepped.tile] if walk.stepped.gathered else [], tl.int1)


@triton.jit
def block_status(walk: Walk, bad: tl.tensor) -> tl.tensor:
    if walk.stepped.gathered:
        bad = tl.max(bad.to(tl.int32)) > 0
    return tl.where(bad, BAD_BLOCK, 0)
