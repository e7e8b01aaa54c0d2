"""From dot products to masked scores, and the softmax over them."""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates import problem
from flexind.templates.entry import Value
from flexind.templates.portable.errors import BAD_INDEX
from flexind.templates.portable.tiles import Lanes
from flexind.templates.portable.walk import Step

LOG2_E = tl.constexpr(problem.LOG2_E)
MASKED = tl.constexpr(float("-inf"))


class Scoring(NamedTuple):
    scale: Value
    prescale: Value
    """The part of the scale that has not been folded into the mods or into `to_log2`."""
    bounded: Value
    """Scores are no larger than dot products get."""
    to_log2: Value
    """Scores times this are base-2 logits."""
    dtype: Value
    precision: Value
    score_mod: Value
    mask_mod: Value
    score_faults: Value
    mask_faults: Value
    masking: Value = "late"
    """Or "early", while the keys arrive, which takes a register a score. Or "always": early, and on full blocks too.

    Triton hoists what a mask loads, or fetches it together with the keys, but only if no branch surrounds it.
    """
    sieve: Value = None
    """Bounds the mask on a range of queries, so that keys which it surely drops are not read."""


class Indices(NamedTuple):
    """The arguments of a mod, shaped to broadcast over a tile."""

    b: Value
    h: Value
    q: Value
    kv: Value


@triton.jit
def mod_indices(queries: Lanes, keys: Lanes, keys_down: tl.constexpr) -> Indices:
    q, kv = tl.where(queries.live, queries.index, 0), tl.where(keys.live, keys.index, 0)
    h = queries.h
    if len(h.shape) > 0:
        h = h[:, None]
    if keys_down:
        indices = Indices(queries.b, h, q[None, :], kv[:, None])
    else:
        indices = Indices(queries.b, h, q[:, None], kv[None, :])
    return indices


@triton.jit
def _any_in_row(flags: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.max(tl.broadcast(flags, like)[0].to(tl.int32), 1)


@triton.jit
def _unmasked(
    scoring: Scoring, at: Indices, step: Step, like: tl.tensor, faults: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    full = step.full[None, :] if len(step.full.shape) > 0 else step.full
    allowed, fault = scoring.mask_mod.function(at.b, at.h, at.q, at.kv, scoring.mask_mod.captures)
    if scoring.mask_faults:
        faults |= _any_in_row(step.lanes.live[None, :] & ~full & fault, like)
    return full | allowed, faults


@triton.jit
def mask_early(scoring: Scoring, at: Indices, step: Step, faults: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The `kept` of `masked_scores`."""
    kept = tl.full([faults.shape[0], step.lanes.index.shape[0]], True, tl.int1)
    if scoring.masking == "always" or step.partial:
        unmasked, faults = _unmasked(scoring, at, step, kept, faults)
        kept &= unmasked
    return kept & step.lanes.live[None, :], faults


@triton.jit
def sieved(scoring: Scoring, step: Step, q_first: tl.tensor, q_last: tl.tensor) -> Lanes:
    """The keys to read."""
    keys = step.lanes
    if scoring.sieve is not None:
        may = scoring.sieve.function(keys.b, keys.h, q_first, q_last, keys.index, keys.index, scoring.sieve.captures)[0]
        keys = Lanes(keys.b, keys.h, keys.start, keys.index, keys.live & (step.full | may))
    return keys


@triton.jit
def masked_scores(
    scoring: Scoring, products: tl.tensor, at: Indices, step: Step, faults: tl.tensor, kept: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor]:
    """Scores with MASKED on masked and padding lanes. `faults` flags the rows on which a mod had no value."""
    scores = products * scoring.prescale
    if scoring.score_mod is not None:
        modified, fault = scoring.score_mod.function(scores, at.b, at.h, at.q, at.kv, scoring.score_mod.captures)
        scores, _ = tl.broadcast(modified.to(products.dtype), products)
        if scoring.score_faults:
            # Whatever the clamped index gave, from here on only the mask can make this lane MASKED.
            scores = tl.where(fault, 0.0, scores)
    if kept is not None:
        scores = tl.where(kept, scores, MASKED)
    elif step.edge:
        keep = step.lanes.live[None, :]
        if scoring.mask_mod is not None:
            unmasked, faults = _unmasked(scoring, at, step, scores, faults)
            keep = keep & unmasked
        scores = tl.where(keep, scores, MASKED)
    if scoring.score_faults:
        faults |= _any_in_row(fault & (scores != MASKED), scores)
    return scores, faults


@triton.jit
def fault_status(scoring: Scoring, faults: tl.tensor, lanes: Lanes) -> tl.tensor:
    status = 0
    if scoring.score_faults or scoring.mask_faults:
        status = tl.max(tl.where(lanes.live, faults, 0)) * BAD_INDEX
    return status


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """A shift that keeps a row with no keys from computing inf - inf."""
    return tl.where(peak == MASKED, 0.0, peak)


@triton.jit
def weights_below(scoring: Scoring, scores: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """exp(score - shift). A mod may return -1e30, where one multiply-add would keep the rounding of its addend."""
    if scoring.bounded:
        exponent = scores * scoring.to_log2 - shift * scoring.to_log2
    else:
        exponent = (scores - shift) * scoring.to_log2
    return tl.exp2(exponent)
