"""The backward for 128 keys a block, 64 a consumer, with five products a step.

dK and dV stay in registers, and TMA adds each step's dQ to memory.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from flexind.templates.entry import Value
from flexind.templates.hopper import backward_steps, lanes, query_gradient, queue, ring, tiles
from flexind.templates.hopper.backward_steps import (
    DELTA,
    Address,
    Inputs,
    Outputs,
    Rings,
    statistic,
    through_mod,
    weigh,
)
from flexind.templates.hopper.config import BackwardConfig
from flexind.templates.hopper.queue import Job, Queue
from flexind.templates.hopper.scores import Place, Scores, add_to_table, mask_words, start_products
from flexind.templates.hopper.tiles import ROWS
from flexind.templates.mods.triton import BoundMod
from flexind.templates.overlap import follow_previous_kernel
from flexind.templates.triton_compat import share_functions_with_workers, thread_barrier

CONSUMERS = gl.constexpr(2)


class Buffers(NamedTuple):
    grad_scores: Value
    """Two tiles, used in turn, in which the consumers hand each other their halves."""
    staging: Value


class Counts(NamedTuple):
    """The slots that a consumer has passed in each ring."""

    key_slots: Value
    value_slots: Value
    steps: Value


@gluon.jit
def _send_last_piece(
    outputs: Outputs,
    staging: gl.shared_memory_descriptor,
    job: Job,
    address: Address,
    config: BackwardConfig,
    consumer: gl.constexpr,
) -> None:
    """The consumers take a step's pieces in turn."""
    count: gl.constexpr = len(outputs.grad_query)
    query_gradient.send(
        outputs.grad_query[count - 1 - (count - 1 - consumer) % CONSUMERS], staging, job.b, address, config
    )


@gluon.jit
def _start_weight_gradient(rings: Rings, counts: Counts, grad_out: gl.tuple, consumer: gl.constexpr) -> gl.tensor:
    ring.acquire(rings.value, counts.value_slots)
    value = tiles.at(rings.value.tiles, ring.held_slot(rings.value, counts.value_slots, counts.steps))
    return tiles.start_inner_products(tiles.rows_of(value, consumer), grad_out)


@gluon.jit
def _step(
    outputs: Outputs,
    rings: Rings,
    buffers: Buffers,
    counts: Counts,
    state: gl.tuple,
    job: Job,
    number: gl.tensor,
    is_last: gl.tensor,
    scores: Scores,
    score_grad: BoundMod,
    config: BackwardConfig,
    consumer: gl.constexpr,
    masked: gl.constexpr,
) -> gl.tuple:
    """`number` is the step's place in the job's line."""
    grad_key, grad_value, staged = state
    words = mask_words(scores, job, job.h, number, consumer) if masked else None
    slot = ring.acquire(rings.step, counts.steps)
    query, grad_out = backward_steps.step_tiles(rings, slot)
    key = tiles.at(rings.key.tiles, ring.held_slot(rings.key, counts.key_slots, counts.steps))
    dtype: gl.constexpr = key[0].dtype
    address = Address(*ring.read_note(rings.step, counts.steps, 3))
    place = Place(job.b, address.h, (job.line * CONSUMERS + consumer) * ROWS, address.step * config.queries)
    products = start_products(scores, tiles.rows_of(key, consumer), query, place)
    if not config.lean:
        grad_weights = _start_weight_gradient(rings, counts, grad_out, consumer)
    _send_last_piece(outputs, buffers.staging, job, staged, config, consumer)

    products = warpgroup_mma_wait(0 if config.lean else len(grad_out), deps=[products])
    weights = weigh(rings, slot, products, place, words, masked, scores, config)
    if config.lean:
        packed = lanes.pack(weights, dtype)
        grad_weights = _start_weight_gradient(rings, counts, grad_out, consumer)
        grad_value = tiles.start_adding(grad_value, lanes.unpack(packed, dtype), grad_out, True)
    grad_weights = warpgroup_mma_wait(len(grad_out) if config.lean else 0, deps=[grad_weights])
    grad_scores = (grad_weights - statistic(rings, slot, DELTA, config)) * (
        lanes.widen(packed, dtype) if config.lean else weights
    )
    add_to_table(scores, grad_scores, place)
    grad_scores = through_mod(grad_scores, products, place, words, masked, scores, score_grad).to(dtype)

    # Each consumer signals its half early and waits for the other's late, so that they need not run in step: one
    # computes weights while the other multiplies. Neither gets two steps ahead, hence two tiles and two barriers each.
    both = buffers.grad_scores.index(counts.steps & 1)
    both.slice(consumer * ROWS, ROWS).store(grad_scores)
    if not config.lean:
        grad_value = tiles.start_adding(grad_value, weights.to(dtype), grad_out, True)
    if config.lean:
        grad_key = tiles.start_adding(grad_key, grad_scores, query, True)
    fence_async_shared()
    ring.signal(2 * consumer + (counts.steps & 1))
    tma.store_wait(0)
    ring.await_signal(2 * (1 - consumer) + (counts.steps & 1))
    ring.arrive(rings.value, counts.value_slots, is_last)
    if config.lean:
        grad_value, grad_key = tiles.finish(grad_value, len(query)), tiles.finish(grad_key, 0)
    started = query_gradient.start(outputs.grad_query[consumer].piece, both, key)
    if not config.lean:
        grad_key = tiles.start_adding(grad_key, grad_scores, query, True)
    share = warpgroup_mma_wait(0 if config.lean else len(query), deps=[started])
    query_gradient.stage(outputs.grad_query[consumer], buffers.staging, share, address, outputs.scale)
    finished = warpgroup_mma_wait(0, deps=grad_key + grad_value)
    ring.release(rings.step, counts.steps, True)
    for later in gl.static_range(consumer + CONSUMERS, len(outputs.grad_query), CONSUMERS):
        _another_piece(outputs, later, buffers.staging, both, key, job, address, config)
    return finished[: len(grad_key)], finished[len(grad_key) :], address


