"""The planner: one program a line finds the line's live tiles and evaluates the mask on those that need it."""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value
from flexind.templates.lists import FULL, PARTIAL, UNLISTED, append, list_row
from flexind.templates.mods.triton import BoundMod
from flexind.templates.plan import words as bits
from flexind.templates.plan.words import WORDS_PER_ROW, Rule

RECORD = tl.constexpr(4)
_CHUNK = tl.constexpr(512)
_STEPS_PER_RANK = tl.constexpr(8)
_KEPT, _DROPPED = tl.constexpr(1), tl.constexpr(2)


class Plan(NamedTuple):
    """A plan has one set of lines for each batch entry and head on which the mask depends."""

    records: Value
    """(set, rank): a line, its masked steps, all its steps, and its first step. Long lines come first."""
    steps: Value
    """(set, line, 2, step): the masked steps, then those that need no mask."""
    words: Value
    """(set, line, capacity, row, word): the first `capacity` masked steps. Later ones are evaluated again on use."""
    capacity: Value
    lines: Value
    line_steps: Value
    batch_stride: Value
    """In sets. It is 0 or the number of sets in a batch entry, and `head_stride` is 0 or 1."""
    head_stride: Value


class Batch(NamedTuple):
    """What a program evaluates at once. Both are powers of two."""

    rows: Value
    steps: Value


@triton.jit
def first_line(plan: Plan, b: tl.tensor, h: tl.tensor) -> tl.tensor:
    return (b * plan.batch_stride + h * plan.head_stride) * plan.lines


