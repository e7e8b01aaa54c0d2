"""Tiles in shared memory and their products.

Gluon's shapes are powers of two, so a tile is a tuple of parts that together cover the head dim: 96 is 64 + 32. A
tensor likewise has one TMA descriptor a part.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from flexind.templates.plan.patches import Patches, cell
from flexind.templates.triton_compat import tma_load, tma_store

ROWS = gl.constexpr(64)
"""What one warpgroup multiplies at a time."""


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int) -> gl.DotOperandLayout:
    """Of a left operand in registers, for a product with that many columns."""
    return gl.DotOperandLayout(0, accumulator_layout(columns), 2)


@gluon.constexpr_function
def nbytes(descriptor_types: gl.tuple_type) -> int:
    return sum(part.block_type.nbytes for part in descriptor_types.types)


@gluon.constexpr_function
def first_column(descriptor_types: gl.tuple_type, part: int) -> int:
    return sum(earlier.block_type.shape[-1] for earlier in descriptor_types.types[:part])


@gluon.constexpr_function
def width_of(descriptor_or_buffer_type: gl.base_type) -> int:
    return getattr(descriptor_or_buffer_type, "block_type", descriptor_or_buffer_type).shape[-1]


@gluon.constexpr_function
def _as_matrix(buffers_type: gl.base_type) -> list[int]:
    return [math.prod(buffers_type.shape[1:-1]), buffers_type.shape[-1]]


@gluon.jit
def corner_of(b: gl.tensor, h: gl.tensor, row: gl.tensor, patches: Patches) -> gl.tuple:
    """A tile's coordinates in its descriptors, but for the column."""
    return (b, h, row) if patches is None else (b, h) + cell(patches, row)[:2]  # noqa: RUF005


@gluon.jit
def allocate(descriptors: gl.tuple, slots: gl.constexpr) -> gl.tuple:
    buffers: gl.tuple = ()
    for part in gl.static_range(len(descriptors)):
        shape = gl.constexpr([slots] + descriptors[part].block_type.shape)  # noqa: RUF005
        buffers += (gl.allocate_shared_memory(descriptors[part].dtype, shape, descriptors[part].layout),)
    return buffers


@gluon.jit
def one_buffer(descriptor: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def load(
    descriptors: gl.tuple,
    buffers: gl.tuple,
    slot: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    corner: gl.tuple,
) -> None:
    for part in gl.static_range(len(descriptors)):
        where = corner + (first_column(descriptors.type, part),)  # noqa: RUF005
        tma_load(descriptors[part], where, barrier, buffers[part].index(slot))


@gluon.jit
def at(buffers: gl.tuple, slot: gl.tensor) -> gl.tuple:
    tile: gl.tuple = ()
    for part in gl.static_range(len(buffers)):
        tile += (buffers[part].index(slot).reshape(_as_matrix(buffers[part].type)),)
    return tile


@gluon.jit
def rows_of(tile: gl.tuple, consumer: gl.constexpr) -> gl.tuple:
    rows: gl.tuple = ()
    for part in gl.static_range(len(tile)):
        rows += (tile[part].slice(consumer * ROWS, ROWS),)
    return rows


@gluon.jit
def zeros(columns: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, columns], gl.float32, accumulator_layout(columns))


@gluon.jit
def zeros_like(descriptors: gl.tuple) -> gl.tuple:
    tile: gl.tuple = ()
    for part in gl.static_range(len(descriptors)):
        tile += (zeros(width_of(descriptors[part].type)),)
    return tile


@gluon.jit
def start_inner_products(left: gl.tuple, right: gl.tuple, bias: gl.tensor = None) -> gl.tensor:
    """Starts left @ right.T + bias, as one group of the tensor cores' work for each part."""
    products = zeros(right[0].shape[0]) if bias is None else bias
    for part in gl.static_range(len(left)):
        products = warpgroup_mma(
            left[part], right[part].permute((1, 0)), products, use_acc=part > 0 or bias is not None, is_async=True
        )
    return products


@gluon.jit
def start_adding(totals: gl.tuple, weights: gl.tensor, tile: gl.tuple, use_totals: gl.tensor) -> gl.tuple:
    """Starts totals + weights @ tile, as one group for each part."""
    started: gl.tuple = ()
    for part in gl.static_range(len(tile)):
        operand = gl.convert_layout(weights, operand_layout(tile[part].shape[1]), assert_trivial=True)
        started += (warpgroup_mma(operand, tile[part], totals[part], use_acc=use_totals, is_async=True),)
    return started


@gluon.jit
def finish(started: gl.tuple, later: gl.constexpr) -> gl.tuple:
    """Waits for a tile, with `later` groups started after it."""
    finished = warpgroup_mma_wait(later, deps=started)
    return (finished,) if len(started) == 1 else finished


@gluon.jit
def times_rows(tile: gl.tuple, factors: gl.tensor) -> gl.tuple:
    scaled: gl.tuple = ()
    for part in gl.static_range(len(tile)):
        column = gl.convert_layout(factors, gl.SliceLayout(1, tile[part].type.layout), assert_trivial=True)
        scaled += (tile[part] * column[:, None],)
    return scaled


@gluon.jit
def store_part(
    descriptors: gl.tuple,
    part: gl.constexpr,
    buffer: gl.shared_memory_descriptor,
    values: gl.tensor,
    corner: gl.tuple,
    pending: gl.constexpr,
) -> None:
    """Writes the buffer once all but the last `pending` stores have left theirs."""
    tma.store_wait(pending)
    buffer.reshape(values.shape).store(values.to(buffer.dtype))
    fence_async_shared()
    tma_store(descriptors[part], corner + (first_column(descriptors.type, part),), buffer)  # noqa: RUF005


@gluon.jit
def store(descriptors: gl.tuple, buffers: gl.tuple, tile: gl.tuple, corner: gl.tuple) -> None:
    """Parts take the buffers in turn."""
    for part in gl.static_range(len(tile)):
        store_part(descriptors, part, buffers[part % len(buffers)], tile[part], corner, len(buffers) - 1)
