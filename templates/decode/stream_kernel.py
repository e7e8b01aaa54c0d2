"""Decoding on sm_90, with one unbroken stream of loads through all the lines of a share.

Three warpgroups pass tiles along: one plans them, one copies them, and one multiplies. Keys lie along the 64 rows of
the matrix instruction and the few queries across it, so scores and sums are transposed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from flexind.templates.decode import stream_plan
from flexind.templates.decode.jobs import (
    Share,
    Splitting,
    has_job,
    job_steps,
    open_numbered,
    packed_lanes,
    pooled_share,
    slot_of,
)
from flexind.templates.decode.kernels import Partials, Task, write_partials
from flexind.templates.decode.stream_plan import CONTINUE, END_LINE, STOP, Streaming, Tile, open_tile, read
from flexind.templates.hopper import ring
from flexind.templates.hopper.ring import Ring
from flexind.templates.hopper.tiles import accumulator_layout, at, finish, start_inner_products
from flexind.templates.overlap import follow_previous_kernel
from flexind.templates.portable.errors import BAD_INDEX
from flexind.templates.portable.forward_kernel import Inputs, Results, Softmax, write_results
from flexind.templates.portable.scores import MASKED, Indices, finite_or_zero, masked_scores, weights_below
from flexind.templates.portable.tiles import Lanes, Matrix, addresses, elements
from flexind.templates.portable.walk import gather_step
from flexind.templates.triton_compat import async_load, share_functions_with_workers, thread_barrier

_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))
LINE = gl.constexpr(64)
"""The elements in a line of the caches."""
_THREADS = gl.constexpr(128)


@gluon.constexpr_function
def _row_by_row(width: int) -> gl.BlockedLayout:
    """A thread copies 16 bytes at a time."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.jit
def _allocate(matrix: Matrix, stages: gl.constexpr, rows: gl.constexpr) -> gl.tuple:
    buffers: gl.tuple = ()
    for part in gl.static_range(len(matrix.widths)):
        buffers += (
            gl.allocate_shared_memory(matrix.base.dtype.element_ty, [stages, rows, matrix.widths[part]], _SWIZZLED),
        )
    return buffers


@gluon.jit
def _rotation(skew: gl.constexpr, kv_head: gl.tensor) -> gl.tensor:
    """Puts each line of the cache under eight neighbouring threads, which then ask for it once.

    Products do not mind, as long as queries are rotated like keys, and sums like values.
    """
    return kv_head * skew % LINE


@gluon.jit
def _copy(matrix: Matrix, rotation: gl.tensor, lanes: Lanes, buffers: gl.tuple, slot: gl.tensor) -> None:
    """Padding becomes zeros."""
    for part in gl.static_range(len(buffers)):
        async_load(buffers[part].index(slot), *elements(Matrix(*matrix[:-1], rotation), lanes, part))


@gluon.jit
def _prefetch(matrix: Matrix, lanes: Lanes) -> None:
    """Asks L2 for each 128 bytes of the rows."""
    text: gl.constexpr = "{ .reg .pred live; setp.ne.s32 live, $2, 0; @live prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    for column in gl.static_range(0, matrix.dim, LINE):
        operands = addresses(matrix, lanes) + column, lanes.live.to(gl.int32)
        gl.inline_asm_elementwise(text, "=r,l,r", operands, gl.int32, False, 1)


@gluon.jit
def _start_memory(task: Task, share: Share, sharer: gl.tensor) -> None:
    """Gives the memory the first keys of a share to fetch, during the two microseconds until they are planned."""
    if has_job(task.packing, share):
        line = open_numbered(task.packing, task.walk, share.line)
        first, last = job_steps(share, line.steps)
        queries, kv_head = packed_lanes(task.packing, task.walk, share.line, sharer, 0)
        lanes = gl.arange(0, _THREADS, gl.BlockedLayout([1], [32], [4], [0]))
        keys = gather_step(task.walk, line, first, last, lanes, queries.b, kv_head).lanes
        _prefetch(task.inputs.key, keys)
        _prefetch(task.inputs.value, keys)


