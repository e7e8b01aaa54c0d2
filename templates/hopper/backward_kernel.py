"""The backward: a block holds 128 keys, 64 a consumer, and steps through their queries with five products a step.

Tiles of scores are transposed here: a row is a key. dK and dV stay in registers, and TMA adds each step's dQ to memory.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from flexind.templates.entry import Value
from flexind.templates.hopper import lanes, queue, ring, tiles
from flexind.templates.hopper.scores import Place, indices, mask_words, modify, times_factor
from flexind.templates.hopper.tiles import ROWS
from flexind.templates.triton_compat import reinterpret, tma_add, tma_load, tma_store

CONSUMERS = gl.constexpr(2)


class Inputs(NamedTuple):
    query: Value
    key: Value
    value: Value
    grad_out: Value
    statistics: Value
    """For each step of each head: the log-sum-exp of its queries, then their delta."""
    direct: Value
    """For each step of each head: whether its dQ is added up in the result itself."""
    group: Value


class Piece(NamedTuple):
    """64 rows of a step's dQ and at most 64 of its columns, computed by one consumer. The two take pieces in turn."""

    row: Value
    part: Value
    column: Value
    """Within the part."""
    wide: Value
    direct: Value


class Outputs(NamedTuple):
    pieces: Value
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
def _load_step(inputs, target, steps, jobs, plan, job, step, member, config):
    h = job.h * config.heads_per_job + member
    number = (job.b * jobs.heads * config.heads_per_job + h) * plan.line_steps + step
    nbytes: gl.constexpr = tiles.nbytes((inputs.query + inputs.grad_out).type) + 2 * inputs.statistics.block_type.nbytes
    row, slot = step * config.queries, ring.slot(target, steps)
    barrier = ring.claim(target, steps, nbytes, (h, row, gl.load(inputs.direct + number)))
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
        kv_head = job.h * config.heads_per_job // inputs.group
        _load_held(inputs.key, rings.key, done, job, kv_head, job)
        for place in range(job.count):
            following = queue.step_after(plan, job, place)
            for member in range(config.heads_per_job):
                _load_step(inputs, rings.step, steps, jobs, plan, job, step, member, config)
                if (place == 0) & (member == 0):
                    _load_held(inputs.value, rings.value, values, job, kv_head)
                    values += 1
                steps += 1
            step = following
        ticket, done = queue.ticket_of(queue.draw(jobs, plan)), done + 1
    queue.stop(rings.key, done)


@gluon.jit
def _statistic(rings, slot, kind: gl.constexpr, config):
    layout: gl.constexpr = gl.SliceLayout(0, tiles.accumulator_layout(config.queries))
    return rings.step.tiles.statistics.index(2 * slot + kind).load(layout)[None, :]


@gluon.jit
def _weights(rings, slot, products, place, words, scores, config):
    values, offset = modify(scores, products, place, words)
    exponents = times_factor(scores, values) - _statistic(rings, slot, 0, config)
    if scores.linear is not None:
        exponents += lanes.spread(offset, config.queries)
    return lanes.mask(gl.exp2(exponents), words, 0.0)


@gluon.jit
def _through_mod(grads, products, place, words, scores, score_grad):
    q, kv = indices(scores.rule, place, words)
    live = lanes.kept(words, grads.shape[1])
    result = score_grad.function(products, place.b, place.h, q, kv, grads, live, score_grad.captures)[0]
    return lanes.mask(gl.broadcast(result, grads)[0], words, 0.0)


@gluon.jit
def _add_piece(piece, descriptor, staging, values, place, column: gl.constexpr):
    buffer = reinterpret(staging, descriptor.dtype, descriptor.block_type.shape, descriptor.layout)
    tiles.stage(buffer, values)
    tma_add(descriptor, [place.b, place.h, place.column + piece.row, column], buffer)


@gluon.jit
def _start_piece(piece, grad_scores, key):
    width: gl.constexpr = piece.wide.block_type.shape[3]
    left = grad_scores.slice(piece.row, ROWS, dim=1).permute((1, 0))
    right = key[piece.part].slice(piece.column, width, dim=1)
    return warpgroup_mma(left, right, tiles.zeros(width), use_acc=False, is_async=True)


@gluon.jit
def _add_started(outputs, piece, staging, started, place, direct):
    values = warpgroup_mma_wait(0, deps=[started])
    column: gl.constexpr = tiles.first_column(outputs.grad_key.type, piece.part) + piece.column
    if direct != 0:
        _add_piece(piece, piece.direct, staging, values * outputs.scale, place, column)
    else:
        _add_piece(piece, piece.wide, staging, values, place, column)


