"""Which calls the streaming kernel can take, and its launch."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import torch

from flexind.templates.decode.config import DecodeConfig, streamed_widths
from flexind.templates.decode.jobs import Splitting
from flexind.templates.decode.kernels import Task
from flexind.templates.decode.stream_kernel import LINE, stream
from flexind.templates.decode.stream_plan import Streaming
from flexind.templates.decode.work import can_pool
from flexind.templates.hopper import arguments as hopper
from flexind.templates.launch import Pointer
from flexind.templates.mods.program import Mod, Node, in_order, loads
from flexind.templates.portable import arguments
from flexind.templates.portable.forward_kernel import Inputs
from flexind.templates.portable.tiles import Matrix
from flexind.templates.problem import Problem
from flexind.templates.steps import Steps
from flexind.templates.tensor import Size, Tensor, broadcast, has_aligned_rows

_MOST_MASK_ROWS = 8
_MOST_MASK_OPERATIONS = 1000
_REGISTERS, _COPIER_REGISTERS, _PLANNER_REGISTERS = 128, 120, 88
"""The first is the average, which leaves room for a program of the merge. The consumer has what the others leave."""


def can_stream(problem: Problem, config: DecodeConfig) -> bool:
    inputs = problem.query, problem.key, problem.value
    plain = all(t.dtype == problem.query.dtype and t.dtype.itemsize == 2 and t.sizes[3] % 8 == 0 for t in inputs)
    # The consumer waits for each load of the score_mod, so the planner must have brought it near.
    near = _loaded_by_key(problem.score_mod) <= _loaded_by_key(problem.mask_mod)
    mask, score = (in_order(mod.roots) if mod else [] for mod in (problem.mask_mod, problem.score_mod))
    mask_rows = config.heads * config.queries // _rows_alike(problem, config)
    light = mask_rows <= _MOST_MASK_ROWS and mask_rows * len(mask) <= _MOST_MASK_OPERATIONS
    # ptxas can crash on a subroutine in a warpgroup that is short of registers. A mask divides and roots with one.
    inline = not any(map(_calls_subroutine, (*mask, *score))) and all(node.op not in ("div", "sqrt") for node in mask)
    aligned = all(has_aligned_rows(tensor, problem.sizes) for tensor in inputs)
    return plain and near and light and inline and aligned and can_pool(problem, config)


def _calls_subroutine(node: Node) -> bool:
    divides_long = node.op in ("floordiv", "mod") and node.dtype == torch.int64 and node.args[1].op != "constant"
    return divides_long or node.dtype == torch.float64 or node.op in ("sin", "cos")


def _loaded_by_key(mod: Mod | None) -> set[Tensor]:
    """Each mod has a name of its own for a tensor that both capture."""
    return {replace(load.value, name="") for load in loads(mod) if load.depends_on & {"kv", "score"}}


def _rows_alike(problem: Problem, config: DecodeConfig) -> int:
    read = problem.mask_mod.depends_on if problem.mask_mod else ()
    return 1 if "h" in read else config.heads if "q" in read else config.heads * config.queries


def splits_lines(problem: Problem) -> bool:
    """Whether rows of keys or values begin or end inside a line of the caches."""
    return any(dim % LINE.value != 0 for dim in (problem.qk_dim, problem.v_dim))


def straddles(problem: Problem) -> bool:
    """Whether a row may touch one such line more than its length needs."""
    return any(-dim % LINE.value + math.gcd(dim, LINE.value) < LINE.value for dim in (problem.qk_dim, problem.v_dim))


def _skew(problem: Problem, tensor: Tensor) -> int:
    """Zero unless all the rows of a head begin at the same place in a line."""
    by_head, by_key = map(problem.sizes.hint, tensor.strides[1:3])
    return by_head % LINE.value if by_key % LINE.value == 0 and by_head % 8 == 0 else 0


def _widened(matrix: Matrix, skew: int) -> Matrix:
    widths = streamed_widths(matrix.dim)
    return matrix._replace(starts=(0, *itertools.accumulate(widths[:-1])), widths=widths, rotates=skew != 0)


def stream_steps(problem: Problem, config: DecodeConfig, task: Task, splitting: Splitting, programs: Size) -> Steps:
    """Its scratch is the statuses."""
    # Only as 0 is the stride of an axis of size 1 sure to keep the rows' alignment.
    inputs = [broadcast(tensor, tensor.sizes) for tensor in (problem.query, problem.key, problem.value)]
    query, key, value = (arguments.matrix(problem, tensor) for tensor in inputs)
    key_skew, value_skew = (_skew(problem, tensor) for tensor in inputs[1:])
    tiling, statuses = config.tiling, Tensor.contiguous("decode_statuses", torch.int32, (2 * programs,))
    # Blocks of several tiles end in empty ones, and a round should still outlast the planning of the next.
    round_tiles = 8 if problem.sparsity and problem.sparsity.kv_block > tiling.stepped else 4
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
        "registers": (_COPIER_REGISTERS, _PLANNER_REGISTERS),
    }
    launch = hopper.launch("decode_stream", stream, tree, programs, _REGISTERS, fetches_lines=splits_lines(problem))
    return Steps((launch,), (statuses,))
