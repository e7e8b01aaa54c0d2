"""Evaluates the mask on a line's undecided steps, and takes those that need none out of its masked list."""

import triton
import triton.language as tl

from flexind.templates.lists import append
from flexind.templates.plan import words as bits
from flexind.templates.plan.layout import LineId, Plan, step_at, words_at
from flexind.templates.plan.words import WORDS_PER_ROW, Rule

_CHUNK = tl.constexpr(128)
_KEPT, _DROPPED = tl.constexpr(1), tl.constexpr(2)
_EMPTY = tl.constexpr(-(2**31))
"""The entry of a step that turned out empty. That of a full one is its complement, so only masked ones are positive."""


@triton.jit
def _evaluate(plan: Plan, rule: Rule, own: LineId, place: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Stores a step's words and its entry. Returns that entry."""
    padded: tl.constexpr = 256 if rule.held.tile > 128 else rule.held.tile
    offsets, word = tl.arange(0, padded)[:, None], tl.arange(0, WORDS_PER_ROW)[None, :]
    rows = own.line * rule.held.tile + tl.minimum(offsets, rule.held.tile - 1)
    words, faults = bits.evaluate(rule, own.b, own.h, own.plan_line, own.line, step, rows, word, True)
    assert ~faults, "flexind: a mask_mod indexes a captured tensor out of bounds, or divides an integer by zero"

    all_bits: tl.constexpr = -1 if rule.stepped.tile == 128 else 0xFFFF
    # The reduction is also the barrier between every thread's load of the entry and the store below.
    by_word = (words != 0).to(tl.int32) * _KEPT + (words != all_bits).to(tl.int32) * _DROPPED
    found = tl.reduce_or(tl.reduce_or(by_word, 1), 0)
    is_masked = found == _KEPT + _DROPPED
    stored = (offsets < rule.held.tile) & is_masked & (place < plan.capacity)
    tl.store(words_at(plan, rule, own.plan_line, place) + offsets * WORDS_PER_ROW + word, words, stored)
    entry = tl.where(is_masked, step, tl.where(found == _KEPT, ~step, _EMPTY))
    tl.store(step_at(plan, own.plan_line, 1, 0) + place, entry)
    return entry


@triton.jit
def decide_in_order(plan: Plan, rule: Rule, own: LineId, undecided: tl.tensor, full: tl.tensor) -> tl.tuple:
    """Evaluates all the undecided steps, and keeps their order. Returns the new counts of masked and full ones."""
    masked = 0
    for place in range(undecided):
        entry = _evaluate(plan, rule, own, masked, tl.load(step_at(plan, own.plan_line, 1, 0) + place))
        is_full = (entry < 0) & (entry != _EMPTY)
        tl.store(step_at(plan, own.plan_line, 0, full), ~entry, is_full)
        masked, full = masked + (entry >= 0).to(tl.int32), full + is_full.to(tl.int32)
    tl.debug_barrier()
    return masked, full


@triton.jit
def decide(plan: Plan, rule: Rule, own: LineId, first: tl.tensor, undecided: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Evaluates every `stride`-th undecided step, and counts the holes among them: steps that need no mask."""
    holes = 0
    for place in range(first, undecided, stride):
        step = tl.load(step_at(plan, own.plan_line, 1, 0) + place)
        holes += (_evaluate(plan, rule, own, place, step) < 0).to(tl.int32)
    tl.debug_barrier()
    return holes


@triton.jit
def close_ranks(
    plan: Plan, rule: Rule, own: LineId, undecided: tl.tensor, masked: tl.tensor, full: tl.tensor
) -> tl.tensor:
    """Moves the full steps to their list, and returns its new count. The last masked steps fill the holes."""
    entries, spares = step_at(plan, own.plan_line, 1, 0), masked
    for start in range(0, undecided, _CHUNK):
        places = start + tl.arange(0, _CHUNK)
        found = tl.load(entries + places, places < undecided, _EMPTY, volatile=True)
        full = append(step_at(plan, own.plan_line, 0, 0), full, ~found, (found < 0) & (found != _EMPTY))
        spares = append(entries, spares, found, (found >= 0) & (places >= masked))
    tl.debug_barrier()
    for start in range(0, tl.where(spares > masked, masked, 0), _CHUNK):
        places = start + tl.arange(0, _CHUNK)
        holes = tl.where(tl.load(entries + places, places < masked, 0, volatile=True) < 0, places, masked)
        place = tl.min(holes)
        while place < masked:
            spares -= 1
            _evaluate(plan, rule, own, place, tl.load(entries + spares, volatile=True))
            place = tl.min(tl.where(holes > place, holes, masked))
    tl.debug_barrier()
    return full
