"""The backward pass, in two kernels that need no atomics: one holds queries, the other keys and values."""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value, View
from flexind.templates.portable import tiles
from flexind.templates.portable.errors import BAD_BLOCK, Errors, report
from flexind.templates.portable.forward_kernel import Inputs, attend
from flexind.templates.portable.scores import (
    LOG2_E,
    MASKED,
    Indices,
    Scoring,
    finite_or_zero,
    masked_scores,
    mod_indices,
)
from flexind.templates.portable.tiles import Lanes, Matrix
from flexind.templates.portable.walk import (
    Order,
    Walk,
    fetch,
    held_lanes,
    locate,
    loop_bound,
    open_line,
    take_step,
)

_COARSE = tl.constexpr(256.0)
"""From here on, the rounding of an fp32 log-sum-exp would show in 16-bit gradients."""
_COARSE_IN_FP32 = tl.constexpr(16.0)


class Saved(NamedTuple):
    out: Value
    lse_log2: Value
    grad_lse_log2: Value


class Rows(NamedTuple):
    """What the query kernel leaves for the key kernel, a number a query."""

    log2_mass: Value
    """The log-sum-exp, less the peak where there is one. Finite even with no keys."""
    delta: Value
    """The softmax-weighted mean of the gradients of a row's probabilities."""
    peak: Value
    """None unless the saved log-sum-exp may be too coarse, so that the statistics are recomputed."""


class RowSource(NamedTuple):
    """How the key kernel reads a field of `Rows`. Through pointers, every warp copies its own."""

    numbers: Value
    is_tensor_map: Value


class KeyGradients(NamedTuple):
    key: Value
    value: Value
    of_key: Value
    """Whether this launch computes that of the key."""
    of_value: Value


@triton.jit
def _probabilities(scoring: Scoring, scores: tl.tensor, log2_mass: tl.tensor, peak: tl.tensor) -> tl.tensor:
    if peak is not None:
        scores -= peak
    return tl.exp2(scores * scoring.to_log2 - log2_mass)


@triton.jit
def _grad_scores(
    scoring: Scoring,
    score_grad: tl.tuple,
    products: tl.tensor,
    scores: tl.tensor,
    grad: tl.tensor,
    at: Indices,
    held: Lanes,
) -> tl.tensor:
    """Takes the gradient of the modified scores back through score_mod, which adds to those of its captures."""
    if score_grad is not None:
        live = (scores != MASKED) & held.live[:, None]
        scaled = products * scoring.prescale
        grad, _ = score_grad.function(scaled, at.b, at.h, at.q, at.kv, grad, live, score_grad.captures)
        grad = tl.where(live, grad.to(products.dtype), 0.0)
    return grad


