"""Tiles for Hopper's 227 KB of shared memory and its 240 registers a consumer thread."""

from __future__ import annotations

from typing import NamedTuple

from flexind.templates.problem import Problem, Unsupported

ROWS = 64
_PARTS = {32: (32,), 48: (32, 16), 64: (64,), 80: (64, 16), 96: (64, 32), 128: (128,), 192: (128, 64), 256: (128, 128)}
_TILE_BYTES = 224 * 1024
"""The other 3 KB hold barriers, notes and statistics."""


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


class BackwardConfig(NamedTuple):
    queries: int
    qk_parts: tuple[int, ...]
    v_parts: tuple[int, ...]
    stages: int
    key_stages: int
    value_stages: int
    registers: int
    heads_per_job: int
    """The query heads whose dK and dV add up in one block's registers."""
    key_last: bool = True
    late_fence: bool = True
    licm: bool = True


def _parts(dim: int) -> tuple[int, ...]:
    for width, parts in _PARTS.items():
        if dim <= width:
            return parts
    raise Unsupported(f"head dims go up to {max(_PARTS)}, and one is {dim}")


def _step(block: int | None, largest: int, name: str) -> int:
    """A step lies within a block: a product would turn a NaN in an unlisted neighbour into a NaN result."""
    for step in (largest, ROWS):
        if block is None or block % step == 0:
            return step
    raise Unsupported(f"the BlockMask's {name} block is {block}, which is no multiple of {ROWS}")


def forward_config(problem: Problem) -> ForwardConfig:
    qk_parts, v_parts = _parts(problem.qk_dim), _parts(problem.v_dim)
    qk, v = sum(qk_parts), sum(v_parts)
    keys = _step(problem.sparsity and problem.sparsity.kv_block, 128 if v <= 128 and qk <= 192 else 64, "key")
    consumers = 2
    if qk > 128 and v == 128:
        v_parts = (64, 64)
    output_buffers = len(v_parts) if qk + v <= 256 else 1
    query_bytes, step_bytes = 2 * consumers * ROWS * qk, 2 * keys * (qk + v)
    free = _TILE_BYTES - 2 * consumers * ROWS * sum(v_parts[:output_buffers]) - query_bytes
    in_registers = qk <= 128 and v <= 128
    query_stages = 2 if free >= query_bytes + 2 * step_bytes else 1
    stages = min(4, (free - (query_stages - 1) * query_bytes) // step_bytes)
    return ForwardConfig(consumers, keys, qk_parts, v_parts, stages, query_stages, output_buffers, in_registers, v > 128)


def backward_config(problem: Problem, mask_varies_by_head: bool) -> BackwardConfig:
    qk_parts, v_parts = (_parts(max(dim, 64)) for dim in (problem.qk_dim, problem.v_dim))
    qk, v = sum(qk_parts), sum(v_parts)
    if qk + v > 320 or qk == 256:
        raise Unsupported(f"dK and dV of head dims {problem.qk_dim} and {problem.v_dim} do not fit the registers")
    if problem.sparsity and problem.sparsity.kv_block % (2 * ROWS):
        raise Unsupported(f"the BlockMask's key block is {problem.sparsity.kv_block}, no multiple of {2 * ROWS}")
    queries = _step(problem.sparsity and problem.sparsity.q_block, 128 if qk + v <= 160 else 64, "query")
    key_bytes, value_bytes = 4 * ROWS * qk, 4 * ROWS * v
    free = _TILE_BYTES - key_bytes - value_bytes - 4 * queries * (qk + v) - 8 * ROWS * queries - 8 * ROWS * ROWS
    key_stages = 2 if free >= key_bytes else 1
    value_stages = 2 if free >= key_bytes + value_bytes else 1
    heads_per_job = 1 if mask_varies_by_head else _heads_per_job(problem)
    return BackwardConfig(queries, qk_parts, v_parts, 2, key_stages, value_stages, 240, heads_per_job)


def _heads_per_job(problem: Problem) -> int:
    """As much of a group as still leaves each multiprocessor a few jobs."""
    hint = problem.sizes.hint
    jobs = hint(problem.batch) * hint(problem.heads) * -(-hint(problem.kv_len) // (2 * ROWS))
    most = max(1, jobs // (3 * problem.device.multiprocessors))
    return (
        max(heads for heads in range(1, most + 1) if problem.group % heads == 0)
        if most < problem.group
        else problem.group
    )
