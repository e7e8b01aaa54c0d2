"""The backward: a block holds 128 keys, 64 a consumer, and steps through their queries with five products a step.

Tiles of scores are transposed here: a row is a key. dK and dV stay in registers, and TMA adds each step's dQ to memory.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from flexind.templates.entry import Value
from flexind.templates.hopper import lanes, query_gradient, queue, ring, tiles
from flexind.templates.hopper.query_gradient import Address
from flexind.templates.hopper.scores import Place, indices, mask_words, modify, times_factor
from flexind.templates.hopper.tiles import ROWS
from flexind.templates.triton_compat import thread_barrier, tma_load

CONSUMERS = gl.constexpr(2)


class Inputs(NamedTuple):
    query: Value
    key: Value
    value: Value
    grad_out: Value
    statistics: Value
    """For each step of each head: the log-sum-exp of its queries, then their delta."""
    wide_rows: Value
    """For each step of each head: where its dQ is added up."""
    group: Value


class Outputs(NamedTuple):
    grad_query: Value
    """The targets of a step's pieces, which the consumers take in turn."""
    grad_key: Value
    grad_value: Value
    scale: Value


class Rings(NamedTuple):
    key: Value
    value: Value
    step: Value


class StepTiles(NamedTuple):
    query: Value
    grad_out: Value
    statistics: Value


class Buffers(NamedTuple):
    grad_scores: Value
    """Two tiles, used in turn, in which the consumers hand each other their halves."""
    staging: Value


@gluon.jit
def _load_held(descriptors, target, done, job, kv_head, note=None):
    barrier = ring.claim(target, done, tiles.nbytes(descriptors.type), note)
    tiles.load(descriptors, target.tiles, ring.slot(target, done), barrier, job.b, kv_head, job.line * CONSUMERS * ROWS)


@gluon.jit
def _load_step(inputs, target, steps, jobs, plan, job, step, h, config):
    number = (job.b * jobs.heads * config.heads_per_job + h) * plan.line_steps + step
    nbytes: gl.constexpr = tiles.nbytes((inputs.query + inputs.grad_out).type) + 2 * inputs.statistics.block_type.nbytes
    row, slot = step * config.queries, ring.slot(target, steps)
    barrier = ring.claim(target, steps, nbytes, (h, row, gl.load(inputs.wide_rows + number)))
    tiles.load(inputs.query, target.tiles.query, slot, barrier, job.b, h, row)
    tiles.load(inputs.grad_out, target.tiles.grad_out, slot, barrier, job.b, h, row)
    for kind in gl.static_range(2):
        buffer = target.tiles.statistics.index(2 * slot + kind)
        tma_load(inputs.statistics, [(2 * number + kind) * config.queries], barrier, buffer)


