"""The launches of a decoding step: the attention, and a merge where keys were split."""

from __future__ import annotations

from dataclasses import dataclass, replace

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Max, Min

from flexind.templates.decode import kernels
from flexind.templates.decode.config import DecodeConfig, decode_config
from flexind.templates.decode.groups import with_group_lists
from flexind.templates.decode.jobs import RECORD, Packing, Splitting
from flexind.templates.decode.kernels import Partials, Task
from flexind.templates.entry import Value, triton_launch, view
from flexind.templates.launch import Pointer, Recipe, Scalar
from flexind.templates.portable import arguments
from flexind.templates.portable.config import Pass, Shape, power_of_two_from, variants
from flexind.templates.portable.errors import checked_launch
from flexind.templates.portable.forward_kernel import Inputs
from flexind.templates.portable.listing import with_lists
from flexind.templates.portable.walk import Walk
from flexind.templates.problem import FEW_QUERIES, Forward, Problem, Unsupported, score_dtype
from flexind.templates.steps import Steps
from flexind.templates.tensor import Size, Tensor, ceil_div

_LEAST_KEYS = 256
"""A shorter job costs more to start and merge than it saves."""
_INVARIANT_KEYS, _INVARIANT_JOBS = 1024, 32


@dataclass(frozen=True)
class _Work:
    """How the keys are shared out. Programs, slots and merges are counted for one sharer."""

    splitting: Splitting
    records: Tensor | None
    programs: Size
    slots: Size
    merges: Size
    usual_jobs: int
    """Of a line."""


def forward(call: Forward, config: DecodeConfig | None = None) -> Recipe:
    problem, steps = _prepared(call.problem)
    config = config or _default_config(problem)
    steps += _attention_steps(replace(call, problem=problem), config)
    return steps.recipe("decode", config, (config.queries, config.tiling.stepped))


def alternatives(call: Forward) -> list[DecodeConfig]:
    problem, _ = _prepared(call.problem)
    if problem.batch_invariant:  # The winner would depend on the batch that was timed.
        return []
    config = _default_config(problem)
    tilings = variants(problem.device, replace(Shape.of(problem), q_block=None), Pass.OUT, config.tiling)
    splits = (replace(config, programs=count * problem.device.multiprocessors) for count in (1, 2, 3))
    return [*splits, *(replace(config, tiling=tiling) for tiling in tilings if tiling.held == config.tiling.held)]


def _prepared(problem: Problem) -> tuple[Problem, Steps]:
    """The problem with the lists that the kernels walk: none, or one set for each KV head."""
    if problem.sizes.hint(problem.q_len) > FEW_QUERIES:
        raise Unsupported(f"it is for at most {FEW_QUERIES} queries")
    if problem.q_len == problem.kv_len and not sympy.sympify(problem.q_len).is_number:
        raise Unsupported("the queries grow with the keys")
    arguments.check_supported(problem)
    problem, listing = with_lists(problem)
    problem, uniting = with_group_lists(problem)
    return problem, listing + uniting


def _is_ragged(problem: Problem) -> bool:
    return problem.lists_vary(0, by_query=True) or problem.lists_vary(1, by_query=True)


def _default_config(problem: Problem) -> DecodeConfig:
    queries = min(problem.sizes.hint(problem.q_len), problem.sparsity.q_block if problem.sparsity else FEW_QUERIES)
    plain = problem.sparsity is None and problem.score_mod is None and problem.key.dtype == problem.query.dtype
    return decode_config(problem.device, Shape.of(problem), problem.group, queries, plain=plain)


