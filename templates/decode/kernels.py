"""Attention for few queries: each program takes a share of the keys, and a second kernel merges their softmaxes."""

# Triton builds tuples by growing them, which mypy takes for a change of type.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.decode.jobs import (
    START_UP,
    Packing,
    Splitting,
    find_stretch,
    open_numbered,
    packed_lanes,
    read_record,
    write_record,
)
from flexind.templates.entry import Value
from flexind.templates.portable import tiles
from flexind.templates.portable.errors import Errors, report
from flexind.templates.portable.forward_kernel import Results, Softmax, attend, write_results
from flexind.templates.portable.scores import MASKED, finite_or_zero
from flexind.templates.portable.tiles import Lanes
from flexind.templates.portable.walk import Line, Walk


class Partials(NamedTuple):
    """The fields of a `Softmax`, as tensors whose first axes are sharer, row and slot."""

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


@triton.jit
def _follow_previous_kernel(overlapped: tl.constexpr) -> None:
    """An overlapped kernel starts early, and must not touch memory before this. It lets the next one start too."""
    if overlapped:
        instructions: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(instructions, "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)


class Task(NamedTuple):
    """What every job reads and writes."""

    inputs: Value
    results: Value
    partials: Value
    scoring: Value
    walk: Value
    packing: Value


@triton.jit
def _run_job(
    task: Task,
    number: tl.tensor,
    line: Line,
    sharer: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    slot: tl.tensor,
    alone: tl.tensor,
) -> tl.tensor:
    rows = tl.arange(0, task.packing.rows)
    queries, kv_head = packed_lanes(task.packing, task.walk, number, sharer, rows)
    last = tl.minimum(last, line.steps)
    softmax, status = attend(task.inputs, task.scoring, task.walk, line, queries, kv_head, first, last)
    if task.partials.peak is None or alone:
        write_results(task.results, queries, softmax, task.scoring.to_log2)
    else:
        _write_partials(task.partials, sharer, rows, slot, queries.live, softmax)
    return status


@triton.jit
def _run_split(task: Task, splitting: Splitting, program: tl.tensor, sharer: tl.tensor) -> tl.tensor:
    number, job = program // splitting.programs, program % splitting.programs
    line = open_numbered(task.packing, task.walk, number)
    share = tl.maximum(tl.cdiv(line.steps, splitting.programs), splitting.least_steps)
    jobs = tl.zeros_like(job) + splitting.programs
    if splitting.records is not None:
        jobs = tl.maximum(tl.cdiv(line.steps, share), 1)
        if job == 0 and sharer == 0:
            write_record(splitting, number, number, program, jobs)
    status = tl.zeros_like(job)
    if job < jobs:
        status = _run_job(task, number, line, sharer, job * share, (job + 1) * share, program, jobs == 1)
    return status


@triton.jit
def _run_stretch(task: Task, splitting: Splitting, program: tl.tensor, sharer: tl.tensor) -> tl.tensor:
    stretch = find_stretch(task.packing, task.walk, splitting, program)
    offset, jobs, status = stretch.offset, tl.zeros_like(program), tl.zeros_like(program)
    for passed in range(stretch.end_line - stretch.first_line):
        number = stretch.first_line + passed
        line = open_numbered(task.packing, task.walk, number)
        begins_here = offset >= stretch.begin
        first = stretch.begin - offset - START_UP
        offset += START_UP + line.steps
        jobs = tl.where(begins_here, (offset - 1) // stretch.length - program + 1, 0)
        last = first + stretch.length
        status |= _run_job(task, number, line, sharer, tl.maximum(first, 0), last, program + number, jobs == 1)
    if sharer == 0:
        # Only a stretch's last line can begin in it and go on beyond it.
        write_record(splitting, program, stretch.end_line - 1, program + stretch.end_line - 1, jobs)
    return status


@triton.jit
def decode(task: Task, splitting: Splitting, overlapped: tl.constexpr, errors: Errors) -> None:
    _follow_previous_kernel(overlapped)
    # Neighbouring programs read the same positions of different heads, which often lie side by side.
    program, sharer = tl.program_id(0) // task.packing.sharers, tl.program_id(0) % task.packing.sharers
    if splitting.balanced:
        report(errors, _run_stretch(task, splitting, program, sharer))
    else:
        report(errors, _run_split(task, splitting, program, sharer))


@triton.jit
def merge(
    results: Results,
    partials: Partials,
    to_log2: tl.constexpr,
    walk: Walk,
    packing: Packing,
    splitting: Splitting,
    slots_at_once: tl.constexpr,
    overlapped: tl.constexpr,
) -> None:
    """A program merges one row, in an order that its slots fix."""
    _follow_previous_kernel(overlapped)
    used_rows: tl.constexpr = packing.heads * walk.held.tile
    row, pair = tl.program_id(0) % used_rows, tl.program_id(0) // used_rows
    sharer = pair % packing.sharers
    number, first_slot, jobs = read_record(splitting, pair // packing.sharers)
    if jobs <= 1:
        return
    query, _ = packed_lanes(packing, walk, number, sharer, row + tl.arange(0, 1))
    dtype: tl.constexpr = partials.peak.base.dtype.element_ty
    peak = tl.full([1], MASKED, dtype)
    mass = tl.zeros([1], dtype)
    weighted = tiles.zeros(partials.weighted, 1, dtype)
    for start in range(0, jobs, slots_at_once):
        job = start + tl.arange(0, slots_at_once)
        places = Lanes(sharer, row, first_slot, first_slot + job, (job < jobs) & query.live)
        peaks = tl.load(tiles.addresses(partials.peak, places), places.live, other=MASKED)
        masses = tl.load(tiles.addresses(partials.mass, places), places.live, other=0.0)
        parts = tiles.load(partials.weighted, places)
        higher = tl.maximum(peak, tl.max(peaks))
        factors = tl.exp2((peaks - finite_or_zero(higher)) * to_log2)
        decay = tl.exp2((peak - finite_or_zero(higher)) * to_log2)
        peak = higher
        mass = mass * decay + tl.sum(masses * factors)
        sums = ()
        for part in tl.static_range(len(weighted)):
            scaled = tiles.part_of(partials.weighted, parts, part) * factors[:, None]
            sums += (weighted[part] * decay[:, None] + tl.sum(scaled, 0)[None, :],)
        weighted = sums
    write_results(results, query, Softmax(peak, mass, weighted), to_log2)
