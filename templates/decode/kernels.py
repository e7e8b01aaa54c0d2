"""Attention for few queries: each program takes a share of the keys, and a second kernel merges their softmaxes."""

# Triton builds tuples by growing them, which mypy takes for a change of type.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.decode.jobs import (
    Job,
    Packing,
    Splitting,
    find_job,
    helper_job,
    open_numbered,
    packed_lanes,
    second_job,
    split_line,
)
from flexind.templates.entry import Value
from flexind.templates.overlap import follow_previous_kernel
from flexind.templates.portable import tiles
from flexind.templates.portable.errors import Errors, report
from flexind.templates.portable.forward_kernel import Results, Softmax, attend, write_results
from flexind.templates.portable.scores import MASKED, finite_or_zero
from flexind.templates.portable.tiles import Lanes, Matrix
from flexind.templates.portable.walk import Walk


class Partials(NamedTuple):
    """The fields of a `Softmax`, as tensors whose first axes are sharer, row and slot. Each program has a slot."""

    peak: Value
    mass: Value
    weighted: Value


@triton.jit
def _write_partials(
    partials: Partials, sharer: tl.tensor, rows: tl.tensor, slot: tl.tensor, live: tl.tensor, softmax: Softmax
) -> None:
    places = Lanes(sharer, rows, slot, tl.zeros_like(rows) + slot, live)
    tl.store(tiles.addresses(partials.peak, places), softmax.peak, live)
    tl.store(tiles.addresses(partials.mass, places), softmax.mass, live)
    tiles.store(partials.weighted, places, softmax.weighted)


class Task(NamedTuple):
    """What every job reads and writes."""

    inputs: Value
    results: Value
    partials: Value
    scoring: Value
    walk: Value
    packing: Value


@triton.jit
def _run_job(task: Task, splitting: Splitting, job: Job, sharer: tl.tensor, slot: tl.tensor) -> tl.tensor:
    line = open_numbered(task.packing, task.walk, job.line)
    share, jobs = split_line(splitting, job, line)
    status = tl.zeros_like(slot)
    if job.rank < jobs:
        rows = tl.arange(0, task.packing.rows)
        queries, kv_head = packed_lanes(task.packing, task.walk, job.line, sharer, rows)
        first, last = job.rank * share, tl.minimum((job.rank + 1) * share, line.steps)
        softmax, status = attend(task.inputs, task.scoring, task.walk, line, queries, kv_head, first, last)
        if task.partials.peak is None or jobs == 1:
            write_results(task.results, queries, softmax, task.scoring.to_log2)
        else:
            _write_partials(task.partials, sharer, rows, slot, queries.live, softmax)
    return status


@triton.jit
def decode(task: Task, splitting: Splitting, overlapped: tl.constexpr, errors: Errors) -> None:
    follow_previous_kernel(overlapped)
    # Neighbouring programs read the same positions of different heads, which often lie side by side.
    program, sharer = tl.program_id(0) // task.packing.sharers, tl.program_id(0) % task.packing.sharers
    job, status = find_job(task.packing, task.walk, splitting, program), tl.zeros_like(program)
    if job.line < task.packing.lines:
        status = _run_job(task, splitting, job, sharer, program)
    report(errors, status)


class Merging(NamedTuple):
    """How merges are shared out, and what a program reads at once."""

    by_line: Value
    """Each line has a merge. Otherwise each helper has, which acts if it did a line's second job."""
    rows: Value
    slots: Value
    slices: Value
    """A row's columns are shared out among so many programs. The matrices are as wide as one slice."""


@triton.jit
def _fold_slots(
    softmax: Softmax, partials: Partials, places: Lanes, merging: Merging, to_log2: tl.constexpr
) -> Softmax:
    shape: tl.constexpr = (merging.slots, merging.rows)
    peaks = tl.load(tiles.addresses(partials.peak, places), places.live, other=MASKED).reshape(shape)
    masses = tl.load(tiles.addresses(partials.mass, places), places.live, other=0.0).reshape(shape)
    parts = tiles.load(partials.weighted, places)
    peak = tl.maximum(softmax.peak, tl.max(peaks, 0))
    factors = tl.exp2((peaks - finite_or_zero(peak)[None, :]) * to_log2)
    decay = tl.exp2((softmax.peak - finite_or_zero(peak)) * to_log2)
    weighted = ()
    for index in tl.static_range(len(softmax.weighted)):
        part = tiles.part_of(partials.weighted, parts, index)
        scaled = part.reshape(merging.slots, merging.rows, part.shape[1]) * factors[:, :, None]
        weighted += (softmax.weighted[index] * decay[:, None] + tl.sum(scaled, 0),)
    return Softmax(peak, softmax.mass * decay + tl.sum(masses * factors, 0), weighted)


