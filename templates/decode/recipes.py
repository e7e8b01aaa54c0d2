"""The launches of a decoding step: the attention, and a merge where keys were split."""

from __future__ import annotations

import math
from dataclasses import replace

import sympy

from flexind.templates.decode import kernels, merge_kernel
from flexind.templates.decode.config import DecodeConfig, Demand, decode_config, stream_config
from flexind.templates.decode.groups import with_group_lists
from flexind.templates.decode.jobs import Packing
from flexind.templates.decode.kernels import Partials, Task
from flexind.templates.decode.merge_kernel import Merge, Merging
from flexind.templates.decode.stream_launch import can_stream, splits_lines, stream_steps
from flexind.templates.decode.work import Work, divide, merging_for, number, pools
from flexind.templates.device import Vendor
from flexind.templates.entry import triton_launch, view
from flexind.templates.launch import Launch, Pointer, Recipe, Scalar
from flexind.templates.mods.program import in_order, loads
from flexind.templates.mods.ranges import Domain
from flexind.templates.mods.rectangles import rectangle_tests
from flexind.templates.mods.triton import BoundMod, bind_nodes
from flexind.templates.overlap import can_overlap, overlap_options
from flexind.templates.portable import arguments
from flexind.templates.portable.config import Pass, Shape, variants
from flexind.templates.portable.errors import ASSERTING, checked_launch
from flexind.templates.portable.forward_kernel import Inputs
from flexind.templates.portable.listing import with_lists
from flexind.templates.portable.scores import Scoring
from flexind.templates.portable.tiles import Matrix
from flexind.templates.portable.walk import Walk
from flexind.templates.problem import FEW_QUERIES, Forward, Problem, Unsupported, score_dtype
from flexind.templates.steps import Steps
from flexind.templates.tensor import Size, Tensor, ceil_div

_CHUNK_TILE = 128
"""The queries that one program of the other templates takes."""
_LEAST_CHUNK_KEYS = 2048
_BRIEF_KEYS = 1024
_LEAST_STREAMED_BYTES = 32 << 20
_VECTOR = 4
_MERGE_REGISTERS = 128


def forward(call: Forward, config: DecodeConfig | None = None) -> Recipe:
    problem, steps = _prepared(call.problem)
    config = config or _default_config(problem)
    steps += _attention_steps(replace(call, problem=problem), config)
    return steps.recipe("decode", config, (config.queries, config.tiling.stepped))


def alternatives(call: Forward) -> list[DecodeConfig]:
    problem, _ = _prepared(call.problem)
    if problem.batch_invariant:  # The winner would depend on the batch that was timed.
        return []
    config, streamed = _configs(problem)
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


def _default_config(problem: Problem) -> DecodeConfig:
    """The streaming kernel takes two microseconds longer to start, and always needs a merge."""
    general, streamed = _configs(problem)
    hint, key = problem.sizes.hint, problem.key
    pools_read = 1 if key.strides[0] == 0 else problem.batch
    cache_bytes = hint(pools_read * problem.kv_heads * problem.kv_len) * Shape.of(problem).key_bytes
    # Without lists the general kernel is as fast, unless it merges wide rows or splits the caches' lines.
    merges_wide = _occupied(problem) < 0.5 and problem.v_dim > 128
    pays = problem.sparsity is not None or merges_wide or splits_lines(problem)
    return streamed if streamed and pays and cache_bytes >= _LEAST_STREAMED_BYTES else general


def _occupied(problem: Problem) -> float:
    """The share of the multiprocessors that would have work if keys were not split."""
    return problem.sizes.hint(problem.batch * problem.kv_heads) / problem.device.multiprocessors


def _configs(problem: Problem) -> tuple[DecodeConfig, DecodeConfig | None]:
    """For the general kernel, and for the streaming one if that can take the problem."""
    hint = problem.sizes.hint
    queries = min(hint(problem.q_len), problem.sparsity.q_block if problem.sparsity else FEW_QUERIES)
    occupied = _occupied(problem)
    brief = 0.35 < occupied < 0.75 and hint(problem.kv_len) <= _BRIEF_KEYS and not problem.batch_invariant
    bare = problem.score_mod is None and problem.key.dtype == problem.query.dtype
    straddles = any(-dim % 64 < 64 - math.gcd(dim, 64) for dim in (problem.qk_dim, problem.v_dim))
    demand = Demand(problem.group, queries, pools(problem), bare, brief, straddles)
    given = problem.device, Shape.of(problem), demand
    streamed = stream_config(*given)
    return decode_config(*given), streamed if streamed and can_stream(problem, streamed) else None


def _scoring(problem: Problem, config: DecodeConfig) -> Scoring:
    return arguments.scoring(problem)._replace(masking=_masking(problem, config), sieve=_sieve(problem))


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


def _first_cell(matrix: Matrix, merging: Merging) -> Matrix:
    """A cell is a few short runs of columns, so that neighbouring lanes read neighbouring vectors."""
    width = math.gcd(matrix.dim, _VECTOR)
    starts = tuple(range(0, matrix.dim, merging.cells_per_row * width))
    return matrix._replace(starts=starts, widths=(width,) * len(starts), deferred=False)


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
    walk, query_tiles = arguments.walk(problem, config.queries, config.step, by_query=True)
    packs = problem.kv_heads * -(-problem.group // config.heads)
    own_packs, sharers = (packs, 1) if problem.lists_vary(1, by_query=True) else (1, packs)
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
    merge = _merge_launch(problem, task, work, merging_for(problem, work, rows), sharers, unchecked)
    return steps + Steps((merge,), tuple(scratch))


def _merge_launch(
    problem: Problem, task: Task, work: Work, merging: Merging, sharers: Size, statuses: Tensor | None
) -> Launch:
    device = problem.device
    results = task.results._replace(out=_first_cell(task.results.out, merging))
    partials = task.partials._replace(weighted=_first_cell(task.partials.weighted, merging))
    tree = {
        "task": Merge(results, partials, task.scoring.to_log2, task.walk, task.packing, merging, can_overlap(device)),
        "splitting": work.splitting,
        "statuses": (Pointer(statuses), Scalar(statuses.numel)) if statuses else (),
    }
    options = {"num_warps": max(1, (1 << merging.lane_bits) // device.wave_size), **overlap_options(device)}
    options |= ASSERTING if statuses else {}
    if device.vendor is Vendor.NVIDIA:
        # Without a number, ptxas saves registers by waiting for one slot before it asks for the next.
        options["maxnreg"] = _MERGE_REGISTERS
    return triton_launch("decode_merge", merge_kernel.merge, tree, (work.merges * sharers * merging.crew,), **options)
