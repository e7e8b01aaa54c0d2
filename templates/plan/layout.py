"""Where the parts of a plan lie, for the planner that writes them and the kernels that follow it."""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value
from flexind.templates.plan.words import WORDS_PER_ROW, Rule

RECORD = tl.constexpr(4)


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


class LineId(NamedTuple):
    b: Value
    h: Value
    line: Value
    plan_line: Value
    """Counted through all sets."""


@triton.jit
def line_in_set(plan: Plan, heads: tl.tensor, plan_set: tl.tensor, line: tl.tensor) -> LineId:
    return LineId(plan_set // heads, plan_set % heads, line, plan_set * plan.lines + line)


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
def write_record(plan: Plan, own: LineId, rank: tl.tensor, masked: tl.tensor, full: tl.tensor) -> None:
    """An empty line names the step past the end, whose tiles load as zeros."""
    first = tl.load(step_at(plan, own.plan_line, masked, 0), masked + full > 0, plan.line_steps)
    field = tl.arange(0, RECORD)
    record = tl.where(field == 0, own.line, tl.where(field == 1, masked, tl.where(field == 2, masked + full, first)))
    tl.store(plan.records + (own.plan_line - own.line + rank).to(tl.int64) * RECORD + field, record)
