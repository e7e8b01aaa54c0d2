"""The forward for lines of a few steps, where a job is over before a pipeline would have filled.

A block is one warpgroup that loads its own tiles and does one thing at a time. Several blocks share a multiprocessor
and its instruction cache, and fill each other's waits. Keys that fit the ring are loaded once for all of a job's heads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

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


@gluon.jit
def _column(scores: Scores, job: Job, place: gl.tensor, config: ShortConfig) -> gl.tensor:
    return queue.step_at(scores.plan, job, place) * config.keys


@gluon.jit
def _load_queries(inputs: Inputs, queries: Ring, job: Job, head: gl.tensor, config: ShortConfig) -> None:
    barrier = ring.expect(queries, head, tiles.nbytes(inputs.query.type))
    h = job.h * config.heads_per_job + head
    tiles.load(inputs.query, queries.tiles, ring.slot(queries, head), barrier, job.b, h, job.line * ROWS)


@gluon.jit
def _load_step(inputs: Inputs, steps: Ring, count: gl.tensor, job: Job, kv_head: gl.tensor, column: gl.tensor) -> None:
    barrier = ring.expect(steps, count, tiles.nbytes((inputs.key + inputs.value).type))
    tiles.load(inputs.key, steps.tiles[0], ring.slot(steps, count), barrier, job.b, kv_head, column)
    tiles.load(inputs.value, steps.tiles[1], ring.slot(steps, count), barrier, job.b, kv_head, column)


@gluon.jit
def _step(
    outputs: Outputs,
    query: gl.tuple,
    steps: Ring,
    count: gl.tensor,
    job: Job,
    h: gl.tensor,
    number: gl.tensor,
    state: Softmax,
    out: gl.tuple,
    scores: Scores,
    config: ShortConfig,
) -> gl.tuple:
    dtype: gl.constexpr = outputs.out[0].dtype
    words = mask_words(scores, job, h, number, 0)
    place = Place(job.b, h, job.line * ROWS, _column(scores, job, number, config) if scores.positional else 0)
    slot = ring.acquire(steps, count)
    products = warpgroup_mma_wait(0, deps=[start_products(scores, query, tiles.at(steps.tiles[0], slot), place)])
    values, offset = modify(scores, products, place, words)
    if number < job.masked:
        values = lanes.mask(values, words, float("-inf"))
    state, out = softmax.advance(state, out, scores, values, offset, number == 0, dtype, outputs.max_log2 is not None)
    adding = tiles.start_adding(out, lanes.unpack(state.weights, dtype), tiles.at(steps.tiles[1], slot), number > 0)
    return state, tiles.finish(adding, 0)


@gluon.jit
def forward(inputs: Inputs, outputs: Outputs, jobs: Queue, scores: Scores, config: ShortConfig) -> None:
    queries = ring.make(tiles.allocate(inputs.query, config.query_stages), config.query_stages, 1)
    held = (tiles.allocate(inputs.key, config.stages), tiles.allocate(inputs.value, config.stages))
    steps = ring.make(held, config.stages, 1)
    buffers = forward_ends.output_buffers(outputs.out, len(outputs.out))
    follow_previous_kernel()
    job, _ = queue.job_at(jobs, scores.plan, jobs.heads, gl.program_id(0))
    thread_barrier()
    for head in gl.static_range(config.query_stages):
        _load_queries(inputs, queries, job, job.h * 0 + head, config)
    stays = job.length <= config.stages
    loads, loaded = gl.where(stays, job.length, job.length * config.heads_per_job), 0
    for head in range(config.heads_per_job):
        h = job.h * config.heads_per_job + head
        state, out = softmax.nothing(config.keys, outputs.out[0].dtype), tiles.zeros_like(outputs.out)
        for number in range(job.length):
            count = gl.where(stays, number, head * job.length + number)
            while loaded < gl.minimum(count + config.stages, loads):
                thread_barrier()
                column = _column(scores, job, loaded % job.length, config)
                _load_step(inputs, steps, loaded, job, job.h // jobs.sharing, column)
                loaded += 1
            query = tiles.at(queries.tiles, ring.acquire(queries, head))
            state, out = _step(outputs, query, steps, count, job, h, number, state, out, scores, config)
        ring.acquire(queries, head)
        forward_ends.store(outputs, buffers, out, state, Place(job.b, h, job.line * ROWS, 0), scores)
        if head + config.query_stages < config.heads_per_job:
            _load_queries(inputs, queries, job, head + config.query_stages, config)
    tma.store_wait(0)