@gluon.jit
def _advance(tile: Tile, count: gl.tensor, jobs: gl.tensor, begins: gl.tensor) -> gl.tuple:
    """Counts the filled tiles and the finished jobs that had any, and tells whether the next would be a job's first.

    Queries take their slots by those jobs, so a free slot for a tile means one for its queries too.
    """
    ends, unfilled = tile.action != CONTINUE, begins & ~tile.filled
    return count + tile.filled, jobs + (ends & ~unfilled), ends | unfilled


@gluon.jit
def _copier(task: Task, streaming: Streaming, plans: Ring, held: Ring, sharer: gl.tensor) -> None:
    layout: gl.constexpr = gl.SliceLayout(1, _row_by_row(min(task.inputs.key.widths[-1], task.inputs.value.widths[-1])))
    rows = gl.arange(0, task.packing.rows, layout)
    count, jobs, begins = sharer * 0, sharer * 0, sharer >= 0
    tile = open_tile(plans, streaming, count)
    while tile.action != STOP:
        if tile.filled:
            queries, kv_head = packed_lanes(task.packing, task.walk, tile.line, sharer, rows)
            index = read(plans.tiles.keys, streaming, tile.number, layout)
            keys = Lanes(queries.b, kv_head, tile.line, index, index >= 0)
            key_rotation, slot = _rotation(streaming.key_skew, kv_head), ring.await_free(held, count)
            if begins:
                _copy(task.inputs.query, key_rotation, queries, held.tiles.query, ring.slot(held, jobs))
            _copy(task.inputs.key, key_rotation, keys, held.tiles.key, slot)
            _copy(task.inputs.value, _rotation(streaming.value_skew, kv_head), keys, held.tiles.value, slot)
            async_copy.mbarrier_arrive(held.full.index(slot), increment_count=False)
        count, jobs, begins = _advance(tile, count, jobs, begins)
        tile = open_tile(plans, streaming, tile.number + 1)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _nothing(task: Task, streaming: Streaming) -> Softmax:
    """Its mass is by key, and summed at the end."""
    rows: gl.constexpr = task.packing.rows
    layout: gl.constexpr = accumulator_layout(rows)
    weighted: gl.tuple = ()
    for part in gl.static_range(len(task.inputs.value.widths)):
        weighted += (gl.zeros([task.inputs.value.widths[part], rows], gl.float32, layout),)
    peak = gl.full([rows], MASKED, gl.float32, gl.SliceLayout(0, layout))
    return Softmax(peak, gl.zeros([streaming.keys, rows], gl.float32, layout), weighted)


@gluon.jit
def _weigh(
    task: Task, softmax: Softmax, scores: gl.tensor, value: gl.tuple, buffer: gl.shared_memory_descriptor
) -> Softmax:
    peak = gl.maximum(softmax.peak, gl.max(scores, 0))
    shift = finite_or_zero(peak)[None, :]
    weights = weights_below(task.scoring, scores, shift)
    decay = gl.exp2((softmax.peak[None, :] - shift) * task.scoring.to_log2)
    buffer.store(weights.to(buffer.dtype).permute(1, 0))
    fence_async_shared()
    thread_barrier()
    started: gl.tuple = ()
    for part in gl.static_range(len(value)):
        total = softmax.weighted[part] * decay
        started += (warpgroup_mma(value[part].permute((1, 0)), buffer.permute((1, 0)), total, is_async=True),)
    return Softmax(peak, softmax.mass * decay + weights, finish(started, 0))


