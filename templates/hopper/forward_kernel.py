"""The forward: a persistent block of one loader warp and consumers of 64 queries each."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from flexind.templates.entry import Value
from flexind.templates.hopper import forward_ends, lanes, queue, ring, softmax, tiles
from flexind.templates.hopper.config import ForwardConfig
from flexind.templates.hopper.forward_ends import Inputs, Outputs
from flexind.templates.hopper.queue import Job, Queue
from flexind.templates.hopper.ring import Ring
from flexind.templates.hopper.scores import Place, Scores, mask_words, modify, start_products
from flexind.templates.hopper.softmax import Softmax
from flexind.templates.hopper.tiles import ROWS
from flexind.templates.overlap import follow_previous_kernel
from flexind.templates.plan.layout import Plan
from flexind.templates.triton_compat import share_functions_with_workers

_FEW_MASKED_STEPS = gl.constexpr(4)


class Team(NamedTuple):
    numbers: Value
    """The consumers, then the loader."""
    warps: Value
    registers: Value
    """With `warps`: of each consumer but the first, which gets the rest, and of the loader."""


class Cursor(NamedTuple):
    """The last step that a consumer has weighed, and how many jobs and steps it has met."""

    job: Value
    place: Value
    jobs: Value
    steps: Value


@gluon.jit
def _load_step(
    descriptors: gl.tuple,
    target: Ring,
    count: gl.tensor,
    corner: gl.tuple,
    note: gl.tuple = None,
) -> None:
    barrier = ring.claim(target, count, tiles.nbytes(descriptors.type), note)
    tiles.load(descriptors, target.tiles, ring.slot(target, count), barrier, corner)


@gluon.jit
def _load_queries(inputs: Inputs, rings: Inputs, count: gl.tensor, job: Job, config: ForwardConfig) -> None:
    barrier = ring.claim(rings.query, count, config.consumers * tiles.nbytes(inputs.query.type), job)
    for consumer in gl.static_range(config.consumers):
        slot = ring.slot(rings.query, count) * config.consumers + consumer
        place = _place(job, 0, config, consumer)
        corner = tiles.corner_of(place.b, place.h, place.row, config.query_patches)
        tiles.load(inputs.query, rings.query.tiles, slot, barrier, corner)


@gluon.jit
def _loader(
    inputs: Inputs, rings: Inputs, jobs: Queue, plan: Plan, config: ForwardConfig, notes_steps: gl.constexpr
) -> None:
    """An empty line has one step, of zeros."""
    ticket, done, steps = gl.program_id(0), 0, 0
    width = queue.bunch(jobs, plan)
    while ticket < jobs.pairs * plan.lines:
        job, step = queue.job_at(jobs, plan, width, ticket)
        kv_head, drawn = job.h // jobs.sharing, 0
        for place in range(gl.maximum(job.length, 1)):
            following = queue.step_at(plan, job, place + 1)
            corner = tiles.corner_of(job.b, kv_head, step * config.keys, config.key_patches)
            drawn = queue.draw_near_end(jobs, plan, place, job.length, drawn)
            _load_step(inputs.key, rings.key, steps, corner, (step,) if notes_steps else None)
            if place == 0:
                _load_queries(inputs, rings, done, job, config)
            _load_step(inputs.value, rings.value, steps, corner)
            step, steps = following, steps + 1
        ticket, done = queue.ticket_of(drawn), done + 1
    queue.stop(rings.query, done)


@gluon.jit
def _place(job: Job, column: gl.tensor, config: ForwardConfig, consumer: gl.tensor) -> Place:
    return Place(job.b, job.h, (job.line * config.consumers + consumer) * ROWS, column)


@gluon.jit
def _query_tile(rings: Inputs, at: Cursor, config: ForwardConfig, consumer: gl.tensor) -> gl.tuple:
    return tiles.at(rings.query.tiles, ring.held_slot(rings.query, at.jobs - 1, at.steps) * config.consumers + consumer)


@gluon.jit
def _start_output(
    rings: Inputs,
    at: Cursor,
    state: Softmax,
    out: gl.tuple,
    wanted: gl.tensor,
    config: ForwardConfig,
    consumer: gl.tensor,
) -> gl.tuple:
    if config.take_turns:
        ring.await_signal(consumer)
    value = tiles.at(rings.value.tiles, ring.acquire(rings.value, at.steps - 1, wanted))
    return tiles.start_adding(out, lanes.unpack(state.weights, value[0].dtype), value, at.place > 0)


@gluon.jit
def _start_scores(
    rings: Inputs,
    at: Cursor,
    registers: gl.tuple,
    wanted: gl.tensor,
    scores: Scores,
    config: ForwardConfig,
    consumer: gl.tensor,
) -> gl.tuple:
    key = tiles.at(rings.key.tiles, ring.acquire(rings.key, at.steps, wanted))
    # An empty line's step lies past the end, and the final turn's is stale.
    step = gl.where(at.job.length > 0, ring.read_note(rings.key, at.steps, 1)[0], 0) if scores.positional else 0
    place = _place(at.job, step * config.keys, config, consumer)
    if config.query_in_registers:
        query = lanes.unpack_tile(registers, key[0].dtype, config.keys)
    else:
        query = _query_tile(rings, at, config, consumer)
    started = start_products(scores, query, key, place)
    if config.take_turns:
        ring.signal((consumer + 1) % config.consumers)
    return started, place


@gluon.jit
def _any_turn(
    outputs: Outputs,
    rings: Inputs,
    buffers: gl.tuple,
    at: Cursor,
    registers: gl.tuple,
    state: Softmax,
    out: gl.tuple,
    scores: Scores,
    config: ForwardConfig,
    consumer: gl.tensor,
) -> gl.tuple:
    """The first turn has no last step and the final turn no next one: those products are of stale tiles, and unused."""
    adding = _start_output(rings, at, state, out, at.steps > 0, config, consumer)
    last = _place(at.job, 0, config, consumer)
    at = Cursor(at.job, at.place + 1, at.jobs, at.steps)
    if at.place >= at.job.length:
        at = Cursor(queue.receive(rings.query, at.jobs), 0, at.jobs + 1, at.steps)
        if config.query_in_registers:
            registers = lanes.load_packed(_query_tile(rings, at, config, consumer))
    words = mask_words(scores, at.job, at.job.h, at.place, consumer)
    started, place = _start_scores(rings, at, registers, at.job.length != queue.STOP, scores, config, consumer)

    out = tiles.finish(adding, len(rings.key.tiles))
    ring.release(rings.value, at.steps - 1, at.steps > 0)
    if at.place == 0:
        if config.query_in_registers:
            ring.arrive(rings.query, at.jobs - 1, True)
        if at.steps > 0:
            forward_ends.store(outputs, buffers, out, state, last, scores, config.query_patches)
    products = warpgroup_mma_wait(0, deps=[started])
    ring.release(rings.key, at.steps, True)
    if at.job.length != queue.STOP:
        values, offset = modify(scores, products, place, words)
        if (at.place < at.job.masked) | (at.job.length == 0):
            values = lanes.mask(values, words, float("-inf"))
        state, out = softmax.advance(
            state,
            out,
            scores,
            values,
            offset,
            at.place == 0,
            outputs.out[0].dtype,
            outputs.max_log2 is not None,
        )
    return Cursor(at.job, at.place, at.jobs, at.steps + 1), registers, state, out


@gluon.jit
def _inner_turn(
    outputs: Outputs,
    rings: Inputs,
    at: Cursor,
    registers: gl.tuple,
    state: Softmax,
    out: gl.tuple,
    scores: Scores,
    config: ForwardConfig,
    consumer: gl.tensor,
    masked: gl.constexpr,
) -> gl.tuple:
    """A turn within a job."""
    words = mask_words(scores, at.job, at.job.h, at.place + 1, consumer) if masked else None
    adding = _start_output(rings, at, state, out, True, config, consumer)
    started, place = _start_scores(rings, at, registers, True, scores, config, consumer)
    out = tiles.finish(adding, len(rings.key.tiles))
    ring.release(rings.value, at.steps - 1, True)
    products = warpgroup_mma_wait(0, deps=[started])
    ring.release(rings.key, at.steps, True)
    values, offset = modify(scores, products, place, words)
    if masked:
        values = lanes.mask(values, words, float("-inf"))
    state, out = softmax.advance(
        state, out, scores, values, offset, None, outputs.out[0].dtype, outputs.max_log2 is not None
    )
    return Cursor(at.job, at.place + 1, at.jobs, at.steps + 1), state, out


@gluon.jit
def _consumer(
    outputs: Outputs, rings: Inputs, scores: Scores, config: ForwardConfig, buffers: gl.tuple, consumer: gl.tensor
) -> None:
    """Each turn adds the last step's output and weighs the next step's scores, while the other consumers multiply.

    Short jobs take `_any_turn` alone, which keeps them within the instruction cache. Long ones skip its branches.
    """
    if config.take_turns and consumer == config.consumers - 1:
        ring.signal(0)
    dtype: gl.constexpr = outputs.out[0].dtype
    at = Cursor(queue.Job(0, 0, 0, 0, 0, 0), 0, 0, 0)
    state, out = softmax.nothing(config.keys, dtype), tiles.zeros_like(outputs.out)
    registers = lanes.pack_tile(tiles.zeros_like(rings.query.tiles), dtype) if config.query_in_registers else ()
    while at.job.length != queue.STOP:
        at, registers, state, out = _any_turn(
            outputs, rings, buffers, at, registers, state, out, scores, config, consumer
        )
        if config.masked_loop and at.job.masked > _FEW_MASKED_STEPS:
            while at.place + 1 < at.job.masked:
                at, state, out = _inner_turn(outputs, rings, at, registers, state, out, scores, config, consumer, True)
        if at.place + 1 >= at.job.masked:
            while at.place + 1 < at.job.length:
                at, state, out = _inner_turn(outputs, rings, at, registers, state, out, scores, config, consumer, False)
            if not config.query_in_registers:
                ring.arrive(rings.query, at.jobs - 1, True)
    tma.store_wait(0)


@gluon.jit
def _member(
    inputs: Inputs,
    outputs: Outputs,
    rings: Inputs,
    buffers: gl.tuple,
    jobs: Queue,
    scores: Scores,
    config: ForwardConfig,
    number: gl.constexpr,
) -> None:
    if number < config.consumers:
        # As a tensor, the number lets the consumers share one translation. Inlining makes it a constant again.
        _consumer(outputs, rings, scores, config, buffers[number], gl.to_tensor(number))
    else:
        _loader(inputs, rings, jobs, scores.plan, config, scores.positional)


@gluon.jit
def forward(inputs: Inputs, outputs: Outputs, jobs: Queue, scores: Scores, config: ForwardConfig, team: Team) -> None:
    rings = Inputs(
        ring.make(
            tiles.allocate(inputs.query, config.query_stages * config.consumers), config.query_stages, config.consumers
        ),
        ring.make(tiles.allocate(inputs.key, config.stages), config.stages, config.consumers),
        ring.make(tiles.allocate(inputs.value, config.stages), config.stages, config.consumers),
    )
    buffers: gl.tuple = ()
    for _consumer_number in gl.static_range(config.consumers):
        buffers += (forward_ends.output_buffers(outputs.out, config.output_buffers),)
    follow_previous_kernel()
    share_functions_with_workers()
    gl.warp_specialize(
        [(_member, (inputs, outputs, rings, buffers, jobs, scores, config, number)) for number in team.numbers],
        team.warps,
        team.registers,
    )
