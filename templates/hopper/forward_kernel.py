"""The forward: a persistent block of one loader warp and consumers of 64 queries each."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from flexind.templates.entry import Value
from flexind.templates.hopper import lanes, queue, ring, softmax, tiles
from flexind.templates.hopper.scores import Place, mask_words, modify
from flexind.templates.hopper.tiles import ROWS
from flexind.templates.plan.kernel import list_row


class Inputs(NamedTuple):
    query: Value
    key: Value
    value: Value


class Outputs(NamedTuple):
    out: Value
    lse_log2: Value
    max_log2: Value


@gluon.jit
def _load_step(descriptors, target, count, job, kv_head, column, note=None):
    barrier = ring.claim(target, count, tiles.nbytes(descriptors.type), note)
    tiles.load(descriptors, target.tiles, ring.slot(target, count), barrier, job.b, kv_head, column)


@gluon.jit
def _load_queries(inputs, rings, count, job, config):
    barrier = ring.claim(rings.query, count, config.consumers * tiles.nbytes(inputs.query.type), job)
    for consumer in gl.static_range(config.consumers):
        slot = ring.slot(rings.query, count) * config.consumers + consumer
        tiles.load(inputs.query, rings.query.tiles, slot, barrier, job.b, job.h, _first_row(job, config, consumer))


@gluon.jit
def _loader(inputs, rings, jobs, plan, config, notes_columns: gl.constexpr):
    """An empty line has one step, of zeros."""
    ticket, done, steps = gl.program_id(0), 0, 0
    width = queue.bunch(jobs, plan)
    while ticket < jobs.pairs * plan.lines:
        job, step = queue.job_at(jobs, plan, width, ticket)
        kv_head, drawn = job.h // jobs.sharing, 0
        for place in range(gl.maximum(job.count, 1)):
            following, column = queue.step_at(plan, job, place + 1), step * config.keys
            drawn = queue.draw_near_end(jobs, plan, place, job.count, drawn)
            _load_step(inputs.key, rings.key, steps, job, kv_head, column, (column,) if notes_columns else None)
            if place == 0:
                _load_queries(inputs, rings, done, job, config)
            _load_step(inputs.value, rings.value, steps, job, kv_head, column)
            step, steps = following, steps + 1
        ticket, done = queue.ticket_of(drawn), done + 1
    queue.stop(rings.query, done)


@gluon.jit
def _first_row(job, config, consumer: gl.constexpr):
    return (job.line * config.consumers + consumer) * ROWS


@gluon.jit
def _store_rows(view, values, job, row, length):
    rows = row + gl.arange(0, ROWS, values.type.layout)
    gl.store(list_row(view, job.b, job.h, rows), values, rows < length)


@gluon.jit
def _store(outputs, buffers, out, state, job, row, length):
    total = gl.sum(state.total, 1)
    log_total = gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [total], gl.float32, True, 1)
    inverse = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [total], gl.float32, True, 1)
    tiles.store(outputs.out, buffers, tiles.times_rows(out, gl.where(total == 0, 0.0, inverse)), job.b, job.h, row)
    # These come last, as the fence before a TMA store would wait for them.
    _store_rows(outputs.lse_log2, state.shift + log_total, job, row, length)
    if outputs.max_log2 is not None:
        _store_rows(outputs.max_log2, gl.where(total == 0, float("-inf"), state.shift), job, row, length)


@gluon.jit
def _query_tile(rings, received, steps, config, consumer: gl.constexpr):
    return tiles.at(rings.query.tiles, ring.held_slot(rings.query, received - 1, steps) * config.consumers + consumer)


@gluon.jit
def _weigh(outputs, state, out, products, words, job, place, column, scores, config, consumer: gl.constexpr):
    values, offset = modify(scores, products, Place(job.b, job.h, _first_row(job, config, consumer), column), words)
    if (place < job.masked) | (job.count == 0):
        values = lanes.mask(values, words, float("-inf"))
    dtype: gl.constexpr = outputs.out[0].dtype
    return softmax.advance(state, out, scores, values, offset, place == 0, dtype, outputs.max_log2 is not None)


@gluon.jit
def _consumer(outputs, rings, scores, config, buffers, consumer: gl.constexpr):
    """One loop runs through the steps of all jobs, so that short jobs stay within the instruction cache.

    Each turn adds the last step's output and weighs the next step's scores, while the other consumers multiply. The
    first turn has no last step and the final turn no next one: their products are of stale tiles, and go unused.
    """
    if config.take_turns and consumer == config.consumers - 1:
        ring.signal(0)
    dtype: gl.constexpr = outputs.out[0].dtype
    job, place, received, steps = queue.Job(0, 0, 0, 0, 0, 0), 0, 0, 0
    state, out = softmax.nothing(config.keys, dtype), tiles.zeros_like(outputs.out)
    registers = lanes.pack_tile(tiles.zeros_like(rings.query.tiles), dtype) if config.query_in_registers else ()
    while job.count != queue.STOP:
        if config.take_turns:
            ring.await_signal(consumer)
        value = tiles.at(rings.value.tiles, ring.acquire(rings.value, steps - 1, steps > 0))
        adding = tiles.start_adding(out, lanes.unpack(state.weights, dtype), value, place > 0)
        last, place = job, place + 1
        if place >= job.count:
            job, place, received = queue.receive(rings.query, received), 0, received + 1
            if config.query_in_registers:
                registers = lanes.load_packed(_query_tile(rings, received, steps, config, consumer))
        words = mask_words(scores, job, job.h, place, consumer)
        key = tiles.at(rings.key.tiles, ring.acquire(rings.key, steps, job.count != queue.STOP))
        if config.query_in_registers:
            started = tiles.start_inner_products(lanes.unpack_tile(registers, dtype, config.keys), key)
        else:
            started = tiles.start_inner_products(_query_tile(rings, received, steps, config, consumer), key)
        if config.take_turns:
            ring.signal((consumer + 1) % config.consumers)
        column = ring.read_note(rings.key, steps, 1)[0] if scores.positional else 0

        out = tiles.finish(adding, len(key))
        ring.release(rings.value, steps - 1, steps > 0)
        if (place == 0) & (steps > 0):
            _store(outputs, buffers, out, state, last, _first_row(last, config, consumer), scores.rule.held.length)
        products = warpgroup_mma_wait(0, deps=[started])
        ring.release(rings.key, steps, True)
        ring.arrive(rings.query, received - 1, place == 0 if config.query_in_registers else place >= job.count - 1)
        if job.count != queue.STOP:
            state, out = _weigh(outputs, state, out, products, words, job, place, column, scores, config, consumer)
        steps += 1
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
                (_loader, (inputs, rings, jobs, scores.plan, config, scores.positional)),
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
                (_loader, (inputs, rings, jobs, scores.plan, config, scores.positional)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
