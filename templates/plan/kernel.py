"""The planner's kernels. One plans a line, and where it may have many undecided steps a second shares those out."""

import triton
import triton.language as tl

from flexind.templates.mods.triton import BoundMod
from flexind.templates.overlap import follow_previous_kernel
from flexind.templates.plan.deciding import close_ranks, decide, decide_in_order
from flexind.templates.plan.layout import RECORD, Plan, line_in_set, write_record
from flexind.templates.plan.listing import list_steps, rank_of
from flexind.templates.plan.words import Rule

MOST_SHARERS = tl.constexpr(32)


@triton.jit
def plan_line(
    plan: Plan,
    rule: Rule,
    bounds: BoundMod,
    lists: tl.tuple,
    heads: tl.tensor,
    flags: tl.tensor,
    tallies: tl.tensor,
    overlapped: tl.constexpr,
) -> None:
    """With `tallies`, the undecided steps are left to `decide_steps`."""
    follow_previous_kernel(overlapped)
    own = line_in_set(plan, heads, tl.program_id(0) // plan.lines, tl.program_id(0) % plan.lines)
    if own.plan_line == 0:
        tl.store(flags + tl.arange(0, 2), 0)
    rank = rank_of(plan, rule, lists, own)
    masked, full = list_steps(plan, rule, bounds, lists, own)
    if tallies is None:
        masked, full = decide_in_order(plan, rule, own, masked, full)
    else:
        tl.store(tallies + own.plan_line, 0)
    write_record(plan, own, rank, masked, full)


@triton.jit
def decide_steps(
    plan: Plan, rule: Rule, heads: tl.tensor, tallies: tl.tensor, sharers: tl.tensor, overlapped: tl.constexpr
) -> None:
    """A line's tally counts the programs that have finished it, and their holes. The last one closes ranks."""
    follow_previous_kernel(overlapped)
    ranked, sharer = tl.program_id(0) // sharers, tl.program_id(0) % sharers
    record = plan.records + ranked.to(tl.int64) * RECORD
    line, undecided, length = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    if sharer < undecided:
        own = line_in_set(plan, heads, ranked // plan.lines, line)
        found = decide(plan, rule, own, sharer, undecided, sharers)
        earlier = tl.atomic_add(tallies + own.plan_line, found * MOST_SHARERS + 1, sem="acq_rel")
        holes = earlier // MOST_SHARERS + found
        if (earlier % MOST_SHARERS == tl.minimum(sharers, undecided) - 1) & (holes > 0):
            full = close_ranks(plan, rule, own, undecided, undecided - holes, length - undecided)
            write_record(plan, own, ranked % plan.lines, undecided - holes, full)
