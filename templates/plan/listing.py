"""What the block lists and the mask's arithmetic tell of a line, before the mask is evaluated."""

import triton
import triton.language as tl

from flexind.templates.lists import FULL, PARTIAL, UNLISTED, append, list_row, spread
from flexind.templates.mods.triton import BoundMod
from flexind.templates.plan import words as bits
from flexind.templates.plan.layout import LineId, Plan, step_at
from flexind.templates.plan.words import Rule

_CHUNK = tl.constexpr(512)
_LIGHT_STEPS = tl.constexpr(16)


@triton.jit
def _spanned_block(rule: Rule, line: tl.tensor, span: tl.tensor) -> tl.tensor:
    last = (tl.minimum(rule.held.length - line * rule.held.tile, rule.held.tile) + line * rule.held.tile) - 1
    return tl.minimum(line * rule.held.tile // rule.held.block + span, last // rule.held.block)


@triton.jit
def _spread_lists(rule: Rule, lists: tl.tuple, own: LineId) -> None:
    """Turns the lists, which may be in any order, into one state a block."""
    b, h, line, plan_line = own
    blocks = (rule.stepped.length - 1) // rule.stepped.block + 1
    for span in range(rule.spans):
        bad = spread(lists, b, h, _spanned_block(rule, line, span), bits.states_of(rule, plan_line, span), blocks)
        assert ~bad, "flexind: a block index or count of the BlockMask is out of range"
    tl.debug_barrier()


@triton.jit
def _classify(rule: Rule, bounds: BoundMod, own: LineId, step: tl.tensor, present: tl.tensor) -> tl.tuple:
    """Which steps may hold a score that counts, and which surely hold nothing else."""
    b, h, line, plan_line = own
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
def _weight(rule: Rule, lists: tl.tuple, b: tl.tensor, h: tl.tensor, line: tl.tensor, present: tl.tensor) -> tl.tensor:
    """The binary exponent of the steps. Coarse, so that neighbours stay together, and share their loads."""
    block = line * rule.held.tile // rule.held.block
    count = tl.load(list_row(lists[0].counts, b, h, block), present, 0)
    if len(lists) == 2:
        count += tl.load(list_row(lists[1].counts, b, h, block), present, 0)
    steps = tl.maximum(count * (rule.stepped.block // rule.stepped.tile), _LIGHT_STEPS)
    return steps.to(tl.float32).to(tl.int32, bitcast=True) >> 23


@triton.jit
def rank_of(plan: Plan, rule: Rule, lists: tl.tuple, own: LineId) -> tl.tensor:
    """Heavy lines first. Ties go as in a causal mask, whose last queries and first keys are the heaviest."""
    b, h, line, _ = own
    if len(lists) == 0:
        rank = line if rule.holds_keys else plan.lines - 1 - line
    else:
        weight = _weight(rule, lists, b, h, line, True)
        rank = 0
        for start in range(0, plan.lines, _CHUNK):
            others = start + tl.arange(0, _CHUNK)
            weights = _weight(rule, lists, b, h, others, others < plan.lines)
            earlier = others < line if rule.holds_keys else others > line
            ahead = (weights > weight) | ((weights == weight) & earlier)
            rank += tl.sum((ahead & (others < plan.lines)).to(tl.int32))
    return rank


@triton.jit
def list_steps(plan: Plan, rule: Rule, bounds: BoundMod, lists: tl.tuple, own: LineId) -> tl.tuple:
    """Lists the undecided steps as masked. Returns their count, and that of the steps that need no mask."""
    if len(lists) > 0:
        _spread_lists(rule, lists, own)
    masked_steps, full_steps = step_at(plan, own.plan_line, 1, 0), step_at(plan, own.plan_line, 0, 0)
    undecided, full = 0, 0
    for start in range(0, plan.line_steps, _CHUNK):
        places = start + tl.arange(0, _CHUNK)
        present = places < plan.line_steps
        # A query's last keys come first. Most masks keep some of them for every row, which sets the softmax's shift.
        steps = places if rule.holds_keys else plan.line_steps - 1 - places
        some, every = _classify(rule, bounds, own, tl.where(present, steps, 0), present)
        undecided = append(masked_steps, undecided, steps, some & ~every)
        full = append(full_steps, full, steps, every)
    tl.debug_barrier()
    return undecided, full