def _divide(problem: Problem, config: DecodeConfig, lines: Size, sharers: Size) -> _Work:
    step, hint = config.tiling.stepped, problem.sizes.hint
    least_steps = -(-(_INVARIANT_KEYS if problem.batch_invariant else _LEAST_KEYS) // step)
    most = ceil_div(problem.kv_len, least_steps * step)

    def recorded(programs: Size, merges: Size, *, balanced: bool) -> tuple[Splitting, Tensor]:
        records = Tensor.contiguous("records", torch.int32, (merges, RECORD.value))
        return Splitting(_number(programs), balanced, least_steps, Pointer(records, writes=True)), records

    if problem.batch_invariant:
        # A paged cache's length is that of the whole pool, so it is no useful bound.
        jobs = _INVARIANT_JOBS if problem.sparsity else most
        return _Work(*recorded(jobs, lines, balanced=False), lines * jobs, lines * jobs, lines, _INVARIANT_JOBS)
    if _is_ragged(problem) and most != 1:
        programs = Max(1, FloorDiv(sympy.Integer(config.programs), sympy.sympify(sharers)))
        usual = hint(programs) // hint(lines) + 1
        return _Work(*recorded(programs, programs, balanced=True), programs, programs + lines, programs, usual)
    # Slightly too few programs are better than a few too many.
    jobs = Min(most, ceil_div(-(-config.programs * 15 // 16), lines * sharers))
    splitting = Splitting(_number(jobs), False, least_steps, None)
    return _Work(splitting, None, lines * jobs, lines * jobs, lines * Min(jobs - 1, 1), hint(jobs))


def _number(size: Size) -> Value:
    """Spares a division by one, at the head of a kernel that lasts microseconds."""
    return 1 if size == 1 else Scalar(size)


def _partials(problem: Problem, scratch: Partials, *, writes: bool) -> Partials:
    peak, mass = (view(tensor, problem.sizes, writes=writes) for tensor in (scratch.peak, scratch.mass))
    weighted = arguments.matrix(problem, scratch.weighted, writes=writes, operand=scratch.weighted.dtype)
    return Partials(peak, mass, weighted)


def _partial_scratch(problem: Problem, *sizes: Size) -> Partials:
    dtype = score_dtype(problem.query.dtype)
    peak, mass = (Tensor.contiguous(f"partial_{name}", dtype, sizes) for name in ("peak", "mass"))
    return Partials(peak, mass, Tensor.contiguous("partial_weighted", dtype, (*sizes, problem.v_dim)))


def _inputs(problem: Problem, walk: Walk, config: DecodeConfig) -> Inputs:
    key, value = (
        arguments.tiled(problem, tensor, walk.stepped, config.tiling) for tensor in (problem.key, problem.value)
    )
    if problem.value.dtype.itemsize == 1 and value.operand == "bf16":
        # fp8 converts to fp16 in half the instructions, and probabilities fit fp16 as well.
        value = value._replace(operand="fp16")
    return Inputs(arguments.matrix(problem, problem.query), key, value, problem.group)


def _attention_steps(call: Forward, config: DecodeConfig) -> Steps:
    problem, tiling = call.problem, config.tiling
    walk, query_tiles = arguments.walk(problem, config.queries, tiling.stepped, by_query=True)
    packs, by_head = problem.kv_heads * -(-problem.group // config.heads), problem.lists_vary(1, by_query=True)
    lines, sharers = problem.batch * query_tiles * (packs if by_head else 1), 1 if by_head else packs
    packing = Packing(tiling.held, config.heads, problem.group, *map(_number, (packs, sharers, query_tiles, lines)))
    work, rows = _divide(problem, config, lines, sharers), config.heads * config.queries
    scratch = _partial_scratch(problem, sharers, rows, work.slots) if work.merges != 0 else None
    partials = _partials(problem, scratch, writes=True) if scratch else Partials(None, None, None)
    scoring, results = arguments.scoring(problem), arguments.results(call)
    overlap: dict[str, Value] = {"launch_pdl": True} if config.overlapped else {}

    task = Task(_inputs(problem, walk, config), results, partials, scoring, walk, packing)
    tree = {"task": task, "splitting": work.splitting, "overlapped": config.overlapped}
    options = arguments.error_options(problem, tiling) | overlap
    steps = checked_launch("decode", kernels.decode, tree, work.programs * sharers, **options)
    if scratch is None:
        return steps
    tree = {
        "results": results,
        "partials": _partials(problem, scratch, writes=False),
        "to_log2": scoring.to_log2,
        "walk": walk._replace(lists=()),
        "packing": packing,
        "splitting": work.splitting,
        "slots_at_once": min(power_of_two_from(work.usual_jobs), 64 if problem.v_dim <= 128 else 16),
        "overlapped": config.overlapped,
    }
    merge = triton_launch("decode_merge", kernels.merge, tree, (work.merges * sharers * rows,), **overlap)
    return steps + Steps((merge,), (*scratch, *([work.records] if work.records else [])))
