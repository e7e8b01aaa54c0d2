"""Tiles for Hopper's 227 KB of shared memory and its 240 registers a consumer thread."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from flexind.templates.mods import fold
from flexind.templates.plan import Tiling, patches, varies
from flexind.templates.plan.estimate import middle_line, short_span
from flexind.templates.plan.patches import Patches
from flexind.templates.problem import Problem, Unsupported

ROWS = 64
_PARTS = {32: (32,), 48: (32, 16), 64: (64,), 80: (64, 16), 96: (64, 32), 128: (128,), 192: (128, 64), 256: (128, 128)}
_TILE_BYTES = 224 * 1024
"""The other 3 KB hold barriers, notes and statistics."""
_MOST_SHORT_STEPS = 3
_SPARE_BYTES = 8 * 1024
_TILE_REGISTERS = 208
"""The others hold addresses and counters."""


class ForwardConfig(NamedTuple):
    consumers: int
    keys: int
    qk_parts: tuple[int, ...]
    v_parts: tuple[int, ...]
    stages: int
    query_stages: int
    output_buffers: int
    query_in_registers: bool
    take_turns: bool
    """Consumers start their products in a fixed order, so that their softmaxes do not compete."""
    masked_loop: bool
    """Whether long runs of masked steps get a loop of their own, which takes a second to compile."""
    query_patches: Patches | None = None
    key_patches: Patches | None = None


class ShortConfig(NamedTuple):
    """Of the forward for lines of a few steps."""

    keys: int
    qk_parts: tuple[int, ...]
    v_parts: tuple[int, ...]
    steps: int
    """In a round."""
    query_stages: int
    heads_per_job: int
    """Query heads that have one plan and one KV head."""


class BackwardConfig(NamedTuple):
    keys: int
    """128, or 64 for the kernel that splits dK from dV."""
    queries: int
    qk_parts: tuple[int, ...]
    v_parts: tuple[int, ...]
    stages: int
    key_stages: int
    value_stages: int
    heads_per_job: int
    """The query heads whose dK and dV add up in one block's registers."""
    statistics: int
    """The numbers that each query brings: 2, or 3 where its log-sum-exp may be too coarse and is split."""
    lean: bool = False
    """The weights are rounded before their gradient is computed, which frees a third of the tiles' registers."""
    query_patches: Patches | None = None
    key_patches: Patches | None = None


def _parts(dim: int) -> tuple[int, ...]:
    for width, parts in _PARTS.items():
        if dim <= width:
            return parts
    raise Unsupported(f"head dims go up to {max(_PARTS)}, and one is {dim}")


def _step(block: int | None, largest: int, name: str) -> int:
    """A tile lies within a block: a product would turn a NaN in an unlisted neighbour into a NaN result."""
    for step in (largest, ROWS):
        if block is None or block % step == 0:
            return step
    raise Unsupported(f"the BlockMask's {name} block is {block}, which is no multiple of {ROWS}")


