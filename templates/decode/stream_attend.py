"""The streaming kernel's arithmetic. The scorer turns keys into weights, and the summer adds up the values by them.

Keys lie along the 64 rows of the matrix instruction and the few queries across it, so scores and sums are transposed.
A tile's time is that of a chain of short waits, which two warpgroups can overlap and one cannot.
As in Triton's own pipelines, products read what asynchronous copies wrote without a proxy fence.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from flexind.templates.decode import stream_fp8 as fp8
from flexind.templates.decode.jobs import Splitting, packed_lanes, slot_of
from flexind.templates.decode.kernels import Partials, Task, write_partials
from flexind.templates.decode.stream_copy import Rings, advance, rotation_of, swizzled
from flexind.templates.decode.stream_plan import CONTINUE, END_LINE, STOP, Skew, Streaming, Tile, open_tile, read
from flexind.templates.entry import Value
from flexind.templates.hopper import ring
from flexind.templates.hopper.tiles import ROWS, accumulator_layout, at, finish
from flexind.templates.portable.errors import BAD_INDEX
from flexind.templates.portable.forward_kernel import Results, Softmax, write_results
from flexind.templates.portable.scores import MASKED, Indices, finite_or_zero, masked_scores, weights_below
from flexind.templates.portable.tiles import Matrix, dtype_named

_UPRIGHT = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
_UPRIGHT_MASSES = gl.constexpr(gl.BlockedLayout([1, 2], [2, 16], [4, 1], [1, 0]))


class Weighed(NamedTuple):
    """What the scorer hands to the summer, in the slot of a tile's values."""

    weights: Value
    peaks: Value
    """Of the job so far: for each row, one from each of the 4 warps."""
    masses: Value
    """Likewise, but one from each of the 32 threads that hold the row."""