@gluon.jit
def _loader(inputs, rings, jobs, plan, config):
    """The values come after the first step, because their slot is the last to be freed. An empty line has none."""
    ticket, done, values, steps = gl.program_id(0), 0, 0, 0
    width = queue.bunch(jobs, plan)
    while ticket < jobs.pairs * plan.lines:
        job, step = queue.job_at(jobs, plan, width, ticket)
        h, place, turns = job.h * config.heads_per_job, 0, job.count * config.heads_per_job
        _load_held(inputs.key, rings.key, done, job, h // inputs.group, job)
        drawn = queue.draw(jobs, plan) if turns == 0 else 0
        for turn in range(turns):
            place = gl.where(place + 1 < job.count, place + 1, 0)
            following = queue.step_at(plan, job, place)
            drawn = queue.draw_near_end(jobs, plan, turn, turns, drawn)
            _load_step(inputs, rings.step, steps, jobs, plan, job, step, h, config)
            if turn == 0:
                _load_held(inputs.value, rings.value, values, job, h // inputs.group)
                values += 1
            step, h, steps = following, h + (place == 0).to(gl.int32), steps + 1
        ticket, done = queue.ticket_of(drawn), done + 1
    queue.stop(rings.key, done)


@gluon.jit
def _statistic(rings, slot, kind: gl.constexpr, config):
    layout: gl.constexpr = gl.SliceLayout(0, tiles.accumulator_layout(config.queries))
    return rings.step.tiles.statistics.index(2 * slot + kind).load(layout)[None, :]


@gluon.jit
def _weights(lse, products, place, words, masked, scores):
    values, offset = modify(scores, products, place, words)
    exponents = times_factor(scores, values) - lse
    if scores.linear is not None:
        exponents += lanes.spread(offset, products.shape[1])
    weights = gl.exp2(exponents)
    if masked:
        weights = lanes.mask(weights, words, 0.0)
    return weights


@gluon.jit
def _through_mod(grads, products, place, words, masked, scores, score_grad):
    q, kv = indices(scores.rule, place)
    live = lanes.kept(words, grads.shape[1])
    result = score_grad.function(products, place.b, place.h, q, kv, grads, live, score_grad.captures)[0]
    result = gl.broadcast(result, grads)[0]
    if masked:
        result = lanes.mask(result, words, 0.0)
    return result


@gluon.jit
def _last_of(targets, consumer: gl.constexpr):
    return targets[len(targets) - 1 - (len(targets) - 1 - consumer) % CONSUMERS]


@gluon.jit
def _step(outputs, rings, buffers, counts, state, job, number, is_last, scores, score_grad, config, consumer):
    """`number` is the step's place in the job's line."""
    done, values, steps = counts
    grad_key, grad_value, staged = state
    words = mask_words(scores, job, job.h, number, consumer)
    slot = ring.acquire(rings.step, steps)
    query, grad_out = tiles.at(rings.step.tiles.query, slot), tiles.at(rings.step.tiles.grad_out, slot)
    key = tiles.at(rings.key.tiles, ring.held_slot(rings.key, done, steps))
    products = tiles.start_inner_products(tiles.rows_of(key, consumer), query)
    ring.acquire(rings.value, values)
    value = tiles.at(rings.value.tiles, ring.held_slot(rings.value, values, steps))
    grad_weights = tiles.start_inner_products(tiles.rows_of(value, consumer), grad_out)
    query_gradient.send(_last_of(outputs.grad_query, consumer), buffers.staging, job.b, staged)

    address = Address(*ring.read_note(rings.step, steps, 3))
    place = Place(job.b, address.h, (job.line * CONSUMERS + consumer) * ROWS, address.row)
    lse = _statistic(rings, slot, 0, config)
    products = warpgroup_mma_wait(len(value), deps=[products])
    weights = _weights(lse, products, place, words, number < job.masked, scores)
    grad_weights = warpgroup_mma_wait(0, deps=[grad_weights])
    grad_scores = weights * (grad_weights - _statistic(rings, slot, 1, config))
    if score_grad is not None:
        grad_scores = _through_mod(grad_scores, products, place, words, number < job.masked, scores, score_grad)
    weights, grad_scores = weights.to(key[0].dtype), grad_scores.to(key[0].dtype)

    # Each consumer signals its half early and waits for the other's late, so that they need not run in step: one
    # computes weights while the other multiplies. Neither gets two steps ahead, hence two tiles and two barriers each.
    both = buffers.grad_scores.index(steps & 1)
    both.slice(consumer * ROWS, ROWS).store(grad_scores)
    if config.late_fence:
        grad_value = tiles.start_adding(grad_value, weights, grad_out, True)
    fence_async_shared()
    ring.signal(2 * consumer + (steps & 1))
    if not config.late_fence:
        grad_value = tiles.start_adding(grad_value, weights, grad_out, True)
    if not config.key_last:
        grad_key = tiles.start_adding(grad_key, grad_scores, query, True)
    tma.store_wait(0)
    ring.await_signal(2 * (1 - consumer) + (steps & 1))
    ring.arrive(rings.value, values, is_last)
    started = query_gradient.start(outputs.grad_query[consumer].piece, both, key)
    if config.key_last:
        grad_key = tiles.start_adding(grad_key, grad_scores, query, True)
        share = warpgroup_mma_wait(len(query), deps=[started])
        query_gradient.stage(outputs.grad_query[consumer], buffers.staging, share, address, outputs.scale)
        finished = warpgroup_mma_wait(0, deps=grad_key + grad_value)
        ring.release(rings.step, steps, True)
    else:
        finished = warpgroup_mma_wait(1, deps=grad_key + grad_value)
        ring.release(rings.step, steps, True)
        share = warpgroup_mma_wait(0, deps=[started])
        query_gradient.stage(outputs.grad_query[consumer], buffers.staging, share, address, outputs.scale)
    for later in gl.static_range(consumer + CONSUMERS, len(outputs.grad_query), CONSUMERS):
        _another_piece(outputs, later, buffers.staging, both, key, job, address)
    return finished[: len(grad_key)], finished[len(grad_key) :], address


@gluon.jit
def _another_piece(outputs, number: gl.constexpr, staging, grad_scores, key, job, address):
    started = query_gradient.start(outputs.grad_query[number].piece, grad_scores, key)
    query_gradient.send(outputs.grad_query[number - CONSUMERS], staging, job.b, address)
    share = warpgroup_mma_wait(0, deps=[started])
    tma.store_wait(0)
    thread_barrier()
    query_gradient.stage(outputs.grad_query[number], staging, share, address, outputs.scale)


@gluon.jit
def _store(descriptors, staging, tile, factor: gl.constexpr, job, consumer: gl.constexpr):
    for part in gl.static_range(len(tile)):
        buffer = query_gradient.buffer_for(descriptors[part], staging)
        row = (job.line * CONSUMERS + consumer) * ROWS
        tiles.store_part(descriptors, part, buffer, tile[part] * factor, job.b, job.h, row, 0)


@gluon.jit
def _consumer(outputs, rings, buffers, scores, score_grad, config, consumer: gl.constexpr):
    done, values, steps = 0, 0, 0
    job = queue.receive(rings.key, done)
    while job.count != queue.STOP:
        nothing = Address(0, 0, query_gradient.NOWHERE)
        state = (tiles.zeros_like(outputs.grad_key), tiles.zeros_like(outputs.grad_value), nothing)
        number, turns = 0, job.count * config.heads_per_job
        for turn in tl.range(turns, disable_licm=not config.licm):
            counts, is_last = (done, values, steps + turn), turn == turns - 1
            state = _step(outputs, rings, buffers, counts, state, job, number, is_last, scores, score_grad, config, consumer)
            number = gl.where(number + 1 < job.count, number + 1, 0)
        ring.release(rings.key, done, True)
        query_gradient.send(_last_of(outputs.grad_query, consumer), buffers.staging, job.b, state[2])
        _store(outputs.grad_value, buffers.staging, state[1], 1.0, job, consumer)
        _store(outputs.grad_key, buffers.staging, state[0], outputs.scale, job, consumer)
        done, values, steps = done + 1, values + (job.count > 0).to(gl.int32), steps + turns
        job = queue.receive(rings.key, done)
    tma.store_wait(0)


@gluon.jit
def backward(inputs, outputs, jobs, scores, score_grad, config):
    step_tiles = StepTiles(
        tiles.allocate(inputs.query, config.stages),
        tiles.allocate(inputs.grad_out, config.stages),
        gl.allocate_shared_memory(gl.float32, [2 * config.stages, config.queries], inputs.statistics.layout),
    )
    rings = Rings(
        ring.make(tiles.allocate(inputs.key, config.key_stages), config.key_stages, CONSUMERS),
        ring.make(tiles.allocate(inputs.value, config.value_stages), config.value_stages, CONSUMERS),
        ring.make(step_tiles, config.stages, CONSUMERS),
    )
    dtype: gl.constexpr = inputs.key[0].dtype
    both = gl.allocate_shared_memory(dtype, [2, CONSUMERS * ROWS, config.queries], gl.NVMMASharedLayout(128, 16))
    first = Buffers(both, gl.allocate_shared_memory(gl.float32, [ROWS, ROWS], gl.NVMMASharedLayout(128, 32)))
    second = Buffers(both, gl.allocate_shared_memory(gl.float32, [ROWS, ROWS], gl.NVMMASharedLayout(128, 32)))
    gl.warp_specialize(
        [
            (_consumer, (outputs, rings, first, scores, score_grad, config, 0)),
            (_consumer, (outputs, rings, second, scores, score_grad, config, 1)),
            (_loader, (inputs, rings, jobs, scores.plan, config)),
        ],
        [4, 1],
        [config.registers, 504 - 2 * config.registers],
    )