def forward_config(problem: Problem, consumers: int | None = None) -> ForwardConfig:
    qk_parts, v_parts = _parts(problem.qk_dim), _parts(problem.v_dim)
    qk, v = sum(qk_parts), sum(v_parts)
    keys = _step(problem.blocks[1], 128 if v <= 128 and qk <= 192 else 64, "key")
    line = middle_line(problem)
    consumers = consumers or (3 if _fits_three(problem) and line.full >= 12 and _fills_three(problem) else 2)
    if qk > 128 and v == 128:
        v_parts = (64, 64)
    output_buffers = 1 if len(set(v_parts)) == 1 else len(v_parts)
    query_bytes, step_bytes = 2 * consumers * ROWS * qk, 2 * keys * (qk + v)
    free = _TILE_BYTES - 2 * consumers * ROWS * sum(v_parts[:output_buffers]) - query_bytes
    query_stages = 2 if free >= query_bytes + 2 * step_bytes else 1
    tiling = Tiling(consumers * ROWS, keys, holds_keys=False)
    query_patches, key_patches = patches.choose(problem, tiling) if consumers == 2 else (None, None)
    return ForwardConfig(
        consumers=consumers,
        keys=keys,
        qk_parts=qk_parts,
        v_parts=v_parts,
        stages=min(4, (free - (query_stages - 1) * query_bytes) // step_bytes),
        query_stages=query_stages,
        output_buffers=output_buffers,
        query_in_registers=consumers == 2 and qk <= 128 and v <= 128,
        take_turns=qk > 128,
        masked_loop=line.undecided > 4 or key_patches is not None,
        query_patches=query_patches,
        key_patches=key_patches,
    )


def short_config(problem: Problem) -> ShortConfig | None:
    """None unless every line fits a round. Three blocks then fit a multiprocessor."""
    if max(problem.qk_dim, problem.v_dim) > ROWS or problem.score_mod is not None or problem.batch_invariant:
        return None
    if (steps := short_span(problem, ROWS, _MOST_SHORT_STEPS)) is None:
        return None
    keys, heads = _step(problem.blocks[1], ROWS, "key"), _heads_per_job(problem, ROWS, holds_keys=False)
    if heads == 1 and steps == 2:  # That is one step of the persistent kernel.
        return None
    return ShortConfig(keys, _parts(problem.qk_dim), _parts(problem.v_dim), steps, min(heads, 2), heads)


def _fits_three(problem: Problem) -> bool:
    """Three consumers hide the softmax better where the products are short, but have 160 registers each."""
    return max(problem.qk_dim, problem.v_dim) <= 64 and problem.score_mod is None


def _fills_three(problem: Problem) -> bool:
    hint = problem.sizes.hint
    jobs = hint(problem.batch) * hint(problem.heads) * hint(problem.q_len) // (3 * ROWS)
    return not problem.batch_invariant and hint(problem.q_len) >= 2048 and jobs >= 4 * problem.device.multiprocessors


def forward_alternatives(problem: Problem) -> Iterator[ForwardConfig]:
    config = forward_config(problem)
    yield config
    yield config._replace(take_turns=not config.take_turns)
    if _fits_three(problem):
        yield forward_config(problem, 5 - config.consumers)


def _splits_lse(problem: Problem) -> bool:
    """Whether a row's log-sum-exp may be too coarse for the backward."""
    return fold.may_be_huge(problem) and fold.exponent(problem.score_mod, problem.scale, "q", linear=False).unbounded


def backward_config(problem: Problem, scatters: bool = False) -> BackwardConfig:
    qk_parts, v_parts = (_parts(max(dim, ROWS)) for dim in (problem.qk_dim, problem.v_dim))
    qk, v = sum(qk_parts), sum(v_parts)
    q_block, kv_block = problem.blocks
    keys = _step(kv_block, 128 if qk + v <= 320 else 64, "key")
    queries = _step(q_block, 128 if keys == 128 and qk + v <= 128 else 64, "query")
    heads_per_job, statistics = _heads_per_job(problem, keys, holds_keys=True), 3 if _splits_lse(problem) else 2
    cuts = patches.choose(problem, Tiling(keys, queries, holds_keys=True))
    if keys == ROWS:
        qk_parts, v_parts = ((ROWS,) * -(-dim // ROWS) for dim in (qk, v))
        stages = 2 if qk + v <= 256 else 1
        return BackwardConfig(
            keys, queries, qk_parts, v_parts, 2, stages, stages, heads_per_job, statistics, False, *cuts
        )
    key_bytes, value_bytes = 2 * keys * qk, 2 * keys * v
    free = _TILE_BYTES - key_bytes - value_bytes - 4 * queries * (qk + v + keys) - 8 * ROWS * ROWS
    if scatters or statistics * queries > 256:
        free -= _SPARE_BYTES
    if free < 0:
        raise Unsupported("at these head dims, no shared memory is left to sum the gradients of captured tensors")
    key_stages = 2 if free >= key_bytes else 1
    value_stages = 2 if free >= key_bytes + value_bytes else 1
    lean = scatters or (qk + v) // 2 + queries + queries // 8 > _TILE_REGISTERS
    return BackwardConfig(
        keys, queries, qk_parts, v_parts, 2, key_stages, value_stages, heads_per_job, statistics, lean, *cuts
    )


def backward_alternatives(problem: Problem, scatters: bool) -> Iterator[BackwardConfig]:
    config = backward_config(problem, scatters)
    return (config._replace(heads_per_job=heads) for heads in _shares_of_a_group(problem, holds_keys=True)[:4])


def _shares_of_a_group(problem: Problem, *, holds_keys: bool) -> list[int]:
    """The heads of a job have one plan."""
    most = 1 if varies(problem, "h", holds_keys=holds_keys) else problem.group
    return [heads for heads in range(1, most + 1) if problem.group % heads == 0]


def _heads_per_job(problem: Problem, held: int, *, holds_keys: bool) -> int:
    """As many as leave each multiprocessor enough jobs to even out. Masks that vary by batch entry need more."""
    hint = problem.sizes.hint
    jobs = hint(problem.batch) * hint(problem.heads) * -(-hint(problem.kv_len if holds_keys else problem.q_len) // held)
    wanted = (12 if varies(problem, "b", holds_keys=holds_keys) else 6) * problem.device.multiprocessors
    shares = _shares_of_a_group(problem, holds_keys=holds_keys)
    return max(heads for heads in shares if heads == 1 or jobs // heads >= wanted)
