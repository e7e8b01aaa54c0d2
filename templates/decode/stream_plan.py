"""The streaming kernel's planner, which does all that waits for lists and for the mask's loads.

It cuts a share into tiles, and works out a round of them at once, whichever lines they lie in.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flexind.templates.decode.jobs import (
    Share,
    Splitting,
    has_job,
    in_next_line,
    job_steps,
    open_numbered,
    packed_lanes,
)
from flexind.templates.decode.kernels import Task
from flexind.templates.entry import Value
from flexind.templates.hopper import ring
from flexind.templates.hopper.ring import Ring
from flexind.templates.portable.errors import BAD_BLOCK, BAD_INDEX
from flexind.templates.portable.walk import Step, gather_step
from flexind.templates.triton_compat import reinterpret, thread_barrier

# What follows a tile. The last two end a job, which is a whole line or a part of one.
STOP, CONTINUE, END_LINE, END_PART = (gl.constexpr(number) for number in range(4))
_FILLED = gl.constexpr(4)
"""Added to an action if any row sees a key of the tile."""

_ROUNDS = gl.constexpr(2)
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Skew(NamedTuple):
    """Each head's rows begin `step` elements further into a `period` of the cache than the last head's."""

    step: Value
    period: Value


class Streaming(NamedTuple):
    keys: Value
    """Of a tile."""
    stages: Value
    round_tiles: Value
    rows_alike: Value
    """So many neighbouring rows have the same mask."""
    key_skew: Value
    value_skew: Value


class Tables(NamedTuple):
    """For each tile of a round."""

    lines: Value
    actions: Value
    keys: Value
    """Their indices, or -1 for those that no row sees."""
    kept: Value
    """For each key, a bit for each row that sees it."""


class Round(NamedTuple):
    """For each tile: its line, its first step, the end of its job, and its action."""

    line: Value
    first: Value
    last: Value
    action: Value


@gluon.jit
def make_plans(streaming: Streaming) -> Ring:
    tiles: gl.constexpr = streaming.round_tiles
    tables = Tables(
        gl.allocate_shared_memory(gl.int32, [_ROUNDS, tiles], _FLAT),
        gl.allocate_shared_memory(gl.int32, [_ROUNDS, tiles], _FLAT),
        gl.allocate_shared_memory(gl.int32, [_ROUNDS, tiles * streaming.keys], _FLAT),
        gl.allocate_shared_memory(gl.int32, [_ROUNDS, tiles * streaming.keys], _FLAT),
    )
    return ring.make(tables, _ROUNDS, 3)


@gluon.jit
def read(table: gl.shared_memory_descriptor, streaming: Streaming, tile: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """The entries of the tile with this number."""
    tiles: gl.constexpr = _ROUNDS * streaming.round_tiles
    by_tile = reinterpret(table, gl.int32, [tiles, table.shape[1] // streaming.round_tiles], _FLAT)
    return by_tile.index(tile & (tiles - 1)).load(layout)


class Tile(NamedTuple):
    number: Value
    """Counted from the start of the share."""
    line: Value
    action: Value
    filled: Value


@gluon.jit
def open_tile(plans: Ring, streaming: Streaming, number: gl.tensor) -> Tile:
    """The other three warpgroups each open all tiles, in order."""
    if number % streaming.round_tiles == 0:
        ring.release(plans, number // streaming.round_tiles - 1, number > 0)
        ring.acquire(plans, number // streaming.round_tiles)
    layout: gl.constexpr = ring.in_every_thread(1).type.layout
    line = gl.sum(read(plans.tiles.lines, streaming, number, layout), 0)
    action = gl.sum(read(plans.tiles.actions, streaming, number, layout), 0)
    return Tile(number, line, action & (_FILLED - 1), action >= _FILLED)


@gluon.jit
def _cut_round(
    task: Task, splitting: Splitting, steps: gl.constexpr, tiles: gl.tensor, share: Share, done: gl.tensor
) -> gl.tuple:
    """Tiles of so many steps, from the `done`th of the share's present job on. Also returns where they end."""
    cut, filled = Round(tiles * 0, tiles * 0, tiles * 0, tiles * 0 + STOP), 0
    while (filled < tiles.shape[0]) & has_job(task.packing, share):
        line = open_numbered(task.packing, task.walk, share.line)
        first, last = job_steps(splitting, share, line)
        end = filled + gl.maximum(gl.cdiv(last - first, steps), 1) - done
        action = gl.where(tiles < end - 1, CONTINUE, gl.where(last - first == line.steps, END_LINE, END_PART))
        own = (tiles >= filled) & (tiles < end)
        cut = Round(
            gl.where(own, share.line, cut.line),
            gl.where(own, first + (tiles - filled + done) * steps, cut.first),
            gl.where(own, last, cut.last),
            gl.where(own, action, cut.action),
        )
        if end <= tiles.shape[0]:
            share, done = in_next_line(splitting, share, line), done * 0
        else:
            done += tiles.shape[0] - filled
        filled = end
    return cut, share, done, filled >= tiles.shape[0]


