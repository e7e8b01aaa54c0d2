"""Joins the softmaxes of the jobs into which a line was cut, always in the same order.

A line has from two jobs to hundreds, and which is known only as the kernel runs. So a lane reads one cell, which is
a few columns of a row, from a few slots, and the more jobs there are, the more lanes work together on each cell.
"""

# Triton builds tuples by growing them, which mypy takes for a change of type.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.decode.jobs import Splitting, counted_steps, find_share, open_numbered, packed_lanes, slot_of
from flexind.templates.entry import Value
from flexind.templates.overlap import follow_previous_kernel
from flexind.templates.portable import tiles
from flexind.templates.portable.errors import check_from
from flexind.templates.portable.forward_kernel import Results, Softmax, write_results
from flexind.templates.portable.scores import MASKED, finite_or_zero
from flexind.templates.portable.tiles import Lanes, Matrix

_STATUSES_AT_ONCE = tl.constexpr(512)


class Merging(NamedTuple):
    lane_bits: Value
    """A program has two to this power of lanes."""
    slots: Value
    """That a lane reads at once."""
    cells_per_row: Value
    crew: Value
    """The programs for each line, or for each cut if lines are pooled."""


class Merge(NamedTuple):
    """What every program reads and writes. The parts of the matrices are the columns of the first cell."""

    results: Value
    partials: Value
    to_log2: Value
    walk: Value
    packing: Value
    merging: Value
    overlapped: Value


class Part(NamedTuple):
    """One program's part in the merge of a line."""

    line: Value
    sharer: Value
    first_slot: Value
    jobs: Value
    rank: Value
    programs: Value


@triton.jit
def _below(softmax: Softmax, peak: tl.tensor, to_log2: tl.constexpr) -> Softmax:
    factor = tl.exp2((softmax.peak - finite_or_zero(peak)) * to_log2)
    return Softmax(peak, softmax.mass * factor, tiles.times(softmax.weighted, factor[:, None]))


@triton.jit
def _fold_slots(
    task: Merge, weighted: Matrix, softmax: Softmax, places: Lanes, stride: tl.tensor, end: tl.tensor
) -> Softmax:
    found, peak = (), softmax.peak
    for index in tl.static_range(task.merging.slots):
        slot = places.index + index * stride
        at = Lanes(places.b, places.h, places.start, slot, places.live & (slot < end))
        peaks = tl.load(tiles.addresses(task.partials.peak, at), at.live, other=MASKED)
        masses = tl.load(tiles.addresses(task.partials.mass, at), at.live, other=0.0)
        found += ((peaks, masses, tiles.load(weighted, at)),)
    for index in tl.static_range(task.merging.slots):
        peak = tl.maximum(peak, found[index][0])
    softmax = _below(softmax, peak, task.to_log2)
    for index in tl.static_range(task.merging.slots):
        other, sums = _below(Softmax(*found[index]), peak, task.to_log2), ()
        for part in tl.static_range(len(other.weighted)):
            sums += (softmax.weighted[part] + other.weighted[part],)
        softmax = Softmax(peak, softmax.mass + other.mass, sums)
    return softmax


@triton.jit
def _fold_lanes(task: Merge, softmax: Softmax, bits: tl.tensor) -> Softmax:
    """Joins the lanes whose numbers differ in the lowest `bits` alone.

    Reducing pairs of a reshaped tile breaks Triton 3.6's layout passes for many widths, and unrolled branches break
    its AMD back end.
    """
    for bit in range(bits):
        other = tl.arange(0, softmax.peak.shape[0]) ^ (1 << bit)
        peak = tl.maximum(softmax.peak, tl.gather(softmax.peak, other, 0))
        own, sums = _below(softmax, peak, task.to_log2), ()
        for part in tl.static_range(len(own.weighted)):
            total = own.weighted[part]
            sums += (total + tl.gather(total, other[:, None].broadcast_to(total.shape), 0),)
        softmax = Softmax(peak, own.mass + tl.gather(own.mass, other, 0), sums)
    return softmax


