"""The passes over whole tensors that come before and after the backward's main kernel.

Every block of keys adds its share to a query's gradient. Where few blocks do, they add in the 16-bit result itself,
which saves two passes over an fp32 buffer.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates import problem
from flexind.templates.entry import Value, View
from flexind.templates.lists import list_row
from flexind.templates.overlap import follow_previous_kernel
from flexind.templates.plan.patches import position

DIRECT = tl.constexpr(-1)
WIDE_COLUMNS = tl.constexpr(32)
LOG2_E = tl.constexpr(problem.LOG2_E)


class Steps(NamedTuple):
    """A step is `rows` positions of one head. Heads vary fastest, as they do in most models' memory."""

    count: Value
    heads: Value
    length: Value
    rows: Value
    patches: Value


class Matrix(NamedTuple):
    view: Value
    dim: Value
    padded_dim: Value


class Piece(NamedTuple):
    """64 rows of a step's dQ, and at most 64 of its columns."""

    row: Value
    column: Value
    width: Value
    part: Value
    column_in_part: Value
    offset: Value
    """Within the step's share of the fp32 buffer."""


class Wide(NamedTuple):
    """The fp32 buffer. It holds piece after piece, each in the order of the registers that computed it."""

    base: Value
    step_size: Value
    pieces: Value
    rows: Value
    """For each step: where it begins, in rows of WIDE_COLUMNS. Or DIRECT."""


class Shares(NamedTuple):
    """How many blocks of keys meet a query."""

    counts: Value
    q_block: Value
    per_block: Value
    everything: Value
    most_direct: Value