@gluon.jit
def _kept(task: Task, streaming: Streaming, lines: gl.tensor, sharer: gl.tensor, step: Step) -> gl.tuple:
    """The table of that name, and where the mask has no value."""
    kept, faults = step.lanes.index * 0, step.lanes.live & False
    kv = gl.where(step.lanes.live, step.lanes.index, 0)
    for row in gl.static_range(0, task.packing.heads * task.walk.held.tile, streaming.rows_alike):
        queries, _ = packed_lanes(task.packing, task.walk, lines, sharer, row)
        seen = step.lanes.live & queries.live
        if task.scoring.mask_mod is not None:
            q = gl.where(queries.live, queries.index, 0)
            allowed, fault = task.scoring.mask_mod.function(queries.b, queries.h, q, kv, task.scoring.mask_mod.captures)
            faults |= seen & ~step.full & fault
            seen &= step.full | allowed
        kept |= gl.where(seen, gl.cast((1 << streaming.rows_alike) - 1, gl.int32) << row, 0)
    return kept, faults


@gluon.jit
def plan(
    task: Task, splitting: Splitting, streaming: Streaming, plans: Ring, share: Share, sharer: gl.tensor
) -> gl.tensor:
    """Returns a status."""
    layout: gl.constexpr = gl.BlockedLayout([1, streaming.keys // 32], [1, 32], [4, 1], [1, 0])
    tiles = gl.arange(0, streaming.round_tiles, gl.SliceLayout(1, layout))
    keys = gl.arange(0, streaming.keys, gl.SliceLayout(0, layout))[None, :]
    steps: gl.constexpr = streaming.keys // task.walk.stepped.tile
    statuses = gl.zeros([streaming.round_tiles, streaming.keys], gl.int32, layout)
    rounds, done, more = sharer * 0, sharer * 0, sharer >= 0
    while more:
        cut, share, done, more = _cut_round(task, splitting, steps, tiles, share, done)
        line = open_numbered(task.packing, task.walk, cut.line[:, None])
        step = gather_step(task.walk, line, cut.first[:, None], cut.last[:, None], keys, sharer, sharer)
        kept, faults = _kept(task, streaming, cut.line[:, None], sharer, step)
        statuses |= gl.where(step.bad | line.bad, BAD_BLOCK, 0) | gl.where(faults, BAD_INDEX, 0)
        filled = gl.max(gl.where(kept != 0, _FILLED, 0), 1)
        at = ring.await_free(plans, rounds)
        plans.tiles.lines.index(at).store(cut.line)
        plans.tiles.actions.index(at).store(cut.action + filled)
        plans.tiles.keys.index(at).store(gl.ravel(gl.where(kept != 0, step.lanes.index, -1)))
        plans.tiles.kept.index(at).store(gl.ravel(kept))
        thread_barrier()
        ring.expect(plans, rounds, 0)
        rounds += 1
    return gl.reduce_or(gl.ravel(statuses), 0)
