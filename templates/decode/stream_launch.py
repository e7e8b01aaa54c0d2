"""Which calls the streaming kernel can take, and its launch."""

from __future__ import annotations

import itertools
from dataclasses import replace

import torch

from flexind.templates.decode.config import LINE_BYTES, DecodeConfig, streamed_widths
from flexind.templates.decode.jobs import Splitting
from flexind.templates.decode.kernels import Task
from flexind.templates.decode.stream_kernel import stream
from flexind.templates.decode.stream_plan import Skew, Streaming
from flexind.templates.decode.work import can_pool
from flexind.templates.hopper import arguments as hopper
from flexind.templates.launch import Pointer
from flexind.templates.mods.program import Mod, Node, in_order, loads
from flexind.templates.mods.triton import under_a_step
from flexind.templates.portable.forward_kernel import Inputs
from flexind.templates.portable.tiles import Matrix
from flexind.templates.problem import Problem
from flexind.templates.steps import Steps
from flexind.templates.tensor import Size, Tensor, has_aligned_rows

_MOST_MASK_ROWS = 8
_MOST_MASK_OPERATIONS = 1000
_FEW_REGISTERS, _ALL_REGISTERS = 96, 128
"""For each thread. The first leaves room for programs of the merge."""
_WIDENED_DTYPES = torch.float8_e4m3fn, torch.float8_e5m2
_SECTOR_BYTES = 32


def can_stream(problem: Problem, config: DecodeConfig) -> bool:
    inputs = problem.query, problem.key, problem.value
    typed = problem.query.dtype.itemsize == 2 and all(
        t.dtype in (problem.query.dtype, *_WIDENED_DTYPES) for t in inputs
    )
    # The scorer waits for each load of the score_mod, so the planner must have brought it near.
    near = _loaded_by_key(problem.score_mod) <= _loaded_by_key(problem.mask_mod)
    mask, score = (in_order(mod.roots) if mod else [] for mod in (problem.mask_mod, problem.score_mod))
    mask_rows = config.heads * config.queries // _rows_alike(problem, config)
    light = mask_rows <= _MOST_MASK_ROWS and mask_rows * len(mask) <= _MOST_MASK_OPERATIONS
    # ptxas can crash on a subroutine in a warpgroup that is short of registers. Exact quotients and roots call one.
    exact = under_a_step((*mask, *score))
    inline = not any(map(_calls_subroutine, (*mask, *score))) and all(node.op not in ("div", "sqrt") for node in exact)
    aligned = all(has_aligned_rows(t, problem.sizes) and _row_bytes(t) % 16 == 0 for t in inputs)
    return typed and near and light and inline and aligned and can_pool(problem, config)


def _calls_subroutine(node: Node) -> bool:
    divides_long = node.op in ("floordiv", "mod") and node.dtype == torch.int64 and node.args[1].op != "constant"
    return divides_long or node.dtype == torch.float64 or node.op in ("sin", "cos")


def _loaded_by_key(mod: Mod | None) -> set[Tensor]:
    """Each mod has a name of its own for a tensor that both capture."""
    return {replace(load.value, name="") for load in loads(mod) if load.depends_on & {"kv", "score"}}


def _rows_alike(problem: Problem, config: DecodeConfig) -> int:
    read = problem.mask_mod.depends_on if problem.mask_mod else ()
    return 1 if "h" in read else config.heads if "q" in read else config.heads * config.queries


def _row_bytes(tensor: Tensor) -> int:
    return int(tensor.sizes[3]) * tensor.dtype.itemsize


def splits_lines(problem: Problem) -> bool:
    """Whether rows of keys or values begin or end inside a line of the caches."""
    return any(_row_bytes(tensor) % LINE_BYTES != 0 for tensor in (problem.key, problem.value))


def widens(problem: Problem) -> bool:
    return problem.key.dtype in _WIDENED_DTYPES or problem.value.dtype in _WIDENED_DTYPES


def _skew(problem: Problem, tensor: Tensor) -> Skew:
    """Its step is zero unless all the rows of a head begin at the same place in a line, or for fp8 in a sector.

    Short rows of fp8 move within a sector only, since the padding that they move into must be widened too.
    """
    itemsize = tensor.dtype.itemsize
    by_head, by_key = (problem.sizes.hint(stride) * itemsize for stride in tensor.strides[1:3])
    by_line = itemsize == 2 or (_row_bytes(tensor) > LINE_BYTES and by_key % LINE_BYTES == 0)
    period = LINE_BYTES if by_line else _SECTOR_BYTES
    step = by_head % period if by_key % period == 0 and by_head % 16 == 0 else 0
    return Skew(step // itemsize, period // itemsize)


def _widened(matrix: Matrix, skew: Skew) -> Matrix:
    widths = streamed_widths(matrix.dim)
    return matrix._replace(starts=(0, *itertools.accumulate(widths[:-1])), widths=widths, rotates=skew.step != 0)


def stream_steps(problem: Problem, config: DecodeConfig, task: Task, splitting: Splitting, programs: Size) -> Steps:
    """Its scratch is the statuses."""
    query, key, value, _ = task.inputs
    key_skew, value_skew = _skew(problem, problem.key), _skew(problem, problem.value)
    tiling, statuses = config.tiling, Tensor.contiguous("decode_statuses", torch.int32, (2 * programs,))
    # Blocks of several tiles end in empty ones, and a round should still outlast the planning of the next.
    round_tiles = 8 if problem.sparsity and problem.sparsity.kv_block > tiling.stepped else 4
    registers = _ALL_REGISTERS if tiling.held > (8 if widens(problem) else 16) else _FEW_REGISTERS
    tree = {
        "task": task._replace(
            inputs=Inputs(
                _widened(query, key_skew), _widened(key, key_skew), _widened(value, value_skew), problem.group
            ),
            results=task.results._replace(out=_widened(task.results.out, value_skew)),
            partials=task.partials._replace(weighted=_widened(task.partials.weighted, value_skew)),
        ),
        "splitting": splitting,
        "streaming": Streaming(
            tiling.stepped,
            tiling.stages,
            round_tiles,
            _rows_alike(problem, config),
            key_skew,
            value_skew,
        ),
        "statuses": Pointer(statuses, writes=True),
        "registers": (registers, _FEW_REGISTERS, _FEW_REGISTERS),
    }
    # Neighbouring heads share split lines, and their programs drift too far apart for lines that are evicted first.
    policy = "keep_stores" if splits_lines(problem) else "drop_copies"
    launch = hopper.launch("decode_stream", stream, tree, programs, registers, l2_policy=policy)
    return Steps((launch,), (statuses,))