@gluon.jit
def make_weighed(task: Task, streaming: Streaming) -> Weighed:
    dtype: gl.constexpr = dtype_named(task.inputs.value.operand)
    rows: gl.constexpr = task.packing.rows
    return Weighed(
        gl.allocate_shared_memory(dtype, [streaming.stages, rows, streaming.keys], swizzled(dtype, streaming.keys)),
        gl.allocate_shared_memory(gl.float32, [streaming.stages, rows, 4], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
        gl.allocate_shared_memory(gl.float32, [streaming.stages, rows, 32], gl.SwizzledSharedLayout(8, 2, 4, [1, 0])),
    )


@gluon.jit
def _by_holder(tile: gl.tensor) -> gl.tensor:
    """From keys by rows to rows by warps by threads, and then two axes for the keys of one thread."""
    return tile.reshape(tile.shape[0] // ROWS, 4, 2, 8, tile.shape[1]).permute(4, 1, 3, 0, 2)


@gluon.jit
def _masses(weights: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(_by_holder(weights), 4), 3).reshape(weights.shape[1], 32)


@gluon.jit
def _no_peak(task: Task) -> gl.tensor:
    return gl.full([task.packing.rows], MASKED, gl.float32, gl.SliceLayout(0, accumulator_layout(task.packing.rows)))


@gluon.jit
def _raise_peak(task: Task, earlier: gl.tensor, peaks: gl.shared_memory_descriptor) -> gl.tuple:
    """The highest of the warps' peaks, and the factor for what was weighed below the `earlier` one."""
    peak = gl.max(peaks.load(gl.BlockedLayout([2, 4], [4, 8], [1, 4], [0, 1])), 1)
    peak = gl.convert_layout(peak, earlier.type.layout, assert_trivial=True)
    return peak, gl.exp2((earlier - finite_or_zero(peak)) * task.scoring.to_log2)


@gluon.constexpr_function
def _furthest_rotation(step: int, period: int) -> int:
    return period - math.gcd(step, period)


@gluon.jit
def _products(
    task: Task, skew: Skew, rings: Rings, count: gl.tensor, jobs: gl.tensor, begins: gl.tensor, units: gl.tensor
) -> gl.tuple:
    """And the `units` of the job's queries, which only fp8 keys need."""
    key, query = at(rings.key.tiles, ring.acquire(rings.key, count)), at(rings.query, ring.slot(rings.key, jobs))
    products = gl.full([key[0].shape[0], task.packing.rows], 0, gl.float32, accumulator_layout(task.packing.rows))
    if fp8.is_fp8(key[0].dtype):
        if begins:
            units = fp8.fit_queries(query)
        columns: gl.constexpr = task.inputs.key.dim + _furthest_rotation(skew.step, skew.period)
        for part in gl.static_range(len(key)):
            products = fp8.add_key_products(products, key[part], query[part], columns - task.inputs.key.starts[part])
        products *= units[None, :]
    else:
        for part in gl.static_range(len(key)):
            products = warpgroup_mma(key[part], query[part].permute((1, 0)), products, use_acc=part > 0, is_async=True)
        products = warpgroup_mma_wait(0, deps=[products])
    return products, units


@gluon.jit
def _mod_arguments(task: Task, streaming: Streaming, rings: Rings, tile: Tile, sharer: gl.tensor) -> gl.tuple:
    """And the scores that the mask keeps."""
    layout: gl.constexpr = accumulator_layout(task.packing.rows)
    by_key: gl.constexpr = gl.SliceLayout(1, layout)
    rows = gl.arange(0, task.packing.rows, gl.SliceLayout(0, layout))
    queries, _ = packed_lanes(task.packing, task.walk, tile.line, sharer, rows)
    bits = read(rings.plans.tiles.kept, streaming, tile.number, by_key)[:, None] >> rows[None, :]
    kept = (bits & 1 != 0) & queries.live[None, :]
    q = gl.where(queries.live, queries.index, 0)
    kv = gl.maximum(read(rings.plans.tiles.keys, streaming, tile.number, by_key), 0)
    return Indices(queries.b, queries.h[None, :], q[None, :], kv[:, None]), kept


@gluon.jit
def score_tiles(task: Task, streaming: Streaming, rings: Rings, weighed: Weighed, sharer: gl.tensor) -> gl.tensor:
    """Returns a status."""
    layout: gl.constexpr = accumulator_layout(task.packing.rows)
    peak, masses = _no_peak(task), _masses(gl.zeros([streaming.keys, task.packing.rows], gl.float32, layout))
    units, faults = gl.zeros_like(peak), gl.zeros([streaming.keys], gl.int32, gl.SliceLayout(1, layout))
    count, jobs, begins = sharer * 0, sharer * 0, sharer >= 0
    tile = open_tile(rings.plans, streaming, count)
    while tile.action != STOP:
        if tile.filled:
            indices, kept = _mod_arguments(task, streaming, rings, tile, sharer)
            products, units = _products(task, streaming.key_skew, rings, count, jobs, begins, units)
            scores, faults = masked_scores(task.scoring, products, indices, None, faults, kept)
            peaks = gl.max(gl.max(gl.max(_by_holder(gl.maximum(scores, peak[None, :])), 4), 3), 2)
            slot = ring.await_free(rings.value, count)
            weighed.peaks.index(slot).store(peaks)
            # The barrier within also completes the peaks.
            ring.release(rings.key, count, True)
            peak, decay = _raise_peak(task, peak, weighed.peaks.index(slot))
            weights = weights_below(task.scoring, scores, finite_or_zero(peak)[None, :])
            decay = gl.convert_layout(decay, gl.SliceLayout(1, masses.type.layout), assert_trivial=True)
            masses = masses * decay[:, None] + _masses(weights)
            weighed.weights.index(slot).store(weights.to(weighed.weights.dtype).permute(1, 0))
            weighed.masses.index(slot).store(masses)
            fence_async_shared()
            ring.signal(slot)
        if tile.action != CONTINUE:
            peak, masses = _no_peak(task), gl.zeros_like(masses)
        count, jobs, begins = advance(tile, count, jobs, begins)
        tile = open_tile(rings.plans, streaming, tile.number + 1)
    return gl.max(faults, 0) * BAD_INDEX if task.scoring.score_faults else count * 0


@gluon.jit
def _nothing(task: Task) -> Softmax:
    """Its peak is laid out for writing, and its mass is in 32 parts."""
    rows: gl.constexpr = task.packing.rows
    weighted: gl.tuple = ()
    for part in gl.static_range(len(task.inputs.value.widths)):
        weighted += (gl.zeros([task.inputs.value.widths[part], rows], gl.float32, accumulator_layout(rows)),)
    peak = gl.full([rows], MASKED, gl.float32, gl.SliceLayout(1, _UPRIGHT))
    return Softmax(peak, gl.zeros([rows, 32], gl.float32, _UPRIGHT_MASSES), weighted)


@gluon.jit
def _write(task: Task, streaming: Streaming, softmax: Softmax, tile: Tile, slot: gl.tensor, sharer: gl.tensor) -> None:
    rows = gl.arange(0, task.packing.rows, softmax.peak.type.layout)
    weighted: gl.tuple = ()
    for part in gl.static_range(len(softmax.weighted)):
        sums = softmax.weighted[part]
        if fp8.is_fp8(task.inputs.value.base.dtype.element_ty):
            sums = fp8.sums_in_order(sums)
        weighted += (gl.convert_layout(sums.permute(1, 0), _UPRIGHT),)
    mass = gl.convert_layout(gl.sum(softmax.mass, 1), rows.type.layout, assert_trivial=True)
    upright = Softmax(softmax.peak, mass, weighted)
    queries, kv_head = packed_lanes(task.packing, task.walk, tile.line, sharer, rows)
    rotation = rotation_of(streaming.value_skew, kv_head)
    if tile.action == END_LINE:
        write_results(
            Results(Matrix(*task.results.out[:-1], rotation), *task.results[1:]),  # type: ignore[call-arg]
            queries,
            upright,
            task.scoring.to_log2,
        )
    else:
        write_partials(
            Partials(*task.partials[:2], Matrix(*task.partials.weighted[:-1], rotation)),  # type: ignore[call-arg]
            sharer,
            rows,
            slot,
            queries.live,
            upright,
        )


@gluon.jit
def sum_tiles(
    task: Task,
    splitting: Splitting,
    streaming: Streaming,
    rings: Rings,
    weighed: Weighed,
    program: gl.tensor,
    sharer: gl.tensor,
) -> None:
    softmax, peak, count = _nothing(task), _no_peak(task), sharer * 0
    tile = open_tile(rings.plans, streaming, count)
    while tile.action != STOP:
        if tile.filled:
            slot = ring.slot(rings.value, count)
            ring.await_signal(slot)
            peak, decay = _raise_peak(task, peak, weighed.peaks.index(slot))
            value, weights = at(rings.value.tiles, ring.acquire(rings.value, count)), weighed.weights.index(slot)
            started: gl.tuple = ()
            for part in gl.static_range(len(value)):
                total = softmax.weighted[part] * decay[None, :]
                if fp8.is_fp8(value[0].dtype):
                    started += (fp8.add_weighted_values(total, value[part], weights),)
                else:
                    left, right = value[part].permute((1, 0)), weights.permute((1, 0))
                    started += (warpgroup_mma(left, right, total, is_async=True),)
            peaks, masses = weighed.peaks.index(slot).load(_UPRIGHT), weighed.masses.index(slot).load(_UPRIGHT_MASSES)
            softmax = Softmax(gl.max(peaks, 1), masses, finish(started, 0))
            ring.release(rings.value, count, True)
            count += 1
        if tile.action != CONTINUE:
            _write(task, streaming, softmax, tile, slot_of(splitting, tile.line, program), sharer)
            softmax, peak = _nothing(task), _no_peak(task)
        tile = open_tile(rings.plans, streaming, tile.number + 1)
