"""How a merge is shared out among lanes and programs, and its launch."""

from __future__ import annotations

import math

from triton import next_power_of_2

from flexind.templates.decode import merge_kernel
from flexind.templates.decode.kernels import Task
from flexind.templates.decode.merge_kernel import Merge, Merging
from flexind.templates.decode.work import Work
from flexind.templates.device import Vendor
from flexind.templates.entry import triton_launch
from flexind.templates.launch import Launch, Pointer, Scalar
from flexind.templates.overlap import can_overlap, overlap_options
from flexind.templates.portable.errors import ASSERTING
from flexind.templates.portable.tiles import Matrix
from flexind.templates.problem import Problem
from flexind.templates.tensor import Size, Tensor

_SUMS_AT_ONCE, _LEAST_SLOTS, _MOST_SLOTS = 64, 4, 16
"""That a lane reads."""
_VECTOR = 4
_REGISTERS = 128


def merge_launch(problem: Problem, task: Task, work: Work, sharers: Size, statuses: Tensor | None) -> Launch:
    """It also asserts on the `statuses`, which saves a launch."""
    device, merging = problem.device, _merging(problem, work, task.packing.heads * task.walk.held.tile)
    results = task.results._replace(out=_first_cell(task.results.out, merging))
    partials = task.partials._replace(weighted=_first_cell(task.partials.weighted, merging))
    tree = {
        "task": Merge(results, partials, task.scoring.to_log2, task.walk, task.packing, merging, can_overlap(device)),
        "splitting": work.splitting,
        "statuses": (Pointer(statuses), Scalar(statuses.numel)) if statuses else (),
    }
    options = {"num_warps": 1, **overlap_options(device)}
    options |= ASSERTING if statuses else {}
    if device.vendor is Vendor.NVIDIA:
        # Without a number, ptxas saves registers by waiting for one slot before it asks for the next.
        options["maxnreg"] = _REGISTERS
    return triton_launch("decode_merge", merge_kernel.merge, tree, (work.merges * sharers * merging.crew,), **options)


def _merging(problem: Problem, work: Work, rows: int) -> Merging:
    """A program is one warp, so that its lanes meet without shared memory."""
    lanes, jobs = problem.device.wave_size, 1 if work.splitting.pooled else next_power_of_2(work.most_jobs)
    slots = min(max(jobs // lanes, _LEAST_SLOTS), _MOST_SLOTS)
    together = min(max(jobs // slots, 1), lanes)
    cells_per_row = problem.v_dim // math.gcd(problem.v_dim, _SUMS_AT_ONCE // slots)
    return Merging(lanes.bit_length() - 1, slots, cells_per_row, -(-rows * cells_per_row * together // lanes))


def _first_cell(matrix: Matrix, merging: Merging) -> Matrix:
    """A cell is a few short runs of columns, so that neighbouring lanes read neighbouring vectors."""
    width = math.gcd(matrix.dim, _VECTOR)
    starts = tuple(range(0, matrix.dim, merging.cells_per_row * width))
    return matrix._replace(starts=starts, widths=(width,) * len(starts), deferred=False)
