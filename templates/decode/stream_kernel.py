"""Decoding on sm_90, with one unbroken stream of loads through all the lines of a share.

Four warpgroups pass tiles along: one plans them, one copies them, one scores the keys, and one sums the values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flexind.templates.decode.jobs import Share, Splitting, pooled_share
from flexind.templates.decode.kernels import Task
from flexind.templates.decode.stream_attend import Weighed, make_weighed, score_tiles, sum_tiles
from flexind.templates.decode.stream_copy import Rings, copy_tiles, make_rings
from flexind.templates.decode.stream_plan import Streaming, plan
from flexind.templates.overlap import follow_previous_kernel
from flexind.templates.triton_compat import share_functions_with_workers


@gluon.jit
def _member(
    task: Task,
    splitting: Splitting,
    streaming: Streaming,
    rings: Rings,
    weighed: Weighed,
    share: Share,
    statuses: gl.tensor,
    number: gl.constexpr,
) -> None:
    program, sharer = gl.program_id(0) // task.packing.sharers, gl.program_id(0) % task.packing.sharers
    if number == 3:
        gl.store(statuses + 2 * gl.program_id(0), plan(task, splitting, streaming, rings.plans, share, sharer))
    elif number == 2:
        copy_tiles(task, streaming, rings, sharer)
    elif number == 1:
        gl.store(statuses + 2 * gl.program_id(0) + 1, score_tiles(task, streaming, rings, weighed, sharer))
    else:
        sum_tiles(task, splitting, streaming, rings, weighed, program, sharer)


@gluon.jit
def stream(task: Task, splitting: Splitting, streaming: Streaming, statuses: gl.tensor, registers: gl.tuple) -> None:
    """Each program stores two statuses. The `registers` are the scorer's, the copier's and the planner's."""
    rings, weighed = make_rings(task, streaming), make_weighed(task, streaming)
    follow_previous_kernel()
    lanes = gl.arange(0, splitting.lines_at_once, gl.BlockedLayout([splitting.lines_at_once // 32], [32], [4], [0]))
    share = pooled_share(task.packing, task.walk, splitting, gl.program_id(0) // task.packing.sharers, lanes)
    share_functions_with_workers()
    gl.warp_specialize(
        [(_member, (task, splitting, streaming, rings, weighed, share, statuses, number)) for number in (0, 1, 2, 3)],
        (4, 4, 4),
        registers,
    )
