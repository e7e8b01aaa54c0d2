"""The launches of a decoding step: the attention, and a merge where keys were split."""

from __future__ import annotations

from dataclasses import replace

import sympy

from flexind.templates.decode import kernels
from flexind.templates.decode.choice import configs, default_config
from flexind.templates.decode.config import DecodeConfig
from flexind.templates.decode.groups import with_group_lists
from flexind.templates.decode.jobs import Packing
from flexind.templates.decode.kernels import Partials, Task
from flexind.templates.decode.merge_launch import merge_launch
from flexind.templates.decode.stream_launch import stream_steps
from flexind.templates.decode.work import divide, number, sharers_of
from flexind.templates.entry import view
from flexind.templates.launch import Recipe
from flexind.templates.mods.program import in_order, loads
from flexind.templates.mods.ranges import Domain
from flexind.templates.mods.rectangles import rectangle_tests
from flexind.templates.mods.triton import BoundMod, bind_nodes
from flexind.templates.overlap import can_overlap, overlap_options
from flexind.templates.portable import arguments
from flexind.templates.portable.config import Pass, Shape, variants
from flexind.templates.portable.errors import checked_launch
from flexind.templates.portable.forward_kernel import Inputs
from flexind.templates.portable.listing import with_lists
from flexind.templates.portable.scores import Scoring
from flexind.templates.portable.walk import Walk
from flexind.templates.problem import FEW_QUERIES, Forward, Problem, Unsupported, score_dtype
from flexind.templates.steps import Steps
from flexind.templates.tensor import Size, Tensor, broadcast, ceil_div

_CHUNK_TILE = 128
"""The queries that one program of the other templates takes."""
_LEAST_CHUNK_KEYS = 2048


def forward(call: Forward, config: DecodeConfig | None = None) -> Recipe:
    problem, steps = _prepared(call.problem)
    config = config or default_config(problem)
    steps += _attention_steps(replace(call, problem=problem), config)
    return steps.recipe("decode", config, (config.queries, config.tiling.stepped))


def alternatives(call: Forward) -> list[DecodeConfig]:
    problem, _ = _prepared(call.problem)
    if problem.batch_invariant:  # The winner would depend on the batch that was timed.
        return []
    config, streamed = configs(problem)
    tilings = variants(problem.device, replace(Shape.of(problem), q_block=None), Pass.OUT, config.tiling)
    splits = (replace(config, programs=count * problem.device.multiprocessors) for count in (1, 2, 3))
    retiled = (replace(config, tiling=tiling) for tiling in tilings if tiling.held == config.tiling.held)
    return [*splits, *retiled, *([streamed] if streamed else [])]


def _prepared(problem: Problem) -> tuple[Problem, Steps]:
    """The problem with the lists that the kernels walk: none, or one set for each KV head."""
    if problem.sizes.hint(problem.q_len) > FEW_QUERIES and not _is_narrow_chunk(problem):
        raise Unsupported(f"it is for at most {FEW_QUERIES} queries, or a chunk too small to fill the device")
    if problem.q_len == problem.kv_len and not sympy.sympify(problem.q_len).is_number:
        raise Unsupported("the queries grow with the keys")
    arguments.check_supported(problem)
    problem, listing = with_lists(problem)
    problem, uniting = with_group_lists(problem)
    return problem, listing + uniting


def _is_narrow_chunk(problem: Problem) -> bool:
    """Whether the other templates, which do not split keys, would leave most of the device idle for long."""
    tiles = problem.batch * problem.heads * ceil_div(problem.q_len, _CHUNK_TILE)
    idle = problem.sizes.known(3 * tiles <= problem.device.multiprocessors)
    long = all(problem.sizes.known(problem.kv_len >= least) for least in (_LEAST_CHUNK_KEYS, 4 * problem.q_len))
    return idle and long and not problem.batch_invariant


def _scoring(problem: Problem, config: DecodeConfig) -> Scoring:
    scoring = arguments.scoring(problem)
    return scoring if config.streams else scoring._replace(masking=_masking(problem, config), sieve=_sieve(problem))


