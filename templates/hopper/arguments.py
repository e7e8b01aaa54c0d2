"""The records that both kernels read, built from a problem."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.utils._sympy.functions import Min

from flexind.templates.entry import Value, triton_launch
from flexind.templates.hopper.queue import Queue
from flexind.templates.launch import Descriptor, Launch, Pointer, Scalar
from flexind.templates.mods.program import loads
from flexind.templates.plan import Planned
from flexind.templates.plan.patches import Patches
from flexind.templates.problem import Problem, Unsupported
from flexind.templates.tensor import Size, Tensor, has_aligned_rows

_L2_SHARE = 0.4
"""Each half of the cache keeps its own copy of what its multiprocessors read."""
_MOST_LOADS = 16


def check_dtypes(problem: Problem) -> None:
    dtypes = {problem.query.dtype, problem.key.dtype, problem.value.dtype}
    if dtypes not in ({torch.bfloat16}, {torch.float16}):
        raise Unsupported(f"it takes bf16 or fp16 throughout, not {' and '.join(sorted(map(str, dtypes)))}")


def check_score_mod(problem: Problem) -> None:
    count = len(loads(problem.score_mod))
    if count > _MOST_LOADS:
        raise Unsupported(f"its registers have no room for a score_mod that makes {count} loads")


def descriptors(
    problem: Problem,
    tensor: Tensor,
    rows: int,
    parts: tuple[int, ...],
    patches: Patches | None = None,
    *,
    writes: bool = False,
) -> tuple[Descriptor, ...]:
    if not has_aligned_rows(tensor, problem.sizes):
        raise Unsupported(f"the rows of {tensor.name} are not contiguous, or do not begin at multiples of 16 bytes")
    box: tuple[int, ...] = (rows,)
    if patches is not None:
        (batch, heads, _, dim), step = tensor.sizes, tensor.strides[2]
        sizes = (batch, heads, patches.height, patches.width, dim)
        tensor = replace(tensor, sizes=sizes, strides=(*tensor.strides[:2], patches.width * step, step, 1))
        box = (rows // patches.columns, patches.columns)
    return tuple(Descriptor(tensor, (1, 1, *box, width), writes) for width in parts)


def launch(name: str, body: Value, tree: dict[str, Value], blocks: Size, registers: int, **options: Value) -> Launch:
    """Of a Gluon kernel, whose threads begin with this many registers."""
    return triton_launch(
        name, body, tree, (blocks,), language="gluon", num_warps=4, maxnreg=registers, launch_pdl=True, **options
    )


def queue(problem: Problem, planned: Planned, heads: Size, *, step_bytes: int, sharing: int) -> tuple[Queue, Size]:
    """The queue, and the number of blocks that work through it."""
    pairs = problem.batch * heads
    cached_steps = int(problem.device.l2_bytes * _L2_SHARE) // step_bytes
    jobs = Queue(Pointer(planned.flags, writes=True), *map(Scalar, (heads, pairs, cached_steps, sharing)))
    return jobs, Min(pairs * planned.lines, problem.device.multiprocessors)
