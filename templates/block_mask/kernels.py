"""The Triton kernels that build block lists. A set is one batch entry and head, and every tensor is contiguous."""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.block_mask import request
from flexind.templates.entry import Value
from flexind.templates.mods.triton import BoundMod
from flexind.templates.mods.triton_library import clamped_run, in_unsigned_order
from flexind.templates.overlap import follow_previous_kernel
from flexind.templates.triton_compat import mend_interpreter

mend_interpreter()

_UNDECIDED, _FULL = tl.constexpr(request.UNDECIDED), tl.constexpr(request.FULL)
_EMPTY, _PARTIAL = tl.constexpr(request.EMPTY), tl.constexpr(request.PARTIAL)


class Axis(NamedTuple):
    length: Value
    block: Value
    blocks: Value
    may_be_full: Value
    tile: Value
    """The positions evaluated at once, a power of two."""


class Summary(NamedTuple):
    axis: Value
    term: Value
    greatest: Value
    extremes: Value


@triton.jit
def _positions(axis: Axis, block: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Those past the block's end repeat its last, which changes no minimum or maximum."""
    first = block * axis.block
    return clamped_run(first + start + tl.arange(0, axis.tile), first + tl.minimum(axis.length - first, axis.block) - 1)


@triton.jit
def _extreme(summary: Summary, b: tl.tensor, h: tl.tensor, block: tl.tensor, start: tl.tensor) -> tl.tensor:
    positions = _positions(summary.axis, block, start)
    values, _ = summary.term.function(b, h, 0, positions, summary.term.captures)
    values, _ = tl.broadcast(values, positions)
    flipped: tl.constexpr = values.dtype == tl.int32
    if flipped:
        values = in_unsigned_order(values)
    extreme = tl.max(values, 0) if summary.greatest else tl.min(values, 0)
    if flipped:
        extreme = in_unsigned_order(extreme.to(tl.int32, bitcast=True)).to(tl.int32, bitcast=True)
    return extreme


@triton.jit
def _summarise(summary: Summary, which: tl.tensor, heads: tl.tensor, block: tl.tensor) -> None:
    if block < summary.axis.blocks:
        extreme = _extreme(summary, which // heads, which % heads, block, 0)
        for start in range(summary.axis.tile, summary.axis.block, summary.axis.tile):
            other = _extreme(summary, which // heads, which % heads, block, start)
            extreme = tl.maximum(extreme, other) if summary.greatest else tl.minimum(extreme, other)
        tl.store(summary.extremes + which.to(tl.int64) * summary.axis.blocks + block, extreme)


@triton.jit
def summarise(summaries: tl.tuple, heads: tl.tensor, blocks: tl.tensor, overlapped: tl.constexpr) -> None:
    follow_previous_kernel(overlapped)
    for i in tl.static_range(len(summaries)):
        _summarise(summaries[i], tl.program_id(0) // blocks, heads, tl.program_id(0) % blocks)


@triton.jit
def _none(flags: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(flags.to(tl.int32), 0), 0) == 0


@triton.jit
def _evaluate(
    mask: BoundMod, queries: Axis, keys: Axis, b: tl.tensor, h: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """The kind of one block, from all its scores."""
    kept = tl.zeros((queries.tile, keys.tile), tl.int1)
    dropped, faults = kept, kept
    for q_start in range(0, queries.block, queries.tile):
        q = _positions(queries, row, q_start)[:, None]
        for kv_start in range(0, keys.block, keys.tile):
            keep, fault = mask.function(b, h, q, _positions(keys, column, kv_start)[None, :], mask.captures)
            kept, dropped, faults = kept | keep, dropped | ~keep, faults | fault
    assert _none(faults), "flexind: a mask_mod indexes a captured tensor out of bounds, or divides an integer by zero"
    return tl.where(_none(kept), 0, _FULL) + tl.where(_none(dropped), 0, _EMPTY)


@triton.jit
def classify(
    mask: BoundMod,
    verdict: BoundMod,
    queries: Axis,
    keys: Axis,
    heads: tl.tensor,
    kinds: tl.tensor,
    width: tl.constexpr,
    overlapped: tl.constexpr,
) -> None:
    """A program takes `width` blocks of a row."""
    follow_previous_kernel(overlapped)
    parts = tl.cdiv(keys.blocks, width)
    line, columns = tl.program_id(0) // parts, tl.program_id(0) % parts * width + tl.arange(0, width)
    row, h, b = line % queries.blocks, line // queries.blocks % heads, line // queries.blocks // heads
    kind, _ = verdict.function(b, h, row, tl.minimum(columns, keys.blocks - 1), verdict.captures)
    kind = tl.where(columns < keys.blocks, kind, _EMPTY)
    for _block in range(tl.sum((kind == _UNDECIDED).to(tl.int32))):
        column = tl.min(tl.where(kind == _UNDECIDED, columns, keys.blocks))
        kind = tl.where(columns == column, _evaluate(mask, queries, keys, b, h, row, column), kind)
    tl.store(kinds + line.to(tl.int64) * keys.blocks + columns, kind.to(tl.int8), columns < keys.blocks)


@triton.jit
def _chosen(
    kinds: tl.tensor,
    step: tl.tensor,
    entry: tl.tensor,
    entries: Axis,
    line_may_be_full: tl.tensor,
    wanted: tl.constexpr,
) -> tl.tensor:
    kind = tl.load(kinds + entry.to(tl.int64) * step, entry < entries.blocks, _EMPTY)
    kind = tl.where((kind == _FULL) & ~(line_may_be_full & (entry < entries.may_be_full)), _PARTIAL, kind)
    return (kind == wanted).to(tl.int32)


@triton.jit
def _list_line(
    kinds: tl.tensor,
    line_step: tl.tensor,
    entry_step: tl.tensor,
    lines: Axis,
    entries: Axis,
    outputs: tl.tuple,
    line: tl.tensor,
    width: tl.constexpr,
) -> None:
    own = line % lines.blocks
    kinds += (line - own).to(tl.int64) * entries.blocks + own.to(tl.int64) * line_step
    for full in tl.static_range(2):
        count, listed = 0, 0
        for start in range(0, entries.blocks, width):
            entry = start + tl.arange(0, width)
            count += tl.sum(
                _chosen(kinds, entry_step, entry, entries, own < lines.may_be_full, _FULL if full else _PARTIAL)
            )
        tl.store(outputs[2 * full] + line, count)
        for start in range(0, entries.blocks, width):
            entry = start + tl.arange(0, width)
            chosen = _chosen(kinds, entry_step, entry, entries, own < lines.may_be_full, _FULL if full else _PARTIAL)
            before = listed + tl.cumsum(chosen, 0) - chosen
            place = tl.where(chosen == 1, before, count + entry - before)
            tl.store(outputs[2 * full + 1] + line.to(tl.int64) * entries.blocks + place, entry, entry < entries.blocks)
            listed += tl.sum(chosen)


@triton.jit
def list_blocks(
    kinds: tl.tensor,
    queries: Axis,
    keys: Axis,
    by_query: tl.tuple,
    by_key: tl.tuple,
    rows: tl.tensor,
    width: tl.constexpr,
    overlapped: tl.constexpr,
) -> None:
    """The first `rows` programs list a row of blocks each, and any others a column."""
    follow_previous_kernel(overlapped)
    if tl.program_id(0) < rows:
        _list_line(kinds, keys.blocks, 1, queries, keys, by_query, tl.program_id(0), width)
    elif len(by_key) > 0:
        _list_line(kinds, 1, keys.blocks, keys, queries, by_key, tl.program_id(0) - rows, width)
