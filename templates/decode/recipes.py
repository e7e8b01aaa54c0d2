"""The launches of a decoding step: a plan where sequences differ, the attention, and a merge where keys were split."""

from __future__ import annotations

from dataclasses import dataclass, replace

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Max, Min

from flexind.templates.decode import jobs, kernels
from flexind.templates.decode.config import DecodeConfig, decode_config
from flexind.templates.decode.jobs import Packing, Plan, Splitting
from flexind.templates.decode.kernels import Partials
from flexind.templates.entry import Value, triton_launch, view
from flexind.templates.launch import Launch, Pointer, Recipe, Scalar
from flexind.templates.portable import arguments
from flexind.templates.portable.config import Pass, Shape, variants
from flexind.templates.portable.errors import checked_launch
from flexind.templates.portable.forward_kernel import Inputs
from flexind.templates.portable.steps import Steps
from flexind.templates.portable.walk import Walk
from flexind.templates.problem import Forward, Problem, Unsupported
from flexind.templates.tensor import Size, Tensor, ceil_div

_MOST_QUERIES = 64
_LEAST_KEYS = 256
"""A shorter job costs more to start and merge than it saves."""
_INVARIANT_KEYS, _INVARIANT_JOBS = 1024, 32


@dataclass(frozen=True)
class _Work:
    """The sizes that the launches share. Counts of jobs and slots are for one sharer."""

    walk: Walk
    packing: Packing
    lines: Size
    sharers: Size
    rows: int
    least_steps: int
    most_jobs: Size
    wanted_jobs: Size | None
    slots: Size
    merged_lines: Size
    planned: bool


def forward(call: Forward, config: DecodeConfig | None = None) -> Recipe:
    problem = call.problem
    _check_few_queries(problem)
    arguments.check_supported(problem)
    config = config or default_config(problem)
    work = _divide(problem, config)
    plan = _plan_scratch(work) if work.planned else None
    partials = None if work.merged_lines == 0 else _partial_scratch(problem, work)
    steps = Steps((_plan_launch(problem, work, plan),), plan) if plan else Steps()
    steps += _decode_steps(call, config, work, plan, partials)
    if partials:
        steps += Steps((_merge_launch(call, work, plan, partials),), partials)
    return steps.recipe("decode", config, (config.queries, config.tiling.stepped))


