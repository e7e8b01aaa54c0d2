"""The forward: a persistent block of one loader warp and consumers of 64 queries each."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from flexind.templates.entry import Value
from flexind.templates.hopper import lanes, queue, ring, tiles
from flexind.templates.hopper.scores import Place, mask_words, modify, times_factor
from flexind.templates.hopper.tiles import ROWS


class Inputs(NamedTuple):
    query: Value
    key: Value
    value: Value


class Outputs(NamedTuple):
    out: Value
    lse_log2: Value
    max_log2: Value


class Softmax(NamedTuple):
    top: Value
    total: Value
    """One a thread: the four of a row are added up at the end."""


@gluon.jit
def _load_step(descriptors, target, count, job, kv_head, column, note=None):
    barrier = ring.claim(target, count, tiles.nbytes(descriptors.type), note)
    tiles.load(descriptors, target.tiles, ring.slot(target, count), barrier, job.b, kv_head, column)


@gluon.jit
def _load_keys(inputs, rings, count, job, kv_head, column, scores):
    needed: gl.constexpr = scores.varying is not None or scores.linear is not None
    _load_step(inputs.key, rings.key, count, job, kv_head, column, (column,) if needed else None)


@gluon.jit
def _load_queries(inputs, rings, count, job, config):
    barrier = ring.claim(rings.query, count, config.consumers * tiles.nbytes(inputs.query.type), job)
    for consumer in gl.static_range(config.consumers):
        slot = ring.slot(rings.query, count) * config.consumers + consumer
        row = (job.line * config.consumers + consumer) * ROWS
        tiles.load(inputs.query, rings.query.tiles, slot, barrier, job.b, job.h, row)


@gluon.jit
def _loader(inputs, rings, jobs, plan, scores, config):
    """Loads in the order of use: each step's keys come before the values of the step before."""
    ticket, done, steps = gl.program_id(0), 0, 0
    width = queue.bunch(jobs, plan)
    while ticket < jobs.pairs * plan.lines:
        job, step = queue.job_at(jobs, plan, width, ticket)
        following, kv_head = queue.step_after(plan, job, 0), job.h // jobs.sharing
        _load_keys(inputs, rings, steps, job, kv_head, step * config.keys, scores)
        _load_queries(inputs, rings, done, job, config)
        for place in range(1, job.count):
            previous, step = step, following
            following = queue.step_after(plan, job, place)
            _load_keys(inputs, rings, steps + 1, job, kv_head, step * config.keys, scores)
            _load_step(inputs.value, rings.value, steps, job, kv_head, previous * config.keys)
            steps += 1
        drawn = queue.draw(jobs, plan)
        _load_step(inputs.value, rings.value, steps, job, kv_head, step * config.keys)
        ticket, done, steps = queue.ticket_of(drawn), done + 1, steps + 1
    queue.stop(rings.query, done)


@gluon.jit
def _start_scores(rings, steps, query):
    return tiles.start_inner_products(query, tiles.at(rings.key.tiles, ring.acquire(rings.key, steps)))


@gluon.jit
def _start_output(rings, steps, weights, out):
    value = tiles.at(rings.value.tiles, ring.acquire(rings.value, steps))
    return tiles.start_adding(out, lanes.unpack(weights, value[0].dtype), value)


@gluon.jit
def _finish_output(rings, steps, out):
    finished = warpgroup_mma_wait(0, deps=out)
    ring.release(rings.value, steps)
    return (finished,) if len(out) == 1 else finished


@gluon.jit
def _weigh(rings, steps, products, softmax, words, job, scores, config, consumer: gl.constexpr):
    """One step of the online softmax: the weights, the new state, and the factor for what came before."""
    column = ring.read_note(rings.key, steps, 1)[0] if scores.varying is not None or scores.linear is not None else 0
    ring.release(rings.key, steps)
    place = Place(job.b, job.h, (job.line * config.consumers + consumer) * ROWS, column)
    values, offset = modify(scores, products, place, words)
    values = lanes.mask(values, words, float("-inf"))
    peak = times_factor(scores, gl.max(lanes.by_thread(values), 2))
    if scores.linear is not None:
        peak += offset
    top = gl.maximum(softmax.top, gl.max(peak, 1))
    shift = gl.where(top == float("-inf"), 0.0, top)
    fade = gl.exp2(softmax.top - shift)
    weights = gl.exp2(times_factor(scores, values) + lanes.spread(offset - shift[:, None], config.keys))
    return weights, Softmax(top, softmax.total * fade[:, None] + gl.sum(lanes.by_thread(weights), 2)), fade