def _masking(problem: Problem, config: DecodeConfig) -> str:
    """With few queries torch lists every block as partial, so a mask would wait for its loads in each step."""
    if problem.mask_mod is None or config.tiling.held >= 64:
        return "late"
    by_key = {load for load in loads(problem.mask_mod) if "kv" in load.depends_on}
    # Triton would share its stages out among the links of a chain of loads.
    simple = all(not load.depends_on & {"h", "q"} and by_key.isdisjoint(in_order(load.args)) for load in by_key)
    return "always" if simple and loads(problem.mask_mod) else "early"


def _sieve(problem: Problem) -> BoundMod | None:
    """None unless the mask's bounds tell keys apart, and alike for all heads."""
    if problem.mask_mod is None:
        return None
    tests = rectangle_tests(problem.mask_mod, Domain.of(problem))
    read = tests.may_keep_any.depends_on
    if "h" in read or not read & {"kv_first", "kv_last"}:
        return None
    return bind_nodes("may_keep", tests.arguments, (tests.may_keep_any,), problem.sizes)


def _partials(problem: Problem, scratch: Partials, *, writes: bool) -> Partials:
    peak, mass = (view(tensor, problem.sizes, writes=writes) for tensor in (scratch.peak, scratch.mass))
    weighted = arguments.matrix(problem, scratch.weighted, writes=writes, operand=scratch.weighted.dtype)
    return Partials(peak, mass, weighted)


def _partial_scratch(problem: Problem, *sizes: Size) -> Partials:
    dtype = score_dtype(problem.query.dtype)
    peak, mass = (Tensor.contiguous(f"partial_{name}", dtype, sizes) for name in ("peak", "mass"))
    return Partials(peak, mass, Tensor.contiguous("partial_weighted", dtype, (*sizes, problem.v_dim)))


def _inputs(problem: Problem, walk: Walk, config: DecodeConfig) -> Inputs:
    # Only as 0 is the stride of an axis of size 1 sure to keep the rows' alignment.
    query, *cached = (
        broadcast(t, t.sizes) if config.streams else t for t in (problem.query, problem.key, problem.value)
    )
    key, value = (arguments.tiled(problem, tensor, walk.stepped, config.tiling) for tensor in cached)
    if problem.value.dtype.itemsize == 1 and value.operand == "bf16":
        # fp8 converts to fp16 in half the instructions, and probabilities fit fp16 as well.
        value = value._replace(operand="fp16")
    return Inputs(arguments.matrix(problem, query), key, value, problem.group)


def _attention_steps(call: Forward, config: DecodeConfig) -> Steps:
    problem, tiling = call.problem, config.tiling
    walk, query_tiles = arguments.walk(problem, config.queries, config.step, by_query=True)
    packs = problem.kv_heads * -(-problem.group // config.heads)
    sharers = sharers_of(problem, config, packs)
    own_packs = packs // sharers
    lines = problem.batch * query_tiles * own_packs
    packing = Packing(tiling.held, config.heads, problem.group, *map(number, (own_packs, sharers, query_tiles, lines)))
    work, rows = divide(problem, config, lines, sharers), config.heads * config.queries
    scratch = _partial_scratch(problem, sharers, rows, work.slots) if work.merges != 0 else None
    partials = _partials(problem, scratch, writes=True) if scratch else Partials(None, None, None)
    task = Task(
        _inputs(problem, walk, config), arguments.results(call), partials, _scoring(problem, config), walk, packing
    )

    options, unchecked = arguments.error_options(problem, tiling), None
    if config.streams:
        steps = stream_steps(problem, config, task, work.splitting, work.programs * sharers)
        unchecked = steps.scratch[0] if options["possible"] else None
    else:
        tree = {"task": task, "splitting": work.splitting, "overlapped": can_overlap(problem.device)}
        options |= overlap_options(problem.device)
        steps = checked_launch("decode", kernels.decode, tree, work.programs * sharers, **options)
    if scratch is None:
        return steps
    task = task._replace(partials=_partials(problem, scratch, writes=False))
    merge = merge_launch(problem, task, work, sharers, unchecked)
    return steps + Steps((merge,), tuple(scratch))