class Band(NamedTuple):
    """The rows of a line that one program merges, and where their later jobs left them."""

    line: Value
    sharer: Value
    first_row: Value
    second_slot: Value
    jobs: Value


@triton.jit
def _merge_band(
    results: Results,
    partials: Partials,
    to_log2: tl.constexpr,
    walk: Walk,
    packing: Packing,
    band: Band,
    merging: Merging,
    overlapped: tl.constexpr,
) -> None:
    queries, _ = packed_lanes(packing, walk, band.line, band.sharer, band.first_row + tl.arange(0, merging.rows))
    lanes = tl.arange(0, merging.slots * merging.rows)
    rows = band.first_row + lanes % merging.rows
    live = packed_lanes(packing, walk, band.line, band.sharer, rows)[0].live
    dtype: tl.constexpr = partials.peak.base.dtype.element_ty
    peak, mass = tl.full([merging.rows], MASKED, dtype), tl.zeros([merging.rows], dtype)
    softmax = Softmax(peak, mass, tiles.zeros(partials.weighted, merging.rows, dtype))
    follow_previous_kernel(overlapped)
    for start in range(0, band.jobs, merging.slots):
        rank = start + lanes // merging.rows
        slots = tl.where(rank == 0, band.line, band.second_slot + rank - 1)
        places = Lanes(band.sharer, rows, band.line, slots, (rank < band.jobs) & live)
        softmax = _fold_slots(softmax, partials, places, merging, to_log2)
    write_results(results, queries, softmax, to_log2)


@triton.jit
def merge(
    results: Results,
    partials: Partials,
    to_log2: tl.constexpr,
    walk: Walk,
    packing: Packing,
    splitting: Splitting,
    merging: Merging,
    overlapped: tl.constexpr,
) -> None:
    """A program merges a few of a line's rows, in the order of its jobs.

    It finds them while the jobs still run. One with nothing to merge ends early, so that it delays nothing.
    """
    if overlapped:
        # The lists were complete before any job let this kernel start. The fence drops older copies from the L1 cache.
        tl.inline_asm_elementwise("fence.acq_rel.gpu; mov.b32 $0, 0;", "=r,~{memory}", [], tl.int32, False, 1)
    bands: tl.constexpr = (packing.heads * walk.held.tile + merging.rows - 1) // merging.rows
    column, place = tl.program_id(0) % merging.slices * results.out.dim, tl.program_id(0) // merging.slices
    first_row, pair = place % bands * merging.rows, place // bands
    sharer, jobs = pair % packing.sharers, tl.zeros_like(pair)
    if merging.by_line:
        job, helper = second_job(packing, walk, splitting, pair // packing.sharers)
    else:
        helper = pair // packing.sharers
        job = helper_job(packing, walk, splitting, helper)
    if (job.line < packing.lines) & (job.rank == 1):
        jobs = split_line(splitting, job, open_numbered(packing, walk, job.line))[1]
    if jobs > 1:
        # Triton can pass a matrix on, but neither assign nor return one.
        _merge_band(
            Results(Matrix(results.out.base + column * results.out.strides[3], *results.out[1:]), *results[1:]),
            Partials(partials.peak, partials.mass, Matrix(partials.weighted.base + column, *partials.weighted[1:])),
            to_log2,
            walk,
            packing,
            Band(job.line, sharer, first_row, packing.lines + helper, jobs),
            merging,
            overlapped,
        )
    elif tl.program_id(0) == 0:
        # Whatever follows this kernel counts on the jobs having ended too.
        follow_previous_kernel(overlapped)