@gluon.jit
def _line(
    outputs: Outputs,
    rings: Rings,
    buffers: Buffers,
    before: Counts,
    state: gl.tuple,
    job: Job,
    end: gl.tensor,
    scores: Scores,
    score_grad: BoundMod,
    config: BackwardConfig,
    consumer: gl.constexpr,
) -> gl.tuple:
    """One head's steps. The job's last step is the one before `end`."""
    for masked in gl.static_range(1, -1, -1):
        # Addresses that are hoisted out of the loop spill.
        for number in tl.range(0 if masked else job.masked, job.masked if masked else job.length, disable_licm=True):
            counts = Counts(before.key_slots, before.value_slots, before.steps + number)
            last = counts.steps == end - 1
            state = _step(
                outputs, rings, buffers, counts, state, job, number, last, scores, score_grad, config, consumer, masked
            )
    return state


@gluon.jit
def _another_piece(
    outputs: Outputs,
    number: gl.constexpr,
    staging: gl.shared_memory_descriptor,
    grad_scores: gl.shared_memory_descriptor,
    key: gl.tuple,
    job: Job,
    address: Address,
    config: BackwardConfig,
) -> None:
    started = query_gradient.start(outputs.grad_query[number].piece, grad_scores, key)
    query_gradient.send(outputs.grad_query[number - CONSUMERS], staging, job.b, address, config)
    share = warpgroup_mma_wait(0, deps=[started])
    tma.store_wait(0)
    thread_barrier()
    query_gradient.stage(outputs.grad_query[number], staging, share, address, outputs.scale)


@gluon.jit
def _store(
    descriptors: gl.tuple,
    staging: gl.shared_memory_descriptor,
    tile: gl.tuple,
    factor: gl.constexpr,
    corner: gl.tuple,
) -> None:
    for part in gl.static_range(len(tile)):
        buffer = query_gradient.buffer_for(descriptors[part], staging)
        tiles.store_part(descriptors, part, buffer, tile[part] * factor, corner, 0)


@gluon.jit
def _consumer(
    outputs: Outputs,
    rings: Rings,
    buffers: Buffers,
    scores: Scores,
    score_grad: BoundMod,
    config: BackwardConfig,
    consumer: gl.constexpr,
) -> None:
    keys, values, steps = 0, 0, 0
    job = queue.receive(rings.key, keys)
    while job.length != queue.STOP:
        nothing = Address(0, 0, query_gradient.NOWHERE)
        state = (tiles.zeros_like(outputs.grad_key), tiles.zeros_like(outputs.grad_value), nothing)
        end = steps + job.length * config.heads_per_job
        for _head in range(config.heads_per_job):
            counts = Counts(keys, values, steps)
            state = _line(outputs, rings, buffers, counts, state, job, end, scores, score_grad, config, consumer)
            steps += job.length
        ring.release(rings.key, keys, True)
        _send_last_piece(outputs, buffers.staging, job, state[2], config, consumer)
        corner = tiles.corner_of(job.b, job.h, (job.line * CONSUMERS + consumer) * ROWS, config.key_patches)
        _store(outputs.grad_value, buffers.staging, state[1], 1.0, corner)
        _store(outputs.grad_key, buffers.staging, state[0], outputs.scale, corner)
        keys, values = keys + 1, values + (job.length > 0).to(gl.int32)
        job = queue.receive(rings.key, keys)
    tma.store_wait(0)


@gluon.jit
def backward(
    inputs: Inputs, outputs: Outputs, jobs: Queue, scores: Scores, score_grad: BoundMod, config: BackwardConfig
) -> None:
    rings = backward_steps.make_rings(inputs, config, CONSUMERS)
    dtype: gl.constexpr = inputs.key[0].dtype
    both = gl.allocate_shared_memory(dtype, [2, config.keys, config.queries], gl.NVMMASharedLayout(128, 16))
    first = Buffers(both, gl.allocate_shared_memory(gl.float32, [ROWS, ROWS], gl.NVMMASharedLayout(128, 32)))
    second = Buffers(both, gl.allocate_shared_memory(gl.float32, [ROWS, ROWS], gl.NVMMASharedLayout(128, 32)))
    follow_previous_kernel()
    share_functions_with_workers()
    gl.warp_specialize(
        [
            (_consumer, (outputs, rings, first, scores, score_grad, config, 0)),
            (_consumer, (outputs, rings, second, scores, score_grad, config, 1)),
            (backward_steps.loader, (inputs, rings, jobs, scores.plan, config)),
        ],
        [4, 1],
        [240, 24],
    )