@triton.jit
def _delta(saved: Saved, queries: Lanes, grad_out: Matrix, upstream: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    out = tiles.load(saved.out, queries)
    delta = tl.zeros(queries.index.shape, dtype)
    for part in tl.static_range(len(grad_out.widths)):
        delta += tl.sum(
            tiles.part_of(saved.out, out, part).to(dtype) * tiles.part_of(grad_out, upstream, part).to(dtype), 1
        )
    return delta


@triton.jit
def _store_delta(saved: Saved, rows: Rows, queries: Lanes, mean: tl.tensor, empty: tl.tensor) -> tl.tensor:
    if saved.grad_lse_log2 is not None:
        mean -= tl.load(tiles.addresses(saved.grad_lse_log2, queries), queries.live, other=0.0).to(mean.dtype) * LOG2_E
    delta = tl.where(empty, 0.0, mean)
    tl.store(tiles.addresses(rows.delta, queries), delta, queries.live)
    return delta


@triton.jit
def statistics(
    inputs: Inputs, lse_log2: View, log2_masses: View, peaks: View, scoring: Scoring, walk: Walk, order: Order
) -> None:
    """Splits the log-sum-exp into a peak and the rest, recomputing both where it is too coarse."""
    dtype: tl.constexpr = tiles.dtype_named(scoring.dtype)
    b, h, tile = locate(order, True)
    queries, row = held_lanes(walk.held, b, h, tile)
    log2_mass = tl.load(tiles.addresses(lse_log2, queries), queries.live, other=0.0).to(dtype)
    peak = tl.zeros_like(log2_mass)
    coarse: tl.constexpr = _COARSE_IN_FP32 if inputs.query.operand == "fp32" else _COARSE
    if dtype == tl.float64 or tl.max(tl.abs(log2_mass)) >= coarse:
        line = open_line(walk, b, h, row)
        softmax, _ = attend(
            inputs, scoring, walk, line, queries, h // inputs.group, 0, loop_bound(walk, line.steps), weighs=False
        )
        log2_mass, peak = tl.log2(softmax.mass), finite_or_zero(softmax.peak)
    tl.store(tiles.addresses(log2_masses, queries), log2_mass, queries.live)
    tl.store(tiles.addresses(peaks, queries), peak, queries.live)


@triton.jit
def backward_query(
    inputs: Inputs,
    saved: Saved,
    grad_out: Matrix,
    rows: Rows,
    grad_query: Matrix,
    scoring: Scoring,
    score_grad: tl.tuple,
    walk: Walk,
    order: Order,
    task: tl.constexpr,
) -> None:
    """`task` is "delta" to sum that from its terms, then "gradient"; or "both", which takes delta from the output."""
    dtype: tl.constexpr = tiles.dtype_named(scoring.dtype)
    b, h, tile = locate(order, True)
    queries, row = held_lanes(walk.held, b, h, tile)
    line = open_line(walk, b, h, row)
    log2_mass = tl.load(tiles.addresses(saved.lse_log2, queries), queries.live, other=0.0).to(dtype)
    peak = None if rows.peak is None else tl.load(tiles.addresses(rows.peak, queries), queries.live, other=0.0)[:, None]
    empty = log2_mass == MASKED
    query, upstream = tiles.load(inputs.query, queries), tiles.load(grad_out, queries)
    log2_mass = tl.where(empty, 0.0, log2_mass)
    tl.store(tiles.addresses(rows.log2_mass, queries), log2_mass, queries.live)
    delta, mass = tl.zeros_like(log2_mass), tl.zeros_like(log2_mass)
    if task == "both":
        delta = _store_delta(saved, rows, queries, _delta(saved, queries, grad_out, upstream, dtype), empty)
    elif task == "gradient":
        delta = tl.load(tiles.addresses(rows.delta, queries), queries.live, other=0.0)

    total = tiles.zeros(inputs.query, walk.held.tile, dtype)
    fetched = fetch(walk, line, 0)
    for number in range(loop_bound(walk, line.steps)):
        step = take_step(walk, line, number, fetched, b, h // inputs.group)
        fetched = fetch(walk, line, number + 1)
        at = mod_indices(queries, step.lanes, False)
        key, value = tiles.load(inputs.key, step.lanes), tiles.load(inputs.value, step.lanes)
        products = tiles.inner_products(inputs.query, query, inputs.key, key, scoring)
        scores, _ = masked_scores(scoring, products, at, step, tl.zeros_like(b))
        probabilities = _probabilities(scoring, scores, log2_mass[:, None], peak)
        grad = tiles.inner_products(grad_out, upstream, inputs.value, value, scoring)
        if task == "delta":
            delta += tl.sum(probabilities * grad, 1)
            mass += tl.sum(probabilities, 1)
        else:
            grad = probabilities * (grad - delta[:, None])
            grad = _grad_scores(scoring, score_grad, products, scores, grad, at, queries)
            total = tiles.add_weighted(total, grad, inputs.key, key, scoring)
    if task == "delta":
        _store_delta(saved, rows, queries, delta / tl.where(mass == 0, 1.0, mass), empty)
    else:
        tiles.store(grad_query, queries, tiles.times(total, scoring.scale))


@triton.jit
def _across(source: RowSource, queries: Lanes) -> tl.tensor:
    if source.is_tensor_map:
        numbers = source.numbers.load([queries.b, queries.h, queries.start]).reshape(queries.index.shape[0])
    else:
        numbers = tl.load(tiles.addresses(source.numbers, queries), queries.live, other=0.0)
    return numbers[None, :]


@triton.jit
def backward_key(
    inputs: Inputs,
    grad_out: Matrix,
    rows: Rows,
    grads: KeyGradients,
    scoring: Scoring,
    score_grad: tl.tuple,
    walk: Walk,
    order: Order,
    errors: Errors,
    fused: tl.constexpr,
) -> None:
    """`fused` query heads share their lists, and so one loop."""
    dtype: tl.constexpr = tiles.dtype_named(scoring.dtype)
    b, kv_head, tile = locate(order, False)
    keys, column = held_lanes(walk.held, b, kv_head, tile)
    key = tiles.load(inputs.key, keys)
    value = tiles.load(inputs.value, keys) if grads.of_key else ()
    key_total = tiles.zeros(inputs.key, walk.held.tile, dtype) if grads.of_key else ()
    value_total = tiles.zeros(inputs.value, walk.held.tile, dtype) if grads.of_value else ()
    bad = b < 0
    for member in range(0, inputs.group, fused):
        h = kv_head * inputs.group + member
        line = open_line(walk, b, h, column)
        bad |= line.bad
        fetched = fetch(walk, line, 0)
        for number in range(loop_bound(walk, line.steps * fused)):
            step = take_step(walk, line, number // fused, fetched, b, h + number % fused)
            fetched = fetch(walk, line, (number + 1) // fused)
            bad |= step.bad
            at = mod_indices(step.lanes, keys, True)
            query, upstream = tiles.load(inputs.query, step.lanes), tiles.load(grad_out, step.lanes)
            log2_mass = _across(rows.log2_mass, step.lanes)
            peak = None if rows.peak is None else _across(rows.peak, step.lanes)
            products = tiles.inner_products(inputs.key, key, inputs.query, query, scoring)
            scores, _ = masked_scores(scoring, products, at, step, tl.zeros_like(b))
            probabilities = _probabilities(scoring, scores, log2_mass, peak)
            if grads.of_value:
                value_total = tiles.add_weighted(value_total, probabilities, grad_out, upstream, scoring)
            if grads.of_key:
                grad = tiles.inner_products(inputs.value, value, grad_out, upstream, scoring)
                grad = probabilities * (grad - _across(rows.delta, step.lanes))
                grad = _grad_scores(scoring, score_grad, products, scores, grad, at, keys)
                key_total = tiles.add_weighted(key_total, grad, inputs.query, query, scoring)
    report(errors, tl.where(bad, BAD_BLOCK, 0))
    if grads.of_key:
        tiles.store(grads.key, keys, tiles.times(key_total, scoring.scale))
    if grads.of_value:
        tiles.store(grads.value, keys, value_total)
