"""Which of the two decoding kernels takes a call, and with what config."""

from __future__ import annotations

from flexind.templates.decode.config import DecodeConfig, Demand, decode_config, stream_config
from flexind.templates.decode.stream_launch import can_stream, splits_lines, widens
from flexind.templates.decode.work import pools
from flexind.templates.portable.config import Shape
from flexind.templates.problem import FEW_QUERIES, Problem

_BRIEF_KEYS = 1024
_LEAST_STREAMED_BYTES = 32 << 20
"""With fp8 counted as widened."""


def default_config(problem: Problem) -> DecodeConfig:
    """The streaming kernel takes two microseconds longer to start, and always needs a merge."""
    general, streamed = configs(problem)
    hint, key = problem.sizes.hint, problem.key
    pools_read = 1 if key.strides[0] == 0 else problem.batch
    cache_bytes = hint(pools_read * problem.kv_heads) * problem.expected_keys * Shape.of(problem).key_bytes
    # Without lists the general kernel is as fast, unless it merges wide rows, splits the caches' lines or widens fp8.
    merges_wide = _occupied(problem) < 0.5 and problem.v_dim > 128
    pays = problem.sparsity is not None or merges_wide or splits_lines(problem) or widens(problem)
    return streamed if streamed and pays and cache_bytes >= _LEAST_STREAMED_BYTES else general


def _occupied(problem: Problem) -> float:
    """The share of the multiprocessors that would have work if keys were not split."""
    return problem.sizes.hint(problem.batch * problem.kv_heads) / problem.device.multiprocessors


def configs(problem: Problem) -> tuple[DecodeConfig, DecodeConfig | None]:
    """For the general kernel, and for the streaming one if that can take the problem."""
    queries = min(problem.sizes.hint(problem.q_len), problem.sparsity.q_block if problem.sparsity else FEW_QUERIES)
    occupied = _occupied(problem)
    brief = 0.35 < occupied < 0.75 and problem.expected_keys <= _BRIEF_KEYS and not problem.batch_invariant
    bare = problem.score_mod is None and problem.key.dtype == problem.query.dtype
    itemsizes = problem.key.dtype.itemsize, problem.value.dtype.itemsize
    demand = Demand(problem.group, queries, pools(problem), bare, brief, itemsizes)
    given = problem.device, Shape.of(problem), demand
    streamed = stream_config(*given)
    return decode_config(*given), streamed if streamed and can_stream(problem, streamed) else None