@triton.jit
def step_at(plan: Plan, plan_line: tl.tensor, masked: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Where the step at `place` in a line's order is stored."""
    offset = tl.where(place < masked, place, plan.line_steps + place - masked)
    return plan.steps + plan_line.to(tl.int64) * 2 * plan.line_steps + offset


@triton.jit
def words_at(plan: Plan, rule: Rule, plan_line: tl.tensor, place: tl.tensor) -> tl.tensor:
    return plan.words + (plan_line.to(tl.int64) * plan.capacity + place) * (rule.held.tile * WORDS_PER_ROW)


@triton.jit
def _spanned_block(rule: Rule, line: tl.tensor, span: tl.tensor) -> tl.tensor:
    last = (tl.minimum(rule.held.length - line * rule.held.tile, rule.held.tile) + line * rule.held.tile) - 1
    return tl.minimum(line * rule.held.tile // rule.held.block + span, last // rule.held.block)


@triton.jit
def _spread_lists(
    rule: Rule, lists: tl.tuple, b: tl.tensor, h: tl.tensor, plan_line: tl.tensor, line: tl.tensor
) -> None:
    """Turns the lists, which may be in any order, into one state a block."""
    blocks = (rule.stepped.length - 1) // rule.stepped.block + 1
    for span in range(rule.spans):
        for start in range(0, blocks, _CHUNK):
            at = start + tl.arange(0, _CHUNK)
            tl.store(bits.states_of(rule, plan_line, span) + at, UNLISTED, at < blocks)
    for kind in tl.static_range(len(lists)):
        tl.debug_barrier()
        for span in range(rule.spans):
            block = _spanned_block(rule, line, span)
            count = tl.load(list_row(lists[kind].counts, b, h, block))
            assert (count >= 0) & (count <= lists[kind].entries), "flexind: a count of the BlockMask is out of range"
            for start in range(0, tl.minimum(count, lists[kind].entries), _CHUNK):
                at = start + tl.arange(0, _CHUNK)
                listed = (at < count) & (at < lists[kind].entries)
                index = tl.load(
                    list_row(lists[kind].indices, b, h, block) + at * lists[kind].indices.strides[3], listed
                )
                inside = (index >= 0) & (index < blocks)
                assert inside | ~listed, "flexind: a block index of the BlockMask is out of range"
                tl.store(bits.states_of(rule, plan_line, span) + index, PARTIAL + kind, listed & inside)
    tl.debug_barrier()


@triton.jit
def _classify(
    rule: Rule,
    bounds: BoundMod,
    b: tl.tensor,
    h: tl.tensor,
    plan_line: tl.tensor,
    line: tl.tensor,
    step: tl.tensor,
    present: tl.tensor,
) -> tl.tuple:
    """Which steps may hold a score that counts, and which surely hold nothing else."""
    first, held_first = step * rule.stepped.tile, line * rule.held.tile
    last = first + tl.minimum(rule.stepped.tile, rule.stepped.length - first) - 1
    held_last = held_first + tl.minimum(rule.held.tile, rule.held.length - held_first) - 1
    may, must = present, present & (rule.mask is None)
    if bounds is not None:
        if rule.holds_keys:
            may, must = bounds.function(b, h, first, last, held_first, held_last, bounds.captures)
        else:
            may, must = bounds.function(b, h, held_first, held_last, first, last, bounds.captures)
    if rule.states is None:
        some, every = present & may, present & must
    else:
        some, every = step < 0, present
        for span in range(rule.spans):
            state = tl.load(bits.states_of(rule, plan_line, span) + first // rule.stepped.block, present, UNLISTED)
            some |= (state == FULL) | ((state == PARTIAL) & may)
            every &= (state == FULL) | ((state == PARTIAL) & must)
    every &= last - first == rule.stepped.tile - 1
    if rule.holds_keys:
        every &= held_last - held_first == rule.held.tile - 1
    return some, every


@triton.jit
def _decide(
    plan: Plan,
    rule: Rule,
    batch: Batch,
    b: tl.tensor,
    h: tl.tensor,
    at: tl.tensor,
    line: tl.tensor,
    start: tl.tensor,
    undecided: tl.tensor,
    masked: tl.tensor,
    full: tl.tensor,
) -> tl.tuple:
    """Evaluates some undecided steps. Those that turn out masked close ranks in their list, and full ones move."""
    masked_steps, full_steps = step_at(plan, at, 1, 0), step_at(plan, at, 0, 0)
    offsets, columns = tl.arange(0, batch.rows)[:, None], tl.arange(0, batch.steps * WORDS_PER_ROW)
    word, place = columns % WORDS_PER_ROW, start + columns // WORDS_PER_ROW
    step = tl.load(masked_steps + tl.minimum(place, undecided - 1))
    rows = line * rule.held.tile + tl.minimum(offsets, rule.held.tile - 1)
    words, faults = bits.evaluate(rule, b, h, at, line, step[None, :], rows, word[None, :], True)
    assert ~faults, "flexind: a mask_mod indexed outside a captured tensor"

    all_bits: tl.constexpr = -1 if rule.stepped.tile == 128 else 0xFFFF
    # The reduction is also the barrier between every thread's load of `step` and the stores below.
    found = tl.reduce_or((words != 0).to(tl.int32) * _KEPT + (words != all_bits).to(tl.int32) * _DROPPED, 0)
    by_step = tl.reduce_or(found.reshape([batch.steps, WORDS_PER_ROW]), 1)
    found = tl.broadcast_to(by_step[:, None], [batch.steps, WORDS_PER_ROW]).reshape(columns.shape)
    found = tl.where(place < undecided, found, _DROPPED)
    is_masked = found == _KEPT + _DROPPED
    slot = masked + tl.cumsum((is_masked & (word == 0)).to(tl.int32), 0) - 1
    stored = (offsets < rule.held.tile) & (is_masked & (slot < plan.capacity))[None, :]
    tl.store((words_at(plan, rule, at, slot) + word)[None, :] + offsets * WORDS_PER_ROW, words, stored)
    masked = append(masked_steps, masked, step, is_masked & (word == 0))
    return masked, append(full_steps, full, step, (found == _KEPT) & (word == 0))


@triton.jit
def _weight(rule: Rule, lists: tl.tuple, b: tl.tensor, h: tl.tensor, line: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Coarse, so that like lines stay beside their neighbours, with whom they share what they load."""
    block = line * rule.held.tile // rule.held.block
    count = tl.load(list_row(lists[0].counts, b, h, block), present, 0)
    if len(lists) == 2:
        count += tl.load(list_row(lists[1].counts, b, h, block), present, 0)
    return count * (rule.stepped.block // rule.stepped.tile) // _STEPS_PER_RANK


@triton.jit
def _rank(plan: Plan, rule: Rule, lists: tl.tuple, b: tl.tensor, h: tl.tensor, line: tl.tensor) -> tl.tensor:
    """Heavy lines first. Ties go as in a causal mask, whose last queries and first keys are the heaviest."""
    if len(lists) == 0:
        rank = line if rule.holds_keys else plan.lines - 1 - line
    else:
        own = _weight(rule, lists, b, h, line, True)
        rank = 0
        for start in range(0, plan.lines, _CHUNK):
            others = start + tl.arange(0, _CHUNK)
            weights = _weight(rule, lists, b, h, others, others < plan.lines)
            earlier = others < line if rule.holds_keys else others > line
            rank += tl.sum((((weights > own) | ((weights == own) & earlier)) & (others < plan.lines)).to(tl.int32))
    return rank


@triton.jit
def plan_line(
    plan: Plan,
    rule: Rule,
    bounds: BoundMod,
    lists: tl.tuple,
    heads: tl.tensor,
    flags: tl.tensor,
    batch: Batch,
) -> None:
    at = tl.program_id(0)
    line, h, b = at % plan.lines, at // plan.lines % heads, at // plan.lines // heads
    if at == 0:
        tl.store(flags + tl.arange(0, 2), 0)
    rank = _rank(plan, rule, lists, b, h, line)
    if len(lists) > 0:
        _spread_lists(rule, lists, b, h, at, line)

    masked_steps, full_steps = step_at(plan, at, 1, 0), step_at(plan, at, 0, 0)
    undecided, full = 0, 0
    for start in range(0, plan.line_steps, _CHUNK):
        places = start + tl.arange(0, _CHUNK)
        present = places < plan.line_steps
        # A query's last keys come first. Most masks keep some of them for every row, which sets the softmax's shift.
        steps = places if rule.holds_keys else plan.line_steps - 1 - places
        some, every = _classify(rule, bounds, b, h, at, line, tl.where(present, steps, 0), present)
        undecided = append(masked_steps, undecided, steps, some & ~every)
        full = append(full_steps, full, steps, every)
    tl.debug_barrier()

    masked = 0
    for start in range(0, undecided, batch.steps):
        masked, full = _decide(plan, rule, batch, b, h, at, line, start, undecided, masked, full)
    tl.debug_barrier()

    # An empty line names the step past the end, whose tiles load as zeros.
    first = tl.load(step_at(plan, at, masked, 0), masked + full > 0, plan.line_steps)
    field = tl.arange(0, RECORD)
    record = tl.where(field == 0, line, tl.where(field == 1, masked, tl.where(field == 2, masked + full, first)))
    tl.store(plan.records + (at - line + rank).to(tl.int64) * RECORD + field, record)
