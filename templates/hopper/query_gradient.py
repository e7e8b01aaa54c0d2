"""dQ in the backward: each step's share is computed in pieces, staged in shared memory, and added to memory by TMA.

The last piece of a step is sent during the next one, while the tensor cores are busy: the fence that must come
between staging and sending takes hundreds of cycles.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

from flexind.templates.entry import Value
from flexind.templates.hopper import lanes, tiles
from flexind.templates.hopper.backward_steps import Address
from flexind.templates.hopper.config import BackwardConfig
from flexind.templates.hopper.rows import DIRECT, WIDE_COLUMNS, Piece, Wide
from flexind.templates.hopper.tiles import ROWS
from flexind.templates.triton_compat import reinterpret, thread_barrier, tma_add

NOWHERE = gl.constexpr(-2)
"""In place of a row of the fp32 buffer: nothing is staged."""


class Target(NamedTuple):
    """Where one piece goes."""

    piece: Value
    wide: Value
    direct: Value


@gluon.jit
def start(piece: Piece, grad_scores: gl.shared_memory_descriptor, key: gl.tuple) -> gl.tensor:
    left = grad_scores.slice(piece.row, ROWS, dim=1).permute((1, 0))
    right = key[piece.part].slice(piece.column_in_part, piece.width, dim=1)
    return warpgroup_mma(left, right, tiles.zeros(piece.width), use_acc=False, is_async=True)


@gluon.jit
def buffer_for(descriptor: tma.tensor_descriptor, staging: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return reinterpret(staging, descriptor.dtype, descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def stage(
    target: Target, staging: gl.shared_memory_descriptor, values: gl.tensor, address: Address, scale: gl.tensor
) -> None:
    if address.wide_row == DIRECT:
        buffer_for(target.direct, staging).reshape(values.shape).store((values * scale).to(target.direct.dtype))
    else:
        buffer_for(target.wide, staging).store(lanes.by_fragment(values).reshape(target.wide.block_type.shape))


@gluon.jit
def send(
    target: Target, staging: gl.shared_memory_descriptor, b: gl.tensor, address: Address, config: BackwardConfig
) -> None:
    if address.wide_row != NOWHERE:
        fence_async_shared()
        thread_barrier()
        if address.wide_row == DIRECT:
            where = [b, address.h, address.step * config.queries + target.piece.row, target.piece.column]
            tma_add(target.direct, where, buffer_for(target.direct, staging))
        else:
            wide_row = address.wide_row + target.piece.offset // WIDE_COLUMNS
            tma_add(target.wide, [wide_row, 0], buffer_for(target.wide, staging))


@gluon.jit
def add_from_registers(wide: Wide, piece: Piece, values: gl.tensor, address: Address) -> None:
    """For a kernel with no shared memory to spare."""
    fragments = lanes.by_fragment(values)
    eighth, warp, element = lanes.fragment_indices(fragments)
    base = wide.base + (address.wide_row.to(gl.int64) * WIDE_COLUMNS + piece.offset)
    gl.atomic_add(base + ((eighth * 4 + warp) * 128 + element), fragments, sem="relaxed")
