"""How many programs a decoding step takes, in terms of its symbolic sizes."""

from __future__ import annotations

from dataclasses import dataclass

import sympy
from torch.utils._sympy.functions import FloorDiv, Max, Min

from flexind.templates.decode.config import DecodeConfig
from flexind.templates.decode.jobs import Splitting
from flexind.templates.entry import Value
from flexind.templates.launch import Scalar
from flexind.templates.portable.config import power_of_two_from
from flexind.templates.problem import Problem
from flexind.templates.tensor import Size, ceil_div

_LEAST_KEYS_PER_ROW = 4
"""A shorter job would move about as many bytes of partial results as of keys and values."""
_OVERHEAD_STEPS = 4
"""About what it takes to begin and end a job, or to merge."""
_SHORT_BYTES = 256 * 1024
"""The device may idle while a job of this size ends, and lose little."""
_INVARIANT_KEYS, _INVARIANT_JOBS = 1024, 32
_GAP_STEPS = 2
_MOST_STREAMED_SHARES = 128
"""The merge reads as many at once."""
_MOST_POOLED_KEYS = 1 << 34
_MOST_LINES_AT_ONCE = 256


@dataclass(frozen=True)
class Work:
    """Programs and merges are counted for one sharer."""

    splitting: Splitting
    programs: Size
    slots: Size
    merges: Size
    most_jobs: int
    """Of one line, at the expected sizes."""


def pools(problem: Problem) -> bool:
    """Whether lines differ in length by enough to matter, and one may be cut by what the others hold."""
    ragged = problem.lists_vary(0, by_query=True) or problem.lists_vary(1, by_query=True)
    return ragged and not problem.batch_invariant and not _are_short(problem, 1)


def can_pool(problem: Problem, config: DecodeConfig) -> bool:
    """The steps of all lines are counted in 32 bits."""
    tiles = problem.batch * ceil_div(problem.heads, config.heads) * ceil_div(problem.q_len, config.queries)
    # A block table is far narrower than its pool.
    listed = sum(blocks.indices.sizes[3] for blocks in problem.block_lists(by_query=True)) * (problem.blocks[1] or 0)
    keys = min(map(problem.sizes.hint, (problem.kv_len, listed or problem.kv_len)))
    return problem.sizes.hint(tiles) * keys < _MOST_POOLED_KEYS and not problem.batch_invariant


def _are_short(problem: Problem, jobs: Size) -> bool:
    """Whether all jobs are, however long their line, if it has so many."""
    key_bytes = (problem.qk_dim + problem.v_dim) * problem.key.dtype.itemsize
    return problem.sizes.known(problem.kv_len * key_bytes <= jobs * _SHORT_BYTES)


def number(size: Size) -> Value:
    """Spares a division by one, at the head of a kernel that lasts microseconds."""
    return 1 if size == 1 else Scalar(size)


def sharers_of(problem: Problem, config: DecodeConfig, packs: Size) -> Size:
    """How many packs of a batch entry have one line. All shares have as many programs, which should fill the device."""
    if problem.lists_vary(1, by_query=True):
        return 1
    if not (config.streams or pools(problem)) or not sympy.sympify(packs).is_number:
        return packs
    divisors = (count for count in range(int(packs), 0, -1) if packs % count == 0)
    return next(count for count in divisors if config.programs % count <= config.programs // 10)


def divide(problem: Problem, config: DecodeConfig, lines: Size, sharers: Size) -> Work:
    step = config.step
    least_keys = _INVARIANT_KEYS if problem.batch_invariant else _LEAST_KEYS_PER_ROW * config.tiling.held
    least_steps = -(-least_keys // step)
    if problem.batch_invariant:
        # A paged cache's length is that of the whole pool, so it is no useful bound.
        most = _INVARIANT_JOBS if problem.sparsity else ceil_div(problem.kv_len, least_steps * step)
        return _line_by_line(lines, most, least_steps, _INVARIANT_JOBS)
    jobs, expected_jobs = (
        Min(ceil_div(keys, least_steps * step), _jobs_that_pay(config, lines * sharers, ceil_div(keys, step)))
        for keys in (problem.kv_len, problem.expected_keys)
    )
    if config.streams or (pools(problem) and can_pool(problem, config) and not _are_short(problem, jobs)):
        return _pooled(problem, config, lines, sharers, least_steps)
    return _line_by_line(lines, jobs, least_steps, problem.sizes.hint(expected_jobs))


def _jobs_that_pay(config: DecodeConfig, unsplit: Size, steps: Size) -> Size:
    """For each line, where `unsplit` programs could each take one whole."""
    # Slightly too few programs are better than a few too many. An empty call still works out the size of its scratch.
    filling = ceil_div(-(-config.programs * 15 // 16), Max(unsplit, 1))
    # So many all but saturate the memory. Splitting saves a share of the steps, as large as the share that is missing.
    enough = -(-config.programs * 7 // 10)
    return Min(filling, Max(1, steps * (enough - unsplit) - _OVERHEAD_STEPS * enough))


def _line_by_line(lines: Size, jobs: Size, least_steps: int, most_jobs: int) -> Work:
    splitting = Splitting(False, number(jobs), least_steps, 0, 0, 0, 0)
    return Work(splitting, lines * jobs, lines * jobs, lines * Min(jobs - 1, 1), most_jobs)


def _slack_steps(problem: Problem, config: DecodeConfig, lines_per_share: float) -> int:
    """A sequence ends anywhere in its last block, and the streaming kernel skips what follows.

    That evens out only among several lines, and a share that is too long costs more than one that is too short.
    """
    if not (config.streams and problem.sparsity and problem.mask_mod and lines_per_share >= 2):
        return 0
    return min(problem.sparsity.kv_block, problem.expected_keys) * 3 // 8 // config.step


def _pooled(problem: Problem, config: DecodeConfig, lines: Size, sharers: Size, least_steps: int) -> Work:
    hint = problem.sizes.hint
    shares = Max(1, FloorDiv(sympy.Integer(config.programs), sympy.sympify(sharers)))
    shares = Min(shares, _MOST_STREAMED_SHARES) if config.streams else shares
    at_once = min(max(power_of_two_from(hint(lines)), 32), _MOST_LINES_AT_ONCE)
    measured = at_once if problem.sizes.known(lines <= at_once) else Scalar(lines)
    slack = _slack_steps(problem, config, hint(lines) / hint(shares))
    splitting = Splitting(True, number(shares), least_steps, _GAP_STEPS, slack, at_once, measured)
    return Work(splitting, shares, shares + lines, shares, hint(shares))
