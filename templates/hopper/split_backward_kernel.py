"""The backward for head dims at which dK and dV together exceed a consumer's registers.

A block holds 64 keys. One consumer computes the weights and dV. It hands the weights to the other, which computes the
gradient of the scores, dK and dQ.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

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
from flexind.templates.hopper.scores import Place, Scores, mask_words, start_products
from flexind.templates.hopper.tiles import ROWS
from flexind.templates.mods.triton import BoundMod
from flexind.templates.overlap import follow_previous_kernel
from flexind.templates.triton_compat import share_functions_with_workers


@gluon.jit
def _corner(job: Job, config: BackwardConfig) -> gl.tuple:
    return tiles.corner_of(job.b, job.h, job.line * ROWS, config.key_patches)


@gluon.jit
def _value_step(
    rings: Rings,
    handed: gl.shared_memory_descriptor,
    grad_value: gl.tuple,
    keys: gl.tensor,
    steps: gl.tensor,
    job: Job,
    number: gl.tensor,
    scores: Scores,
    score_grad: BoundMod,
    config: BackwardConfig,
) -> gl.tuple:
    words, masked = mask_words(scores, job, job.h, number, 0), number < job.masked
    slot = ring.acquire(rings.step, steps)
    query, grad_out = backward_steps.step_tiles(rings, slot)
    address = Address(*ring.read_note(rings.step, steps, 3))
    place = Place(job.b, address.h, job.line * ROWS, address.step * config.queries)
    started = start_products(scores, tiles.at(rings.key.tiles, ring.held_slot(rings.key, keys, steps)), query, place)
    products = warpgroup_mma_wait(0, deps=[started])
    weights = weigh(rings, slot, products, place, words, masked, scores, config)
    # A mod's gradient is linear in the incoming one, so the weights can go through it before that is known. The step's
    # ring has two slots, so the tile of two steps ago has been read.
    sloped = through_mod(weights, products, place, words, masked, scores, score_grad)
    handed.index(steps & 1).store(sloped.to(handed.dtype))
    ring.signal(steps & 1)
    grad_value = tiles.finish(tiles.start_adding(grad_value, weights.to(handed.dtype), grad_out, True), 0)
    ring.release(rings.step, steps, True)
    return grad_value


@gluon.jit
def _value_consumer(
    outputs: Outputs,
    rings: Rings,
    handed: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor,
    scores: Scores,
    score_grad: BoundMod,
    config: BackwardConfig,
) -> None:
    keys, steps = 0, 0
    job = queue.receive(rings.key, keys)
    while job.length != queue.STOP:
        grad_value, number = tiles.zeros_like(outputs.grad_value), 0
        for _turn in range(job.length * config.heads_per_job):
            grad_value = _value_step(rings, handed, grad_value, keys, steps, job, number, scores, score_grad, config)
            number, steps = backward_steps.next_place(job, number), steps + 1
        ring.release(rings.key, keys, True)
        tiles.store(outputs.grad_value, (staging,), grad_value, _corner(job, config))
        keys += 1
        job = queue.receive(rings.key, keys)
    tma.store_wait(0)


@gluon.jit
def _key_step(
    outputs: Outputs,
    rings: Rings,
    handed: gl.shared_memory_descriptor,
    transposer: gl.shared_memory_descriptor,
    grad_key: gl.tuple,
    key: gl.tuple,
    value: gl.tuple,
    keys: gl.tensor,
    steps: gl.tensor,
    config: BackwardConfig,
) -> gl.tuple:
    slot = ring.acquire(rings.step, steps)
    query, grad_out = backward_steps.step_tiles(rings, slot)
    started = tiles.start_inner_products(value, grad_out)
    address = Address(*ring.read_note(rings.step, steps, 3))
    ring.await_signal(steps & 1)
    weights = lanes.load_packed((handed.index(steps & 1),))[0]
    centred = warpgroup_mma_wait(0, deps=[started]) - statistic(rings, slot, DELTA, config)
    grad_scores = (lanes.widen(weights, handed.dtype) * centred).to(handed.dtype)
    transposer.store(grad_scores)
    grad_key = tiles.start_adding(grad_key, grad_scores, query, True)
    fence_async_shared()
    started = query_gradient.start(outputs.grad_query.pieces[0], transposer, key)
    grad_key = tiles.finish(grad_key, 1)
    ring.release(rings.step, steps, True)
    count: gl.constexpr = len(outputs.grad_query.pieces)
    for number in gl.static_range(count):
        earlier = started
        if number + 1 < count:
            started = query_gradient.start(outputs.grad_query.pieces[number + 1], transposer, key)
        share = warpgroup_mma_wait(1 if number + 1 < count else 0, deps=[earlier])
        query_gradient.add_from_registers(outputs.grad_query, outputs.grad_query.pieces[number], share, address)
        # The keys are there, but the wait is a branch. Without one, ptxas puts off the adds and runs out of registers.
        ring.acquire(rings.key, keys)
    return grad_key


@gluon.jit
def _key_consumer(
    outputs: Outputs,
    rings: Rings,
    handed: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor,
    config: BackwardConfig,
) -> None:
    keys, values, steps = 0, 0, 0
    job = queue.receive(rings.key, keys)
    while job.length != queue.STOP:
        grad_key = tiles.zeros_like(outputs.grad_key)
        ring.acquire(rings.value, values, job.length > 0)
        tma.store_wait(0)
        for _turn in range(job.length * config.heads_per_job):
            key = tiles.at(rings.key.tiles, ring.held_slot(rings.key, keys, steps))
            value = tiles.at(rings.value.tiles, ring.held_slot(rings.value, values, steps))
            grad_key = _key_step(
                outputs, rings, handed, staging.reshape([ROWS, ROWS]), grad_key, key, value, keys, steps, config
            )
            steps += 1
        ring.release(rings.key, keys, True)
        ring.arrive(rings.value, values, job.length > 0)
        for part in gl.static_range(len(grad_key)):
            tiles.store_part(outputs.grad_key, part, staging, grad_key[part] * outputs.scale, _corner(job, config), 0)
        keys, values = keys + 1, values + (job.length > 0).to(gl.int32)
        job = queue.receive(rings.key, keys)
    tma.store_wait(0)


@gluon.jit
def backward(
    inputs: Inputs, outputs: Outputs, jobs: Queue, scores: Scores, score_grad: BoundMod, config: BackwardConfig
) -> None:
    """Every part is 64 wide, so one tile stages any of them."""
    rings = backward_steps.make_rings(inputs, config, 1)
    handed = gl.allocate_shared_memory(inputs.key[0].dtype, [2, ROWS, ROWS], gl.NVMMASharedLayout(128, 16))
    first, second = tiles.one_buffer(outputs.grad_value[0]), tiles.one_buffer(outputs.grad_key[0])
    follow_previous_kernel()
    share_functions_with_workers()
    gl.warp_specialize(
        [
            (_value_consumer, (outputs, rings, handed, first, scores, score_grad, config)),
            (_key_consumer, (outputs, rings, handed, second, config)),
            (backward_steps.loader, (inputs, rings, jobs, scores.plan, config)),
        ],
        [4, 1],
        [240, 24],
    )
