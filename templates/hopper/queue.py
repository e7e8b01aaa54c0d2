"""The loader's queue of jobs. A job is one line of a plan for one batch entry and head.

Each block starts with the job of its own number and then draws tickets. Tickets run through a bunch of heads at a
time, as many as share the L2 cache, and within a bunch from the longest line to the shortest.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flexind.templates.entry import Value
from flexind.templates.hopper import ring
from flexind.templates.hopper.ring import Ring
from flexind.templates.plan import layout as planned
from flexind.templates.plan.layout import RECORD, Plan

_LOOKAHEAD = gl.constexpr(2)
STOP = gl.constexpr(-1)
"""The count of steps in the note that ends the consumers."""


class Queue(NamedTuple):
    tickets: Value
    """Zero before and after each launch."""
    heads: Value
    pairs: Value
    """Batch times heads."""
    cached_steps: Value
    """How many steps' tiles may stay in the L2 cache."""
    sharing: Value
    """How many neighbouring heads load the same tiles."""


class Job(NamedTuple):
    b: Value
    h: Value
    line: Value
    masked: Value
    length: Value
    plan_line: Value


@gluon.jit
def bunch(queue: Queue, plan: Plan) -> gl.tensor:
    """The heads in a bunch: at least enough that the short lines even out the long ones."""
    longest = gl.maximum(gl.load(plan.records + 2), 1)
    least = gl.cdiv(2 * gl.num_programs(0), plan.lines * queue.sharing)
    return gl.minimum(gl.maximum(queue.cached_steps // longest, least) * queue.sharing, queue.pairs)


@gluon.jit
def job_at(queue: Queue, plan: Plan, width: gl.tensor, ticket: gl.tensor) -> gl.tuple:
    """The job and its first step. Bunches are counted from the end, so that the last one is whole."""
    end = queue.pairs - (queue.pairs * plan.lines - 1 - ticket) // (width * plan.lines) * width
    first = gl.maximum(end - width, 0)
    within = ticket - first * plan.lines
    pair = first + within % (end - first)
    b, h = pair // queue.heads, pair % queue.heads
    first_line = planned.first_line(plan, b, h)
    at = (first_line + within // (end - first)).to(gl.int64)
    record = gl.load(plan.records + at * RECORD + ring.in_every_thread(RECORD))
    line = ring.field(record, 0)
    return Job(b, h, line, ring.field(record, 1), ring.field(record, 2), first_line + line), ring.field(record, 3)


@gluon.jit
def step_at(plan: Plan, job: Job, place: gl.tensor) -> gl.tensor:
    return gl.load(planned.step_at(plan, job.plan_line, job.masked, place), place < job.length, 0)


@gluon.jit
def draw(queue: Queue, plan: Plan) -> gl.tensor:
    """Starts to draw a ticket. One is drawn for each job, so the last draw wraps the counter to zero."""
    return gl.inline_asm_elementwise(
        "{ .reg .pred first; mov.u32 $0, %laneid; setp.eq.u32 first, $0, 0;"
        " @first atom.relaxed.gpu.global.inc.u32 $0, [$1], $2; }",
        "=&r,l,r",
        [queue.tickets.to(gl.int64), queue.pairs * plan.lines - 1],
        gl.int32,
        False,
        1,
    )


@gluon.jit
def draw_near_end(queue: Queue, plan: Plan, turn: gl.tensor, turns: gl.tensor, drawn: gl.tensor) -> gl.tensor:
    """Early enough to hide the wait, and late enough that the next job goes to a block that is about to be free."""
    if turn == gl.maximum(turns - _LOOKAHEAD, 0):
        drawn = draw(queue, plan)
    return drawn


@gluon.jit
def ticket_of(drawn: gl.tensor) -> gl.tensor:
    number = gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [drawn], gl.int32, False, 1)
    return gl.num_programs(0) + number


@gluon.jit
def stop(jobs: Ring, count: gl.tensor) -> None:
    ring.claim(jobs, count, 0, (0, 0, 0, 0, STOP, 0))


@gluon.jit
def receive(jobs: Ring, count: gl.tensor) -> Job:
    ring.acquire(jobs, count)
    return Job(*ring.read_note(jobs, count, 6))
