"""The passes over whole tensors that come before and after the backward's main kernel.

Every block of keys adds its share to a query's gradient. Where few blocks do, they add in the 16-bit result itself,
which costs about as much accuracy as the rounding of the scores' gradient and saves two passes over an fp32 buffer.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value
from flexind.templates.plan.kernel import list_row

_MOST_DIRECT_SHARES = tl.constexpr(4)
_LOG2_E = tl.constexpr(1.4426950408889634)


class Steps(NamedTuple):
    """One program takes `rows` positions of one head. Heads vary fastest, as they do in most models' memory."""

    heads: Value
    length: Value
    rows: Value


class Matrix(NamedTuple):
    view: Value
    dim: Value
    padded_dim: Value


class Shares(NamedTuple):
    """How many blocks of keys meet a query."""

    counts: Value
    q_block: Value
    per_block: Value
    everything: Value


@triton.jit
def _locate(steps):
    """The batch entry, head, first row, and the step's number in the buffers that have one entry a step."""
    count = tl.cdiv(steps.length, steps.rows)
    h, step, b = (
        tl.program_id(0) % steps.heads,
        tl.program_id(0) // steps.heads % count,
        tl.program_id(0) // steps.heads // count,
    )
    return b, h, step * steps.rows, (b * steps.heads + h) * count + step


@triton.jit
def _tile(matrix, steps, b, h, first):
    rows, columns = first + tl.arange(0, steps.rows)[:, None], tl.arange(0, matrix.padded_dim)[None, :]
    return list_row(matrix.view, b, h, rows) + columns, (rows < steps.length) & (columns < matrix.dim)


@triton.jit
def _load(matrix, steps, b, h, first):
    pointers, inside = _tile(matrix, steps, b, h, first)
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def _store(matrix, steps, b, h, first, values):
    pointers, inside = _tile(matrix, steps, b, h, first)
    tl.store(pointers, values, inside)


@triton.jit
def prepare(steps, out, grad_out, lse_log2, grad_lse_log2, shares, statistics, direct, wide, grad_query):
    """Computes the rows' statistics, and zeroes the buffer in which their dQ is added up."""
    b, h, first, number = _locate(steps)
    rows = first + tl.arange(0, steps.rows)
    delta = tl.sum(_load(out, steps, b, h, first) * _load(grad_out, steps, b, h, first), 1)
    lse = tl.load(list_row(lse_log2, b, h, rows), rows < steps.length, float("-inf"))
    if grad_lse_log2 is not None:
        delta -= tl.load(list_row(grad_lse_log2, b, h, rows), rows < steps.length, 0.0) * _LOG2_E
    # A row with no keys gets weights of zero, and may have been sent a gradient of NaN.
    empty = lse == float("-inf")
    at = statistics + number.to(tl.int64) * 2 * steps.rows + tl.arange(0, steps.rows)
    tl.store(at, tl.where(empty, float("inf"), lse))
    tl.store(at + steps.rows, tl.where(empty, 0.0, delta))

    count = shares.everything if len(shares.counts) == 0 else 0
    for kind in tl.static_range(len(shares.counts)):
        count += tl.load(list_row(shares.counts[kind], b, h, first // shares.q_block)).to(tl.int32) * shares.per_block
    tl.store(direct + number, count <= _MOST_DIRECT_SHARES)
    if count <= _MOST_DIRECT_SHARES:
        _store(grad_query, steps, b, h, first, 0.0)
    else:
        _store(wide, steps, b, h, first, 0.0)


@triton.jit
def round_query_gradient(steps, direct, wide, grad_query, scale):
    b, h, first, number = _locate(steps)
    if tl.load(direct + number) == 0:
        _store(grad_query, steps, b, h, first, _load(wide, steps, b, h, first) * scale)


@triton.jit
def _sum_heads(steps, shares, result, count):
    b, h, first, _ = _locate(steps)
    total = tl.zeros([steps.rows, result.padded_dim], tl.float32)
    for member in range(count):
        total += _load(shares, steps, b, h * count + member, first)
    _store(result, steps, b, h, first, total)


@triton.jit
def sum_groups(steps, key_shares, grad_key, value_shares, grad_value, count):
    """Adds up dK and dV where `count` jobs shared a group of heads."""
    _sum_heads(steps, key_shares, grad_key, count)
    _sum_heads(steps, value_shares, grad_value, count)


@triton.jit
def check_fault(flags):
    assert tl.load(flags + 1) == 0, "flexind: a score_mod indexed outside a captured tensor"
