"""A bias that depends on the distance between query and key alone, kept as a table.

Such a bias repeats along diagonals, so one block of 16 rows and 8 columns stands for each eighth diagonal. A warp loads
a block, or adds a block of gradients, with one instruction. The mod runs on the table's entries instead of every score.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value
from flexind.templates.mods.triton import BoundMod

BLOCK = tl.constexpr(128)
BLOCKS_AT_ONCE = tl.constexpr(8)


class Table(NamedTuple):
    """(batch entry and head, diagonal, thread, register), in the units of a dot product."""

    biases: Value
    grads: Value
    trains: Value
    """Whether `grads` is a table of its own, and in use."""
    blocks: Value
    origin: Value
    """The block of the main diagonal."""
    batch_stride: Value
    head_stride: Value


class Extent(NamedTuple):
    heads: Value
    q_len: Value
    kv_len: Value
    holds_keys: Value


@triton.jit
def offset_of(table: Table, b: tl.tensor, h: tl.tensor, block: tl.tensor) -> tl.tensor:
    return ((b * table.batch_stride + h * table.head_stride).to(tl.int64) * table.blocks + block) * BLOCK


@triton.jit
def _entries(table: Table, extent: Extent) -> tl.tuple:
    """This program's entries, a query and a key for each, and whether any score lies at their distance."""
    chunks = table.blocks // BLOCKS_AT_ONCE
    pair, first = tl.program_id(0) // chunks, tl.program_id(0) % chunks * BLOCKS_AT_ONCE
    b, h = pair // extent.heads, pair % extent.heads
    at = tl.arange(0, BLOCKS_AT_ONCE * BLOCK)
    column = (first + at // BLOCK - table.origin) * 8 + at // 4 % 4 * 2 + at % 2
    row = at // 16 % 8 + at // 2 % 2 * 8
    ahead = column - row if extent.holds_keys else row - column
    q, kv = tl.minimum(tl.maximum(ahead, 0), extent.q_len - 1), tl.minimum(tl.maximum(-ahead, 0), extent.kv_len - 1)
    return offset_of(table, b, h, first) + at, b, h, q, kv, q - kv == ahead


@triton.jit
def fill(table: Table, extent: Extent, bias: BoundMod) -> None:
    at, b, h, q, kv, _ = _entries(table, extent)
    tl.store(table.biases + at, bias.function(b, h, q, kv, bias.captures)[0])
    if table.trains:
        tl.store(table.grads + at, 0.0)


@triton.jit
def scatter(table: Table, extent: Extent, score_grad: BoundMod) -> None:
    at, b, h, q, kv, live = _entries(table, extent)
    grads = tl.load(table.grads + at)
    score_grad.function(tl.zeros_like(grads), b, h, q, kv, grads, live & (grads != 0), score_grad.captures)