@triton.jit
def _merge_cells(task: Merge, part: Part, cell: tl.tensor, member: tl.tensor, bits: tl.tensor) -> None:
    row, column = cell // task.merging.cells_per_row, cell % task.merging.cells_per_row * task.results.out.widths[0]
    queries, _ = packed_lanes(task.packing, task.walk, part.line, part.sharer, row)
    dtype: tl.constexpr = task.partials.peak.base.dtype.element_ty
    peak, mass = tl.full(cell.shape, MASKED, dtype), tl.zeros(cell.shape, dtype)
    softmax = Softmax(peak, mass, tiles.zeros(task.partials.weighted, cell.shape[0], dtype))
    end = part.first_slot + part.jobs
    follow_previous_kernel(task.overlapped)
    for first in tl.range(part.first_slot, end, task.merging.slots << bits, num_stages=1):
        places = Lanes(part.sharer, row, first, first + member, queries.live)
        # Triton can pass a matrix on, but neither assign nor return one.
        softmax = _fold_slots(
            task,
            Matrix(task.partials.weighted.base + column, *task.partials.weighted[1:]),
            softmax,
            places,
            1 << bits,
            end,
        )
    write_results(
        Results(
            Matrix(task.results.out.base + column * task.results.out.strides[3], *task.results.out[1:]),
            *task.results[1:],
        ),
        Lanes(queries.b, queries.h, queries.start, queries.index, queries.live & (member == 0)),
        _fold_lanes(task, softmax, bits),
        task.to_log2,
    )


@triton.jit
def _merge_part(task: Merge, part: Part) -> None:
    bits = tl.zeros_like(part.jobs)
    for bit in tl.static_range(task.merging.lane_bits):
        bits += (part.jobs > task.merging.slots << bit).to(tl.int32)
    lanes, at_once = tl.arange(0, 1 << task.merging.lane_bits), 1 << task.merging.lane_bits - bits
    cells: tl.constexpr = task.packing.heads * task.walk.held.tile * task.merging.cells_per_row
    for first in range(part.rank * at_once, cells, part.programs * at_once):
        _merge_cells(task, part, first + (lanes >> bits), lanes & (1 << bits) - 1, bits)


@triton.jit
def merge(task: Merge, splitting: Splitting, statuses: tl.tuple) -> None:
    """A program finds its part while the jobs still run. One with nothing to do ends early, and delays nothing.

    `statuses` is empty, or the address and the number of those that the jobs stored.
    """
    if task.overlapped:
        # The lists were complete before any job let this kernel start. The fence drops older copies from the L1 cache.
        tl.inline_asm_elementwise("fence.acq_rel.gpu; mov.b32 $0, 0;", "=r,~{memory}", [], tl.int32, False, 1)
    rank, place = tl.program_id(0) % task.merging.crew, tl.program_id(0) // task.merging.crew
    number, sharer = place // task.packing.sharers, place % task.packing.sharers
    # The share after this crew's cut, or the second of its line.
    program = number + 1 if splitting.pooled else number * splitting.shares + 1
    share = find_share(task.packing, task.walk, splitting, program)
    if (share.line < task.packing.lines) & (share.start > 0):
        steps = counted_steps(splitting, open_numbered(task.packing, task.walk, share.line))
        if share.start < steps:
            earlier = tl.cdiv(share.start, share.steps)
            jobs = earlier + tl.cdiv(steps - share.start, share.steps)
            first_slot, crews = slot_of(splitting, share.line, program) - earlier, jobs - 1 if splitting.pooled else 1
            rank += (earlier - 1) * task.merging.crew
            _merge_part(task, Part(share.line, sharer, first_slot, jobs, rank, crews * task.merging.crew))
    if tl.program_id(0) == tl.num_programs(0) - 1:
        # Whatever follows this kernel counts on the jobs having ended too.
        follow_previous_kernel(task.overlapped)
        if len(statuses) > 0:
            for first in range(0, statuses[1], _STATUSES_AT_ONCE):
                check_from(statuses[0], statuses[1], first, _STATUSES_AT_ONCE)
