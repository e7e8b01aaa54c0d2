"""Which tiles a program visits. It holds one tile of one axis, and steps along the other through a line of blocks.

Full and partial blocks form one sequence, so that a kernel has one loop to compile and one pipeline to fill.
"""

# Triton builds tuples by growing them, which mypy takes for a change of type.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value
from flexind.templates.lists import list_count, list_row
from flexind.templates.portable.tiles import Lanes


class Axis(NamedTuple):
    """Queries or keys, cut into blocks and tiles. Without lists a block is a tile."""

    length: Value
    block: Value
    tile: Value
    tiles_per_block: Value
    gathered: Value
    """Blocks are laid end to end and cut into tiles afresh, so a step may hold parts of several."""
    spans: Value
    """The most blocks that a step meets."""
    ragged: Value
    """A tile may have padding lanes, other than those after the last of a line's gathered blocks."""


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
def open_line(walk: Walk, b: tl.tensor, h: tl.tensor, line: tl.tensor) -> Line:
    """Its arguments may be vectors, to measure many lines at once."""
    pointers = ()
    bad = b < 0
    if len(walk.lists) == 0:
        blocks = b * 0 + tl.cdiv(walk.stepped.length, walk.stepped.block)
        partial = blocks
    else:
        blocks = b * 0
        for kind in tl.static_range(len(walk.lists)):
            count, bad_count = list_count(walk.lists[kind], b, h, line)
            bad |= bad_count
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
def loop_bound(walk: Walk, steps: tl.tensor) -> tl.tensor:
    """A line without lists is never empty. Unless the compiler sees that, ptxas serialises the loop's wgmma."""
    return tl.maximum(steps, 1) if len(walk.lists) == 0 else steps


@triton.jit
def _entry(axis: Axis, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The place in its line's lists of the block where a step begins, and its offset within that block."""
    step = tl.cast(step, tl.int32)
    if axis.gathered:
        entry, offset = step * axis.tile // axis.block, step * axis.tile % axis.block
    else:
        entry, offset = step // axis.tiles_per_block, step % axis.tiles_per_block * axis.tile
    return entry, offset


@triton.jit
def _fetch_entry(walk: Walk, line: Line, entry: tl.tensor) -> tl.tuple:
    if len(walk.lists) == 0:
        fetched = (entry,)
    else:
        pointer = line.pointers[0] + entry.to(tl.int64) * walk.lists[0].indices.strides[3]
        fetched = (tl.load(pointer, entry < line.partial, other=0),)
        if len(walk.lists) == 2:
            pointer = line.pointers[1] + (entry - line.partial).to(tl.int64) * walk.lists[1].indices.strides[3]
            fetched += (tl.load(pointer, (entry >= line.partial) & (entry < line.blocks), other=0),)
    return fetched


@triton.jit
def fetch(walk: Walk, line: Line, step: tl.tensor) -> tl.tuple:
    """For each block that a step meets, what each list holds for it, or zero.

    Loops fetch one step ahead and carry the result: Triton would otherwise spend half its stages on these loads.
    They are scalars, because a vector would pass through shared memory on its way to each layout that needs it.
    """
    entry, _ = _entry(walk.stepped, step)
    fetched = ()
    for span in tl.static_range(walk.stepped.spans):
        fetched += (_fetch_entry(walk, line, entry + span),)
    return fetched


class Step(NamedTuple):
    lanes: Value
    full: Value
    """Whether mask_mod is skipped: a scalar, or one a lane where they are gathered."""
    partial: Value
    """Whether any lane lies in a partial block."""
    edge: Value
    """Whether any lane may be masked or padding."""
    bad: Value
    """Whether a block index is out of range. Block 0 is visited in its place."""


@triton.jit
def _block_start(axis: Axis, fetched: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    block = fetched[0] + fetched[1] if len(fetched) == 2 else fetched[0]
    bad = (block < 0) | (block > (axis.length - 1) // axis.block)
    return tl.where(bad, 0, block).to(tl.int32) * axis.block, bad


@triton.jit
def take_step(walk: Walk, line: Line, step: tl.tensor, fetched: tl.tuple, b: tl.tensor, h: tl.tensor) -> Step:
    entry, offset = _entry(walk.stepped, step)
    start, bad = _block_start(walk.stepped, fetched[0])
    partial = entry < line.partial
    full, edge = ~partial, partial
    if walk.stepped.gathered:
        position = offset + tl.arange(0, walk.stepped.tile)
        for span in tl.static_range(1, walk.stepped.spans):
            later, later_bad = _block_start(walk.stepped, fetched[span])
            start = tl.where(position >= span * walk.stepped.block, later - span * walk.stepped.block, start)
            bad |= later_bad
        index = start + position
        live = position < (line.blocks - entry) * walk.stepped.block
        lanes = Lanes(b, h, offset, index, live & (index < walk.stepped.length) if walk.stepped.ragged else live)
        full = position >= (line.partial - entry) * walk.stepped.block
        edge |= (step == line.steps - 1) | walk.stepped.ragged
    else:
        lanes = _lanes(walk.stepped, b, h, start + offset, walk.stepped.length)
        if walk.stepped.ragged:
            edge |= lanes.start > walk.stepped.length - walk.stepped.tile
    return Step(lanes, full, partial, edge, bad)


@triton.jit
def gather_step(
    walk: Walk, line: Line, first: tl.tensor, last: tl.tensor, lanes: tl.tensor, b: tl.tensor, h: tl.tensor
) -> Step:
    """Steps `first` to `last`, as far as there are lanes. Each lane looks up its own block, in a line of its own."""
    position = first * walk.stepped.tile + lanes
    entry = position // walk.stepped.block
    live = (position < last * walk.stepped.tile) & (entry < line.blocks)
    start, bad = _block_start(walk.stepped, _fetch_entry(walk, line, entry))
    index = start + position % walk.stepped.block
    keys = Lanes(b, h, first, index, live & (index < walk.stepped.length))
    return Step(keys, entry >= line.partial, True, True, bad & live)
