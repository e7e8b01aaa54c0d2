"""The streaming kernel's rings in shared memory, and the copier that fills them."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from flexind.templates.decode.jobs import packed_lanes
from flexind.templates.decode.kernels import Task
from flexind.templates.decode.stream_plan import CONTINUE, STOP, Skew, Streaming, Tile, make_plans, open_tile, read
from flexind.templates.entry import Value
from flexind.templates.hopper import ring
from flexind.templates.hopper.ring import Ring
from flexind.templates.portable.tiles import Lanes, Matrix, elements
from flexind.templates.triton_compat import async_load

_THREADS = gl.constexpr(128)


class Rings(NamedTuple):
    plans: Value
    query: Value
    """Bare buffers. A job's queries arrive with its first keys."""
    key: Value
    value: Value


@gluon.constexpr_function
def swizzled(dtype: gl.dtype, width: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(width * dtype.primitive_bitwidth // 8, 128), dtype.primitive_bitwidth, 2)


@gluon.jit
def _allocate(matrix: Matrix, stages: gl.constexpr, rows: gl.constexpr) -> gl.tuple:
    dtype: gl.constexpr = matrix.base.dtype.element_ty
    buffers: gl.tuple = ()
    for part in gl.static_range(len(matrix.widths)):
        buffers += (
            gl.allocate_shared_memory(dtype, [stages, rows, matrix.widths[part]], swizzled(dtype, matrix.widths[part])),
        )
    return buffers


@gluon.jit
def make_rings(task: Task, streaming: Streaming) -> Rings:
    return Rings(
        make_plans(streaming),
        _allocate(task.inputs.query, streaming.stages, task.packing.rows),
        ring.make(_allocate(task.inputs.key, streaming.stages, streaming.keys), streaming.stages, 1, _THREADS),
        ring.make(_allocate(task.inputs.value, streaming.stages, streaming.keys), streaming.stages, 1, _THREADS),
    )


@gluon.jit
def advance(tile: Tile, count: gl.tensor, jobs: gl.tensor, begins: gl.tensor) -> gl.tuple:
    """Counts the filled tiles and the finished jobs that had any, and tells whether the next would be a job's first.

    Queries take their slots by those jobs, so a free slot for keys means one for their queries too.
    """
    ends, unfilled = tile.action != CONTINUE, begins & ~tile.filled
    return count + tile.filled, jobs + (ends & ~unfilled), ends | unfilled


@gluon.jit
def rotation_of(skew: Skew, kv_head: gl.tensor) -> gl.tensor:
    """Puts each line or sector of the cache under neighbouring threads, which then ask for it once.

    Products do not mind, as long as queries are rotated like keys, and sums like values.
    """
    return kv_head * skew.step % skew.period


@gluon.constexpr_function
def _rows_layout(buffers_type: gl.base_type) -> gl.SliceLayout:
    """A thread copies 16 bytes at a time."""
    run, width = 128 // buffers_type.element_ty.primitive_bitwidth, buffers_type.shape[-1]
    return gl.SliceLayout(1, gl.BlockedLayout([1, run], [32 * run // width, width // run], [4, 1], [1, 0]))


@gluon.jit
def _copy(matrix: Matrix, rotation: gl.tensor, lanes: Lanes, buffers: gl.tuple, slot: gl.tensor) -> None:
    """Padding becomes zeros."""
    for part in gl.static_range(len(buffers)):
        async_load(buffers[part].index(slot), *elements(Matrix(*matrix[:-1], rotation), lanes, part))


@gluon.jit
def _cached_lanes(streaming: Streaming, plans: Ring, tile: Tile, b: gl.tensor, h: gl.tensor, into: Ring) -> Lanes:
    index = read(plans.tiles.keys, streaming, tile.number, _rows_layout(into.tiles[-1].type))
    return Lanes(b, h, tile.line, index, index >= 0)


@gluon.jit
def copy_tiles(task: Task, streaming: Streaming, rings: Rings, sharer: gl.tensor) -> None:
    rows = gl.arange(0, task.packing.rows, _rows_layout(rings.query[-1].type))
    count, jobs, begins = sharer * 0, sharer * 0, sharer >= 0
    tile = open_tile(rings.plans, streaming, count)
    while tile.action != STOP:
        if tile.filled:
            queries, kv_head = packed_lanes(task.packing, task.walk, tile.line, sharer, rows)
            keys = _cached_lanes(streaming, rings.plans, tile, queries.b, kv_head, rings.key)
            values = _cached_lanes(streaming, rings.plans, tile, queries.b, kv_head, rings.value)
            rotation, slot = rotation_of(streaming.key_skew, kv_head), ring.await_free(rings.key, count)
            _copy(task.inputs.key, rotation, keys, rings.key.tiles, slot)
            if begins:
                _copy(task.inputs.query, rotation, queries, rings.query, ring.slot(rings.key, jobs))
            async_copy.mbarrier_arrive(rings.key.full.index(slot), increment_count=False)
            rotation, slot = rotation_of(streaming.value_skew, kv_head), ring.await_free(rings.value, count)
            _copy(task.inputs.value, rotation, values, rings.value.tiles, slot)
            async_copy.mbarrier_arrive(rings.value.full.index(slot), increment_count=False)
        count, jobs, begins = advance(tile, count, jobs, begins)
        tile = open_tile(rings.plans, streaming, tile.number + 1)
    async_copy.commit_group()
    async_copy.wait_group(0)
