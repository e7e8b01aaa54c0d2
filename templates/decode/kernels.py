"""Attention for few queries: each program takes a share of the keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.decode.jobs import (
    Share,
    Splitting,
    counted_steps,
    find_share,
    has_job,
    in_next_line,
    job_steps,
    open_numbered,
    packed_lanes,
    slot_of,
)
from flexind.templates.entry import Value
from flexind.templates.overlap import follow_previous_kernel
from flexind.templates.portable import tiles
from flexind.templates.portable.errors import Errors, report
from flexind.templates.portable.forward_kernel import Softmax, attend, write_results
from flexind.templates.portable.tiles import Lanes
from flexind.templates.portable.walk import Line


class Partials(NamedTuple):
    """The fields of a `Softmax`, as tensors whose first axes are sharer, row and slot."""

    peak: Value
    mass: Value
    weighted: Value


@triton.jit
def write_partials(
    partials: Partials, sharer: tl.tensor, rows: tl.tensor, slot: tl.tensor, live: tl.tensor, softmax: Softmax
) -> None:
    places = Lanes(sharer, rows, slot, rows * 0 + slot, live)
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
def _run_job(
    task: Task, splitting: Splitting, share: Share, line: Line, program: tl.tensor, sharer: tl.tensor
) -> tl.tensor:
    rows = tl.arange(0, task.packing.rows)
    queries, kv_head = packed_lanes(task.packing, task.walk, share.line, sharer, rows)
    first, last = job_steps(splitting, share, line)
    softmax, status = attend(task.inputs, task.scoring, task.walk, line, queries, kv_head, first, last)
    if task.partials.peak is None or last - first == line.steps:
        write_results(task.results, queries, softmax, task.scoring.to_log2)
    else:
        write_partials(task.partials, sharer, rows, slot_of(splitting, share.line, program), queries.live, softmax)
    return status


@triton.jit
def decode(task: Task, splitting: Splitting, overlapped: tl.constexpr, errors: Errors) -> None:
    follow_previous_kernel(overlapped)
    # Neighbouring programs read the same positions of different heads, which often lie side by side.
    program, sharer = tl.program_id(0) // task.packing.sharers, tl.program_id(0) % task.packing.sharers
    share, status = find_share(task.packing, task.walk, splitting, program), tl.zeros_like(program)
    if splitting.pooled:
        while has_job(task.packing, share):
            line = open_numbered(task.packing, task.walk, share.line)
            status |= _run_job(task, splitting, share, line, program, sharer)
            share = in_next_line(splitting, share, line)
    else:
        line = open_numbered(task.packing, task.walk, share.line)
        if share.start < counted_steps(splitting, line):
            status = _run_job(task, splitting, share, line, program, sharer)
    report(errors, status)