@triton.jit
def _from_fragments(values: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """The inverse of `lanes.by_fragment`."""
    return values.reshape([width // 8, 4, 8, 4, 2, 2]).permute((1, 4, 2, 0, 3, 5)).reshape([64, width])


@triton.jit
def _wide_piece(wide: Wide, number: tl.tensor, piece: Piece) -> tl.tensor:
    return wide.base + (number.to(tl.int64) * wide.step_size + piece.offset) + tl.arange(0, 64 * piece.width)


@triton.jit
def _locate(steps: Steps, turn: tl.tensor) -> tl.tuple:
    """The batch entry, head, first row, and the step's number in the buffers that have one entry a step.

    The last rows come first, so that the first ones are in the L2 cache for the kernel that follows.
    """
    place, count = tl.maximum(steps.count - 1 - turn, 0), tl.cdiv(steps.length, steps.rows)
    h, step, b = place % steps.heads, place // steps.heads % count, place // steps.heads // count
    return b, h, step * steps.rows, (b * steps.heads + h) * count + step


@triton.jit
def _tile(matrix: Matrix, steps: Steps, b: tl.tensor, h: tl.tensor, first: tl.tensor) -> tl.tuple:
    rows, inside = position(steps.patches, first + tl.arange(0, steps.rows)[:, None], steps.length)
    columns = tl.arange(0, matrix.padded_dim)[None, :]
    return list_row(matrix.view, b, h, rows) + columns, inside & (columns < matrix.dim)


@triton.jit
def _load(matrix: Matrix, steps: Steps, b: tl.tensor, h: tl.tensor, first: tl.tensor) -> tl.tensor:
    pointers, inside = _tile(matrix, steps, b, h, first)
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def _store(matrix: Matrix, steps: Steps, b: tl.tensor, h: tl.tensor, first: tl.tensor, values: tl.tensor) -> None:
    pointers, inside = _tile(matrix, steps, b, h, first)
    tl.store(pointers, values, inside)


@triton.jit
def prepare(
    steps: Steps,
    out: Matrix,
    grad_out: Matrix,
    lse_log2: View,
    peaks: View,
    grad_lse_log2: View,
    shares: Shares,
    statistics: tl.tensor,
    wide: Wide,
    grad_query: Matrix,
) -> None:
    """Computes the rows' statistics, and zeroes the buffer in which their dQ is added up."""
    follow_previous_kernel()
    b, h, first, number = _locate(steps, tl.program_id(0))
    rows, inside = position(steps.patches, first + tl.arange(0, steps.rows), steps.length)
    delta = tl.sum(_load(out, steps, b, h, first) * _load(grad_out, steps, b, h, first), 1)
    lse = tl.load(list_row(lse_log2, b, h, rows), inside, float("-inf"))
    if grad_lse_log2 is not None:
        delta -= tl.load(list_row(grad_lse_log2, b, h, rows), inside, 0.0) * LOG2_E
    # A row with no keys gets weights of zero, and may have been sent a gradient of NaN.
    empty = lse == float("-inf")
    at = statistics + number.to(tl.int64) * (2 if peaks is None else 3) * steps.rows + tl.arange(0, steps.rows)
    tl.store(at, tl.where(empty, float("inf"), lse))
    tl.store(at + steps.rows, tl.where(empty, 0.0, delta))
    if peaks is not None:
        tl.store(at + 2 * steps.rows, tl.load(list_row(peaks, b, h, rows), inside, 0.0))

    count = shares.everything if len(shares.counts) == 0 else 0
    for kind in tl.static_range(len(shares.counts)):
        count += tl.load(list_row(shares.counts[kind], b, h, first // shares.q_block)).to(tl.int32) * shares.per_block
    if count <= shares.most_direct:
        tl.store(wide.rows + number, DIRECT)
        _store(grad_query, steps, b, h, first, 0.0)
    else:
        tl.store(wide.rows + number, number * (wide.step_size // WIDE_COLUMNS))
        for piece in tl.static_range(len(wide.pieces)):
            tl.store(_wide_piece(wide, number, wide.pieces[piece]), 0.0)


@triton.jit
def _round_piece(
    steps: Steps, piece: Piece, values: tl.tensor, grad_query: Matrix, b: tl.tensor, h: tl.tensor, first: tl.tensor
) -> None:
    rows, inside = position(steps.patches, first + piece.row + tl.arange(0, 64)[:, None], steps.length)
    columns = piece.column + tl.arange(0, piece.width)[None, :]
    inside &= columns < grad_query.dim
    rounded = _from_fragments(values.to(grad_query.view.base.dtype.element_ty), piece.width)
    tl.store(list_row(grad_query.view, b, h, rows) + columns, rounded, inside)


@triton.jit
def round_query_gradient(
    steps: Steps, wide: Wide, grad_query: Matrix, scale: tl.constexpr, at_once: tl.constexpr
) -> None:
    follow_previous_kernel()
    turns = tl.program_id(0) * at_once + tl.arange(0, at_once)
    waiting = (tl.load(wide.rows + _locate(steps, turns)[3]) != DIRECT) & (turns < steps.count)
    for _ in range(tl.sum(waiting.to(tl.int32))):
        turn = tl.max(tl.where(waiting, turns, -1))
        waiting &= turns != turn
        b, h, first, number = _locate(steps, turn)
        loaded: tl.tuple = ()
        for piece in tl.static_range(len(wide.pieces)):
            loaded += (tl.load(_wide_piece(wide, number, wide.pieces[piece])),)
        for piece in tl.static_range(len(wide.pieces)):
            _round_piece(steps, wide.pieces[piece], loaded[piece] * scale, grad_query, b, h, first)


@triton.jit
def _sum_heads(steps: Steps, shares: Matrix, result: Matrix, count: tl.tensor) -> None:
    b, h, first, _ = _locate(steps, tl.program_id(0))
    total = tl.zeros([steps.rows, result.padded_dim], tl.float32)
    for member in range(count):
        total += _load(shares, steps, b, h * count + member, first)
    _store(result, steps, b, h, first, total)


@triton.jit
def sum_groups(
    steps: Steps, key_shares: Matrix, grad_key: Matrix, value_shares: Matrix, grad_value: Matrix, count: tl.tensor
) -> None:
    """Adds up dK and dV where `count` jobs shared a group of heads."""
    follow_previous_kernel()
    _sum_heads(steps, key_shares, grad_key, count)
    _sum_heads(steps, value_shares, grad_value, count)
