"""The forward pass: a program holds a tile of queries and keeps a running softmax over its keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value
from flexind.templates.portable import tiles
from flexind.templates.portable.errors import BAD_BLOCK, Errors, report
from flexind.templates.portable.scores import (
    MASKED,
    Scoring,
    fault_status,
    finite_or_zero,
    mask_early,
    masked_scores,
    mod_indices,
    sieved,
    weights_below,
)
from flexind.templates.portable.tiles import Lanes
from flexind.templates.portable.walk import (
    Line,
    Order,
    Walk,
    fetch,
    held_lanes,
    locate,
    loop_bound,
    open_line,
    take_step,
)


class Inputs(NamedTuple):
    query: Value
    key: Value
    value: Value
    group: Value


class Results(NamedTuple):
    out: Value
    lse_log2: Value
    max_log2: Value


class Softmax(NamedTuple):
    """The state of each row: its sums are of exp(score - peak)."""

    peak: Value
    mass: Value
    weighted: Value


@triton.jit
def attend(
    inputs: Inputs,
    scoring: Scoring,
    walk: Walk,
    line: Line,
    queries: Lanes,
    kv_head: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    weighs: tl.constexpr = True,
) -> tuple[Softmax, tl.tensor]:
    """The softmax of some queries over steps `first` to `last` of a line, and a status. V is read if it `weighs`."""
    dtype: tl.constexpr = tiles.dtype_named(scoring.dtype)
    rows: tl.constexpr = queries.index.shape[0]
    query = tiles.load(inputs.query, queries)
    last_query = tl.minimum(queries.start + walk.held.tile, walk.held.length) - 1
    peak = tl.full([rows], MASKED, dtype)
    mass = tl.zeros([rows], dtype)
    weighted = tiles.zeros(inputs.value, rows, dtype) if weighs else ()
    faults = tl.zeros([rows], tl.int32)
    bad = line.bad
    fetched = fetch(walk, line, first)
    for number in range(first, last):
        step = take_step(walk, line, number, fetched, queries.b, kv_head)
        fetched = fetch(walk, line, number + 1)
        bad |= step.bad
        at, keys = mod_indices(queries, step.lanes, False), sieved(scoring, step, queries.start, last_query)
        kept = None
        if scoring.masking != "late":
            kept, faults = mask_early(scoring, at, step, faults)
        products = tiles.inner_products(inputs.query, query, inputs.key, tiles.load(inputs.key, keys), scoring)
        scores, faults = masked_scores(scoring, products, at, step, faults, kept)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shift = finite_or_zero(higher)
        weights = weights_below(scoring, scores, shift[:, None])
        decay = tl.exp2((peak - shift) * scoring.to_log2)
        peak = higher
        mass = mass * decay + tl.sum(weights, 1)
        if weighs:
            value = tiles.load(inputs.value, keys)
            weighted = tiles.add_weighted(tiles.times(weighted, decay[:, None]), weights, inputs.value, value, scoring)
    return Softmax(peak, mass, weighted), tl.where(bad, BAD_BLOCK, 0) | fault_status(scoring, faults, queries)


@triton.jit
def write_results(results: Results, queries: Lanes, softmax: Softmax, to_log2: tl.constexpr) -> None:
    mass = tl.where(softmax.mass == 0, 1.0, softmax.mass)
    tiles.store(results.out, queries, tiles.times(softmax.weighted, (1.0 / mass)[:, None]))
    max_log2 = softmax.peak * to_log2
    tl.store(tiles.addresses(results.lse_log2, queries), max_log2 + tl.log2(mass), queries.live)
    if results.max_log2 is not None:
        tl.store(tiles.addresses(results.max_log2, queries), max_log2, queries.live)


@triton.jit
def forward(inputs: Inputs, results: Results, scoring: Scoring, walk: Walk, order: Order, errors: Errors) -> None:
    b, h, tile = locate(order, True)
    queries, row = held_lanes(walk.held, b, h, tile)
    line = open_line(walk, b, h, row)
    softmax, status = attend(inputs, scoring, walk, line, queries, h // inputs.group, 0, loop_bound(walk, line.steps))
    write_results(results, queries, softmax, scoring.to_log2)
    report(errors, status)
