"""Attention for few queries: each program takes a share of the keys, and a second kernel merges their softmaxes."""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.decode.jobs import open_numbered, packed_lanes, slots_of
from flexind.templates.entry import Value
from flexind.templates.portable import tiles
from flexind.templates.portable.errors import report
from flexind.templates.portable.forward_kernel import Softmax, attend, write_results
from flexind.templates.portable.scores import MASKED, finite_or_zero
from flexind.templates.portable.tiles import Lanes


class Partials(NamedTuple):
    """The fields of a `Softmax`, as tensors whose first axes are sharer, row and slot."""

    peak: Value
    mass: Value
    weighted: Value


@triton.jit
def _write_partials(partials, sharer, rows, slot, live, softmax):
    places = Lanes(sharer, rows, slot, tl.zeros_like(rows) + slot, live)
    tl.store(tiles.addresses(partials.peak, places), softmax.peak, live)
    tl.store(tiles.addresses(partials.mass, places), softmax.mass, live)
    tiles.store(partials.weighted, places, softmax.weighted)


@triton.jit
def decode(inputs, results, partials, scoring, walk, packing, splitting, errors):
    # Neighbouring programs read the same positions of different heads, which often lie side by side.
    slot, sharer = tl.program_id(0) // packing.sharers, tl.program_id(0) % packing.sharers
    if splitting.plan is None:
        number = slot // splitting.most
    else:
        number = tl.load(splitting.plan.slot_lines + slot)
        if slot >= tl.load(splitting.plan.first_slots + packing.lines):
            report(errors, tl.zeros_like(slot))
            return
    first_slot, jobs = slots_of(splitting, number)
    line = open_numbered(packing, walk, number)
    share = tl.maximum(tl.cdiv(line.steps, jobs), splitting.least_steps)
    first = (slot - first_slot) * share
    rows = tl.arange(0, packing.rows)
    queries, kv_head = packed_lanes(packing, walk, number, sharer, rows)
    last = tl.minimum(first + share, line.steps)
    softmax, status = attend(inputs, scoring, walk, line, queries, kv_head, first, last)
    report(errors, status)
    if partials.peak is None:
        write_results(results, queries, softmax, scoring.to_log2)
    elif splitting.always_merge or jobs > 1:
        _write_partials(partials, sharer, rows, slot, queries.live, softmax)
    else:
        write_results(results, queries, softmax, scoring.to_log2)


@triton.jit
def merge(results, partials, to_log2: tl.constexpr, walk, packing, splitting, slots_at_once: tl.constexpr):
    """A program merges one row, in an order that its slots fix."""
    used_rows: tl.constexpr = packing.heads * walk.held.tile
    row, pair = tl.program_id(0) % used_rows, tl.program_id(0) // used_rows
    number, sharer = pair // packing.sharers, pair % packing.sharers
    if splitting.plan is not None:
        if number >= tl.load(splitting.plan.merged_lines):
            return
        number = tl.load(splitting.plan.merged_lines + 1 + number)
    query, _ = packed_lanes(packing, walk, number, sharer, row + tl.arange(0, 1))
    first_slot, jobs = slots_of(splitting, number)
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