@gluon.jit
def _step(outputs, rings, buffers, counts, grads, job, turn, scores, score_grad, config, consumer, masked):
    done, values, steps = counts
    words = mask_words(scores, job, job.h, turn // config.heads_per_job, consumer) if masked else None
    slot = ring.acquire(rings.step, steps)
    query, grad_out = tiles.at(rings.step.tiles.query, slot), tiles.at(rings.step.tiles.grad_out, slot)
    key = tiles.at(rings.key.tiles, ring.slot(rings.key, done))
    products = tiles.start_inner_products(tiles.rows_of(key, consumer), query)
    value = tiles.at(rings.value.tiles, ring.acquire(rings.value, values))
    grad_weights = tiles.start_inner_products(tiles.rows_of(value, consumer), grad_out)

    h, column, direct = ring.read_note(rings.step, steps, 3)
    place = Place(job.b, h, (job.line * CONSUMERS + consumer) * ROWS, column)
    products = warpgroup_mma_wait(len(value), deps=[products])
    weights = _weights(rings, slot, products, place, words, scores, config)
    grad_weights = warpgroup_mma_wait(0, deps=[grad_weights])
    grad_scores = weights * (grad_weights - _statistic(rings, slot, 1, config))
    if score_grad is not None:
        grad_scores = _through_mod(grad_scores, products, place, words, scores, score_grad)
    weights, grad_scores = weights.to(key[0].dtype), grad_scores.to(key[0].dtype)

    # Each consumer signals its half early and waits for the other's late, so that they need not run in step: one
    # computes weights while the other multiplies. Neither gets two steps ahead, hence two tiles and two barriers each.
    both = buffers.grad_scores.index(steps & 1)
    both.slice(consumer * ROWS, ROWS).store(grad_scores)
    fence_async_shared()
    ring.signal(2 * consumer + (steps & 1))
    grad_value = tiles.start_adding(grads[1], weights, grad_out)
    grad_key = tiles.start_adding(grads[0], grad_scores, query)
    ring.await_signal(2 * (1 - consumer) + (steps & 1))
    ring.release_if(rings.value, values, turn == job.count * config.heads_per_job - 1)
    started = _start_piece(outputs.pieces[consumer], both, key)
    finished = warpgroup_mma_wait(1, deps=grad_key + grad_value)
    ring.release(rings.step, steps)
    _add_started(outputs, outputs.pieces[consumer], buffers.staging, started, place, direct)
    for later in gl.static_range(consumer + CONSUMERS, len(outputs.pieces), CONSUMERS):
        started = _start_piece(outputs.pieces[later], both, key)
        _add_started(outputs, outputs.pieces[later], buffers.staging, started, place, direct)
    return finished[: len(grad_key)], finished[len(grad_key) :]


@gluon.jit
def _store(descriptors, staging, tile, factor: gl.constexpr, job, consumer: gl.constexpr):
    for part in gl.static_range(len(tile)):
        descriptor = descriptors[part]
        buffer = reinterpret(staging, descriptor.dtype, descriptor.block_type.shape, descriptor.layout)
        tiles.stage(buffer, tile[part] * factor)
        row = (job.line * CONSUMERS + consumer) * ROWS
        tma_store(descriptor, [job.b, job.h, row, tiles.first_column(descriptors.type, part)], buffer)


@gluon.jit
def _consumer(outputs, rings, buffers, scores, score_grad, config, consumer: gl.constexpr):
    done, values, steps = 0, 0, 0
    job = queue.receive(rings.key, done)
    while job.count != queue.STOP:
        grads = (tiles.zeros_like(outputs.grad_key), tiles.zeros_like(outputs.grad_value))
        for turn in tl.range(job.masked * config.heads_per_job, disable_licm=True):
            counts = (done, values, steps + turn)
            grads = _step(outputs, rings, buffers, counts, grads, job, turn, scores, score_grad, config, consumer, True)
        for turn in tl.range(job.masked * config.heads_per_job, job.count * config.heads_per_job, disable_licm=True):
            counts = (done, values, steps + turn)
            grads = _step(
                outputs, rings, buffers, counts, grads, job, turn, scores, score_grad, config, consumer, False
            )
        ring.release(rings.key, done)
        _store(outputs.grad_value, buffers.staging, grads[1], 1.0, job, consumer)
        _store(outputs.grad_key, buffers.staging, grads[0], outputs.scale, job, consumer)
        steps += job.count * config.heads_per_job
        values += (job.count > 0).to(gl.int32)
        done += 1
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
