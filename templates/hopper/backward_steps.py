"""What both backward kernels share: their inputs, their loader, and the weights of a step.

A block holds a tile of keys and steps through their queries. Tiles of scores are transposed: a row is a key.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flexind.templates.entry import Value
from flexind.templates.hopper import lanes, queue, ring, tiles
from flexind.templates.hopper.config import BackwardConfig
from flexind.templates.hopper.queue import Job, Queue
from flexind.templates.hopper.ring import Ring
from flexind.templates.hopper.rows import LOG2_E
from flexind.templates.hopper.scores import Place, Scores, indices, modify
from flexind.templates.mods.triton import BoundMod
from flexind.templates.plan.layout import Plan
from flexind.templates.triton_compat import tma_load

_LSE, DELTA, _PEAK = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


class Inputs(NamedTuple):
    query: Value
    key: Value
    value: Value
    grad_out: Value
    statistics: Value
    """For each step of each head: the log-sum-exp of its queries, then their delta, then perhaps their peak."""
    wide_rows: Value
    """For each step of each head: where its dQ is added up."""
    group: Value


class Outputs(NamedTuple):
    grad_query: Value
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


class Address(NamedTuple):
    """The note of a step."""

    h: Value
    step: Value
    wide_row: Value
    """The step's place in the fp32 buffer for dQ, or DIRECT."""


@gluon.jit
def make_rings(inputs: Inputs, config: BackwardConfig, value_readers: gl.constexpr) -> Rings:
    step_tiles = StepTiles(
        tiles.allocate(inputs.query, config.stages),
        tiles.allocate(inputs.grad_out, config.stages),
        gl.allocate_shared_memory(
            gl.float32, [config.statistics * config.stages, config.queries], inputs.statistics.layout
        ),
    )
    return Rings(
        ring.make(tiles.allocate(inputs.key, config.key_stages), config.key_stages, 2),
        ring.make(tiles.allocate(inputs.value, config.value_stages), config.value_stages, value_readers),
        ring.make(step_tiles, config.stages, 2),
    )


@gluon.jit
def _load_held(
    descriptors: gl.tuple,
    target: Ring,
    done: gl.tensor,
    job: Job,
    kv_head: gl.tensor,
    config: BackwardConfig,
    note: gl.tuple = None,
) -> None:
    barrier = ring.claim(target, done, tiles.nbytes(descriptors.type), note)
    corner = tiles.corner_of(job.b, kv_head, job.line * config.keys, config.key_patches)
    tiles.load(descriptors, target.tiles, ring.slot(target, done), barrier, corner)


@gluon.jit
def _load_step(
    inputs: Inputs,
    target: Ring,
    steps: gl.tensor,
    jobs: Queue,
    plan: Plan,
    job: Job,
    step: gl.tensor,
    h: gl.tensor,
    config: BackwardConfig,
) -> None:
    number = (job.b * jobs.heads * config.heads_per_job + h) * plan.line_steps + step
    nbytes: gl.constexpr = tiles.nbytes((inputs.query + inputs.grad_out).type) + 4 * config.statistics * config.queries
    corner, slot = tiles.corner_of(job.b, h, step * config.queries, config.query_patches), ring.slot(target, steps)
    barrier = ring.claim(target, steps, nbytes, Address(h, step, gl.load(inputs.wide_rows + number)))
    tiles.load(inputs.query, target.tiles.query, slot, barrier, corner)
    tiles.load(inputs.grad_out, target.tiles.grad_out, slot, barrier, corner)
    for kind in gl.static_range(config.statistics):
        buffer = target.tiles.statistics.index(config.statistics * slot + kind)
        tma_load(inputs.statistics, [(config.statistics * number + kind) * config.queries], barrier, buffer)


@gluon.jit
def next_place(job: Job, place: gl.tensor) -> gl.tensor:
    """A job goes through its line once for each of its heads."""
    return gl.where(place + 1 < job.length, place + 1, 0)


@gluon.jit
def loader(inputs: Inputs, rings: Rings, jobs: Queue, plan: Plan, config: BackwardConfig) -> None:
    """The values come after the first step, because their slot is the last to be freed. An empty line has none."""
    ticket, done, values, steps = gl.program_id(0), 0, 0, 0
    width = queue.bunch(jobs, plan)
    while ticket < jobs.pairs * plan.lines:
        job, step = queue.job_at(jobs, plan, width, ticket)
        h, place, turns = job.h * config.heads_per_job, 0, job.length * config.heads_per_job
        kv_head = h // inputs.group
        _load_held(inputs.key, rings.key, done, job, kv_head, config, job)
        drawn = queue.draw(jobs, plan) if turns == 0 else 0
        for turn in range(turns):
            place = next_place(job, place)
            following = queue.step_at(plan, job, place)
            drawn = queue.draw_near_end(jobs, plan, turn, turns, drawn)
            _load_step(inputs, rings.step, steps, jobs, plan, job, step, h, config)
            if turn == 0:
                _load_held(inputs.value, rings.value, values, job, kv_head, config)
                values += 1
            step, h, steps = following, h + (place == 0).to(gl.int32), steps + 1
        ticket, done = queue.ticket_of(drawn), done + 1
    queue.stop(rings.key, done)


@gluon.jit
def step_tiles(rings: Rings, slot: gl.tensor) -> gl.tuple:
    return tiles.at(rings.step.tiles.query, slot), tiles.at(rings.step.tiles.grad_out, slot)


@gluon.jit
def statistic(rings: Rings, slot: gl.tensor, kind: gl.constexpr, config: BackwardConfig) -> gl.tensor:
    layout: gl.constexpr = gl.SliceLayout(0, tiles.accumulator_layout(config.queries))
    return rings.step.tiles.statistics.index(config.statistics * slot + kind).load(layout)[None, :]


@gluon.jit
def weigh(
    rings: Rings,
    slot: gl.tensor,
    products: gl.tensor,
    place: Place,
    words: gl.tensor,
    masked: gl.tensor,
    scores: Scores,
    config: BackwardConfig,
) -> gl.tensor:
    values, offset = modify(scores, products, place, words)
    if config.statistics > _PEAK:
        # The peak is a rounded score. An explicit rounding mode keeps this product out of a fused multiply-add.
        if scores.factor != LOG2_E:
            factor: gl.constexpr = scores.factor / LOG2_E
            values = gl.inline_asm_elementwise(
                "mul.rn.f32 $0, $1, $2;", "=f,f,f", [values, factor], gl.float32, True, 1
            )
        exponents = (values - statistic(rings, slot, _PEAK, config)) * LOG2_E - statistic(rings, slot, _LSE, config)
    else:
        exponents = values * scores.factor - statistic(rings, slot, _LSE, config)
    if scores.linear is not None:
        exponents += lanes.spread(offset, products.shape[1])
    weights = gl.exp2(exponents)
    if masked:
        weights = lanes.mask(weights, words, 0.0)
    return weights


@gluon.jit
def through_mod(
    grads: gl.tensor,
    products: gl.tensor,
    place: Place,
    words: gl.tensor,
    masked: gl.tensor,
    scores: Scores,
    score_grad: BoundMod,
) -> gl.tensor:
    """From the gradient of the modified scores to that of the scores."""
    if score_grad is not None:
        q, kv = indices(scores.rule, place)
        live = lanes.kept(words, grads.shape[1])
        result = score_grad.function(products, place.b, place.h, q, kv, grads, live, score_grad.captures)[0]
        grads = gl.broadcast(result, grads)[0]
        if masked:
            grads = lanes.mask(grads, words, 0.0)
    return grads
