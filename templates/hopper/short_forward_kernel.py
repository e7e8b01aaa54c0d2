"""The forward for lines of a few steps, where a job is over before a pipeline would have filled.

A block is one warpgroup. It loads its own tiles, and takes a round of several steps through one softmax. Blocks share a
multiprocessor and fill each other's waits. A line of one round is loaded once for all of the job's heads.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from flexind.templates.entry import Value
from flexind.templates.hopper import forward_ends, lanes, queue, ring, softmax, tiles
from flexind.templates.hopper.config import ShortConfig
from flexind.templates.hopper.forward_ends import Inputs, Outputs
from flexind.templates.hopper.queue import Job, Queue
from flexind.templates.hopper.ring import Ring
from flexind.templates.hopper.scores import Place, Scores, mask_words, modify, start_products
from flexind.templates.hopper.softmax import Softmax
from flexind.templates.hopper.tiles import ROWS
from flexind.templates.overlap import follow_previous_kernel
from flexind.templates.triton_compat import thread_barrier


class Round(NamedTuple):
    """Steps past the end of the line are tiles of zeros, and wholly masked."""

    first: Value
    """The place of its first step."""
    columns: Value
    words: Value


@gluon.jit
def _load_queries(inputs: Inputs, queries: Ring, job: Job, head: gl.tensor, config: ShortConfig) -> None:
    barrier = ring.expect(queries, head, tiles.nbytes(inputs.query.type))
    h = job.h * config.heads_per_job + head
    tiles.load(inputs.query, queries.tiles, ring.slot(queries, head), barrier, (job.b, h, job.line * ROWS))


@gluon.jit
def _load_round(
    inputs: Inputs,
    held: Ring,
    rounds: gl.tensor,
    job: Job,
    first: gl.tensor,
    jobs: Queue,
    scores: Scores,
    config: ShortConfig,
    size: gl.constexpr,
) -> Round:
    columns: gl.tuple = ()
    for part in gl.static_range(size):
        columns += (queue.step_at(scores.plan, job, first + part) * config.keys,)
    thread_barrier()
    barrier = ring.expect(held, rounds, size * tiles.nbytes((inputs.key + inputs.value).type))
    for part in gl.static_range(size):
        column = gl.where(first + part < job.length, columns[part], scores.plan.line_steps * config.keys)
        tiles.load(inputs.key, held.tiles[0], part, barrier, (job.b, job.h // jobs.sharing, column))
        tiles.load(inputs.value, held.tiles[1], part, barrier, (job.b, job.h // jobs.sharing, column))
    words: gl.tuple = ()
    for part in gl.static_range(size):
        words += (mask_words(scores, job, job.h * config.heads_per_job, first + part, 0),)
    ring.acquire(held, rounds)
    return Round(first, columns, words)


@gluon.jit
def _attend(
    query: gl.tuple,
    held: Ring,
    steps: Round,
    job: Job,
    h: gl.tensor,
    state: Softmax,
    out: gl.tuple,
    scores: Scores,
    config: ShortConfig,
) -> gl.tuple:
    dtype: gl.constexpr = query[0].dtype
    size: gl.constexpr = len(steps.words)
    slot = ring.held_slot(held, h, h * job.length)
    places: gl.tuple = ()
    started: gl.tuple = ()
    for part in gl.static_range(size):
        places += (Place(job.b, h, job.line * ROWS, steps.columns[part]),)
        started += (start_products(scores, query, tiles.at(held.tiles[0], slot + part), places[part]),)
    modified: gl.tuple = ()
    for part in gl.static_range(size):
        products = warpgroup_mma_wait((size - 1 - part) * len(query), deps=[started[part]])
        values, offset = modify(scores, products, places[part], steps.words[part])
        if (steps.first + part < job.masked) | (steps.first + part >= job.length):
            values = lanes.mask(values, steps.words[part], float("-inf"))
        modified += ((values, offset),)
    state, out = softmax.cover(state, out, scores, modified, steps.first == 0)
    for part in gl.static_range(size):
        state = softmax.weigh_under_shift(state, scores, *modified[part], dtype)
        adds = True if part > 0 else steps.first > 0
        out = tiles.start_adding(out, lanes.unpack(state.weights, dtype), tiles.at(held.tiles[1], slot + part), adds)
    return state, tiles.finish(out, 0)


@gluon.jit
def _heads(
    inputs: Inputs,
    outputs: Outputs,
    rings: gl.tuple,
    buffers: gl.tuple,
    job: Job,
    jobs: Queue,
    scores: Scores,
    config: ShortConfig,
    stays: gl.constexpr,
) -> None:
    """A line that is longer than the config foresaw does not stay. It goes a step a round, slowly."""
    queries, held, zero = rings[0], rings[1], job.h * 0
    if stays:
        line = _load_round(inputs, held, zero, job, 0, jobs, scores, config, config.steps)
    for head in range(config.heads_per_job):
        h = job.h * config.heads_per_job + head
        query = tiles.at(queries.tiles, ring.acquire(queries, head))
        state, out = softmax.nothing(config.keys, outputs.out[0].dtype), tiles.zeros_like(outputs.out)
        if stays:
            state, out = _attend(query, held, line, job, h, state, out, scores, config)
        else:
            for place in range(job.length):
                step = _load_round(inputs, held, head * job.length + place, job, place, jobs, scores, config, 1)
                state, out = _attend(query, held, step, job, h, state, out, scores, config)
        forward_ends.store(outputs, buffers, out, state, Place(job.b, h, job.line * ROWS, 0), scores, None)
        if head + config.query_stages < config.heads_per_job:
            _load_queries(inputs, queries, job, head + config.query_stages, config)


@gluon.jit
def forward(inputs: Inputs, outputs: Outputs, jobs: Queue, scores: Scores, config: ShortConfig) -> None:
    queries = ring.make_own(tiles.allocate(inputs.query, config.query_stages), config.query_stages)
    held = ring.make_own((tiles.allocate(inputs.key, config.steps), tiles.allocate(inputs.value, config.steps)), 1)
    buffers = forward_ends.output_buffers(outputs.out, len(outputs.out))
    follow_previous_kernel()
    job, _ = queue.job_at(jobs, scores.plan, jobs.heads, gl.program_id(0))
    thread_barrier()
    for head in gl.static_range(config.query_stages):
        _load_queries(inputs, queries, job, job.h * 0 + head, config)
    if job.length <= config.steps:
        _heads(inputs, outputs, (queries, held), buffers, job, jobs, scores, config, True)
    else:
        _heads(inputs, outputs, (queries, held), buffers, job, jobs, scores, config, False)
    tma.store_wait(0)