def alternatives(call: Forward) -> list[DecodeConfig]:
    problem, config = call.problem, default_config(call.problem)
    if problem.batch_invariant:  # The winner would depend on the batch that was timed.
        return []
    shape = replace(Shape.of(problem), q_block=None)
    tilings = variants(problem.device, shape, Pass.OUT, config.tiling)
    splits = (replace(config, programs=max(1, config.programs * halves // 2)) for halves in (1, 3, 4))
    return [*splits, *(replace(config, tiling=tiling) for tiling in tilings if tiling.held == config.tiling.held)]


def _check_few_queries(problem: Problem) -> None:
    if problem.sizes.hint(problem.q_len) > _MOST_QUERIES:
        raise Unsupported(f"it is for at most {_MOST_QUERIES} queries")
    if problem.q_len == problem.kv_len and not sympy.sympify(problem.q_len).is_number:
        raise Unsupported("the queries grow with the keys")


def default_config(problem: Problem) -> DecodeConfig:
    # Lists are binding, so heads whose lists differ cannot share a tile.
    heads = 1 if problem.lists_vary(1, by_query=True) else problem.group
    queries = min(problem.sizes.hint(problem.q_len), problem.sparsity.q_block if problem.sparsity else _MOST_QUERIES)
    return decode_config(problem.device, Shape.of(problem), heads, queries)


def _divide(problem: Problem, config: DecodeConfig) -> _Work:
    step = config.tiling.stepped
    walk, query_tiles = arguments.walk(problem, config.queries, step, by_query=True)
    packs = problem.kv_heads * -(-problem.group // config.heads)
    by_head = problem.lists_vary(1, by_query=True)
    lines, sharers = problem.batch * query_tiles * (packs if by_head else 1), 1 if by_head else packs
    least_steps = -(-(_INVARIANT_KEYS if problem.batch_invariant else _LEAST_KEYS) // step)
    most = ceil_div(problem.kv_len, least_steps * step)
    wanted: Size | None = Max(1, FloorDiv(sympy.Integer(config.programs), sympy.sympify(sharers)))
    planned = problem.batch_invariant or ((by_head or problem.lists_vary(0, by_query=True)) and most != 1)
    if problem.batch_invariant:
        # A paged cache's length is that of the whole pool, so it is no useful bound.
        most, wanted = sympy.Integer(_INVARIANT_JOBS) if problem.sparsity else most, None
        slots, merged = lines * most, lines
    elif planned:
        slots, merged = Min(lines + wanted, lines * most), Min(lines, wanted)
    else:
        most = Max(1, Min(most, FloorDiv(wanted, sympy.sympify(lines))))
        slots, merged = lines * most, lines * Min(most - 1, 1)
    packing = Packing(
        config.tiling.held, config.heads, problem.group, *map(_number, (packs, sharers, query_tiles, lines))
    )
    rows = config.heads * config.queries
    return _Work(walk, packing, lines, sharers, rows, least_steps, most, wanted, slots, merged, planned)


def _number(size: Size) -> Value:
    """Spares a division by one, at the head of a kernel that lasts microseconds."""
    return 1 if size == 1 else Scalar(size)


def _plan_scratch(work: _Work) -> Plan:
    lengths = (work.lines + 1, work.slots, work.merged_lines + 1)
    return Plan(*(Tensor.contiguous(name, torch.int32, (n,)) for name, n in zip(Plan._fields, lengths, strict=True)))


def _partial_scratch(problem: Problem, work: _Work) -> Partials:
    dtype, sizes = arguments.score_dtype(problem), (work.sharers, work.rows, work.slots)
    peak, mass = (Tensor.contiguous(f"partial_{name}", dtype, sizes) for name in ("peak", "mass"))
    return Partials(peak, mass, Tensor.contiguous("partial_weighted", dtype, (*sizes, problem.v_dim)))


def _splitting(problem: Problem, work: _Work, plan: Plan | None, *, writes: bool = False) -> Splitting:
    pointers = plan and Plan(*(Pointer(tensor, writes) for tensor in plan))
    return Splitting(_number(work.most_jobs), work.least_steps, problem.batch_invariant, pointers)


def _partials(problem: Problem, scratch: Partials, *, writes: bool) -> Partials:
    peak, mass = (view(tensor, problem.sizes, writes=writes) for tensor in (scratch.peak, scratch.mass))
    weighted = arguments.matrix(problem, scratch.weighted, writes=writes, operand=scratch.weighted.dtype)
    return Partials(peak, mass, weighted)


def _plan_launch(problem: Problem, work: _Work, plan: Plan) -> Launch:
    tree = {
        "packing": work.packing,
        "walk": work.walk,
        "splitting": _splitting(problem, work, plan, writes=True),
        "wanted_jobs": None if work.wanted_jobs is None else Scalar(work.wanted_jobs),
    }
    return triton_launch("decode_plan", jobs.plan, tree, (1,), shared=True, num_warps=1)


def _decode_steps(
    call: Forward, config: DecodeConfig, work: _Work, plan: Plan | None, partials: Partials | None
) -> Steps:
    problem, tiling = call.problem, config.tiling
    key, value = (arguments.tiled(problem, t, work.walk.stepped, tiling) for t in (problem.key, problem.value))
    tree = {
        "inputs": Inputs(arguments.matrix(problem, problem.query), key, value, problem.group),
        "results": arguments.results(call),
        "partials": _partials(problem, partials, writes=True) if partials else Partials(None, None, None),
        "scoring": arguments.scoring(problem),
        "walk": work.walk,
        "packing": work.packing,
        "splitting": _splitting(problem, work, plan),
    }
    options = arguments.error_options(problem, tiling)
    return checked_launch("decode", kernels.decode, tree, work.slots * work.sharers, **options)


def _merge_launch(call: Forward, work: _Work, plan: Plan | None, partials: Partials) -> Launch:
    problem = call.problem
    tree = {
        "results": arguments.results(call),
        "partials": _partials(problem, partials, writes=False),
        "to_log2": arguments.scoring(problem).to_log2,
        "walk": work.walk._replace(lists=()),
        "packing": work.packing,
        "splitting": _splitting(problem, work, plan),
        "slots_at_once": 64 if problem.v_dim <= 128 else 16,
    }
    return triton_launch("decode_merge", kernels.merge, tree, (work.merged_lines * work.sharers * work.rows,))