@gluon.jit
def _step(rings, steps, query, state, words, job, scores, config, consumer: gl.constexpr):
    """Starts this step's scores and the last step's output together, so that the softmax runs beside the latter."""
    weights, out, softmax = state
    if config.take_turns:
        ring.acquire(rings.key, steps + 1)
        ring.await_signal(consumer)
    products = _start_scores(rings, steps + 1, query)
    out = _start_output(rings, steps, weights, out)
    if config.take_turns:
        ring.signal((consumer + 1) % config.consumers)
    products = warpgroup_mma_wait(len(out), deps=[products])
    fresh, softmax, fade = _weigh(rings, steps + 1, products, softmax, words, job, scores, config, consumer)
    out = tiles.times_rows(_finish_output(rings, steps, out), fade)
    return lanes.pack(fresh, query[0].dtype), out, softmax


@gluon.jit
def _store_rows(view, values, job, rows, length):
    head = view.base + job.b.to(gl.int64) * view.strides[0] + job.h.to(gl.int64) * view.strides[1]
    gl.store(head + rows.to(gl.int64) * view.strides[2], values, rows < length)


@gluon.jit
def _attend(outputs, rings, buffers, job, done, steps, scores, config, consumer: gl.constexpr):
    query = tiles.at(rings.query.tiles, ring.slot(rings.query, done) * config.consumers + consumer)
    rows, word = lanes.grid(config.keys)
    # The first step is always masked, which saves a copy of the softmax. An empty line has this step alone.
    words = (rows + word) * 0 - (job.count > 0).to(gl.int32)
    if job.masked > 0:
        words = mask_words(scores, job, job.h, job.masked * 0, consumer)
    if config.query_in_registers:
        query = tiles.to_registers(query, config.keys)
    products = warpgroup_mma_wait(0, deps=[_start_scores(rings, steps, query)])
    if config.query_in_registers:
        ring.release(rings.query, done)
    nothing = gl.zeros_like(words).to(gl.float32)
    softmax = Softmax(gl.max(nothing, 1) - float("inf"), nothing)
    fresh, softmax, _ = _weigh(rings, steps, products, softmax, words, job, scores, config, consumer)
    state = (lanes.pack(fresh, query[0].dtype), tiles.zeros_like(outputs.out), softmax)
    for place in range(1, job.masked):
        words = mask_words(scores, job, job.h, place, consumer)
        state = _step(rings, steps, query, state, words, job, scores, config, consumer)
        steps += 1
    for _place in range(gl.maximum(job.masked, 1), job.count):
        state = _step(rings, steps, query, state, None, job, scores, config, consumer)
        steps += 1
    if not config.query_in_registers:
        ring.release(rings.query, done)
    weights, out, softmax = state
    out = _start_output(rings, steps, weights, out)

    total = gl.sum(softmax.total, 1)
    row = (job.line * config.consumers + consumer) * ROWS
    positions = row + gl.arange(0, ROWS, total.type.layout)
    log_total = gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [total], gl.float32, True, 1)
    _store_rows(outputs.lse_log2, softmax.top + log_total, job, positions, scores.rule.held.length)
    if outputs.max_log2 is not None:
        _store_rows(outputs.max_log2, softmax.top, job, positions, scores.rule.held.length)
    out = tiles.times_rows(_finish_output(rings, steps, out), gl.where(total == 0, 0.0, 1 / total))
    tiles.store(outputs.out, buffers, out, job.b, job.h, row)
    return steps + 1


@gluon.jit
def _consumer(outputs, rings, scores, config, buffers, consumer: gl.constexpr):
    if config.take_turns and consumer == config.consumers - 1:
        ring.signal(0)
    done, steps = 0, 0
    job = queue.receive(rings.query, done)
    while job.count != queue.STOP:
        steps = _attend(outputs, rings, buffers, job, done, steps, scores, config, consumer)
        done += 1
        job = queue.receive(rings.query, done)
    tma.store_wait(0)


@gluon.jit
def _output_buffers(descriptors, count: gl.constexpr):
    buffers = ()
    for part in gl.static_range(count):
        buffers += (tiles.allocate((descriptors[part],), 1)[0].index(0),)
    return buffers


@gluon.jit
def forward(inputs, outputs, jobs, scores, config):
    rings = Inputs(
        ring.make(
            tiles.allocate(inputs.query, config.query_stages * config.consumers), config.query_stages, config.consumers
        ),
        ring.make(tiles.allocate(inputs.key, config.stages), config.stages, config.consumers),
        ring.make(tiles.allocate(inputs.value, config.stages), config.stages, config.consumers),
    )
    first = _output_buffers(outputs.out, config.output_buffers)
    second = _output_buffers(outputs.out, config.output_buffers)
    if config.consumers == 2:
        gl.warp_specialize(
            [
                (_consumer, (outputs, rings, scores, config, first, 0)),
                (_consumer, (outputs, rings, scores, config, second, 1)),
                (_loader, (inputs, rings, jobs, scores.plan, scores, config)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        third = _output_buffers(outputs.out, config.output_buffers)
        gl.warp_specialize(
            [
                (_consumer, (outputs, rings, scores, config, first, 0)),
                (_consumer, (outputs, rings, scores, config, second, 1)),
                (_consumer, (outputs, rings, scores, config, third, 2)),
                (_loader, (inputs, rings, jobs, scores.plan, scores, config)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