@gluon.jit
def _write(
    task: Task,
    streaming: Streaming,
    softmax: Softmax,
    line: gl.tensor,
    action: gl.tensor,
    slot: gl.tensor,
    sharer: gl.tensor,
) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    rows = gl.arange(0, task.packing.rows, gl.SliceLayout(1, layout))
    weighted: gl.tuple = ()
    for part in gl.static_range(len(softmax.weighted)):
        weighted += (gl.convert_layout(softmax.weighted[part].permute(1, 0), layout),)
    peak, mass = gl.split(
        gl.convert_layout(gl.join(softmax.peak, gl.sum(softmax.mass, 0)), gl.join(rows, rows).type.layout)
    )
    upright = Softmax(gl.convert_layout(peak, rows.type.layout), gl.convert_layout(mass, rows.type.layout), weighted)
    queries, kv_head = packed_lanes(task.packing, task.walk, line, sharer, rows)
    rotation = _rotation(streaming.value_skew, kv_head)
    if action == END_LINE:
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
def _consumer(
    task: Task,
    splitting: Splitting,
    streaming: Streaming,
    plans: Ring,
    held: Ring,
    program: gl.tensor,
    sharer: gl.tensor,
) -> gl.tensor:
    """Returns a status."""
    layout: gl.constexpr = accumulator_layout(task.packing.rows)
    by_key: gl.constexpr = gl.SliceLayout(1, layout)
    rows = gl.arange(0, task.packing.rows, gl.SliceLayout(0, layout))
    weights = gl.allocate_shared_memory(held.tiles.value[0].dtype, [task.packing.rows, streaming.keys], _SWIZZLED)
    softmax, faults = _nothing(task, streaming), gl.zeros([streaming.keys], gl.int32, by_key)
    count, jobs, begins = sharer * 0, sharer * 0, sharer >= 0
    tile = open_tile(plans, streaming, count)
    while tile.action != STOP:
        if tile.filled:
            queries, _ = packed_lanes(task.packing, task.walk, tile.line, sharer, rows)
            bits = read(plans.tiles.kept, streaming, tile.number, by_key)[:, None] >> rows[None, :]
            kept = (bits & 1 != 0) & queries.live[None, :]
            q = gl.where(queries.live, queries.index, 0)
            kv = gl.maximum(read(plans.tiles.keys, streaming, tile.number, by_key), 0)
            indices = Indices(queries.b, queries.h[None, :], q[None, :], kv[:, None])
            slot = ring.acquire(held, count)
            fence_async_shared()
            zeros = gl.zeros([streaming.keys, task.packing.rows], gl.float32, layout)
            started = start_inner_products(at(held.tiles.key, slot), at(held.tiles.query, ring.slot(held, jobs)), zeros)
            products = warpgroup_mma_wait(0, deps=[started])
            scores, faults = masked_scores(task.scoring, products, indices, None, faults, kept)
            softmax = _weigh(task, softmax, scores, at(held.tiles.value, slot), weights)
            ring.release(held, count, True)
        if tile.action != CONTINUE:
            _write(task, streaming, softmax, tile.line, tile.action, slot_of(splitting, tile.line, program), sharer)
            softmax = _nothing(task, streaming)
        count, jobs, begins = _advance(tile, count, jobs, begins)
        tile = open_tile(plans, streaming, tile.number + 1)
    return gl.max(faults, 0) * BAD_INDEX if task.scoring.score_faults else count * 0


@gluon.jit
def _member(
    task: Task,
    splitting: Splitting,
    streaming: Streaming,
    plans: Ring,
    held: Ring,
    share: Share,
    statuses: gl.tensor,
    number: gl.constexpr,
) -> None:
    program, sharer = gl.program_id(0) // task.packing.sharers, gl.program_id(0) % task.packing.sharers
    if number == 2:
        gl.store(statuses + 2 * gl.program_id(0), stream_plan.plan(task, splitting, streaming, plans, share, sharer))
    elif number == 1:
        _start_memory(task, share, sharer)
        _copier(task, streaming, plans, held, sharer)
    else:
        gl.store(
            statuses + 2 * gl.program_id(0) + 1, _consumer(task, splitting, streaming, plans, held, program, sharer)
        )


@gluon.jit
def stream(task: Task, splitting: Splitting, streaming: Streaming, statuses: gl.tensor, registers: gl.tuple) -> None:
    """Each program stores two statuses."""
    buffers = Inputs(
        _allocate(task.inputs.query, streaming.stages, task.packing.rows),
        _allocate(task.inputs.key, streaming.stages, streaming.keys),
        _allocate(task.inputs.value, streaming.stages, streaming.keys),
        (),
    )
    plans, held = stream_plan.make_ring(streaming), ring.make(buffers, streaming.stages, 1, _THREADS)
    follow_previous_kernel()
    lanes = gl.arange(0, splitting.lines_at_once, gl.BlockedLayout([splitting.lines_at_once // 32], [32], [4], [0]))
    share = pooled_share(task.packing, task.walk, splitting, gl.program_id(0) // task.packing.sharers, lanes)
    share_functions_with_workers()
    gl.warp_specialize(
        [(_member, (task, splitting, streaming, plans, held, share, statuses, number)) for number in (0, 1, 2)],
        (4, 4),
        registers,
    )
