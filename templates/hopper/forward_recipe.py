"""The launches of a forward."""

from __future__ import annotations

from flexind.templates.entry import triton_launch, view
from flexind.templates.hopper import arguments, forward_kernel, rows
from flexind.templates.hopper.config import ROWS, ForwardConfig, forward_config
from flexind.templates.hopper.forward_kernel import Inputs, Outputs
from flexind.templates.launch import Pointer, Recipe
from flexind.templates.plan import Tiling, plan
from flexind.templates.problem import Forward


def forward(call: Forward, config: ForwardConfig | None = None) -> Recipe:
    problem = call.problem
    arguments.check_dtypes(problem)
    config = config or forward_config(problem)
    planned = plan(problem, Tiling(config.consumers * ROWS, config.keys, holds_keys=False))
    step_bytes = 2 * config.keys * (problem.qk_dim + problem.v_dim)
    jobs, blocks = arguments.queue(problem, planned, problem.heads, step_bytes=step_bytes, sharing=problem.group)
    scores = arguments.scores(problem, planned, reports_faults=True)
    tree = {
        "inputs": Inputs(
            arguments.descriptors(problem, problem.query, ROWS, config.qk_parts),
            arguments.descriptors(problem, problem.key, config.keys, config.qk_parts),
            arguments.descriptors(problem, problem.value, config.keys, config.v_parts),
        ),
        "outputs": Outputs(
            arguments.descriptors(problem, call.out, ROWS, config.v_parts, writes=True),
            view(call.lse_log2, problem.sizes, writes=True),
            call.max_log2 and view(call.max_log2, problem.sizes, writes=True),
        ),
        "jobs": jobs,
        "scores": scores,
        "config": config,
    }
    registers = 168 if config.consumers == 2 else 128
    main = triton_launch(
        "hopper_forward", forward_kernel.forward, tree, (blocks,), language="gluon", num_warps=4, maxnreg=registers
    )
    launches = [planned.launch, main]
    if scores.flags is not None:
        flags = {"flags": Pointer(planned.flags, writes=True)}
        launches.append(triton_launch("check_indices", rows.check_fault, flags, (1,), num_warps=1, debug=True))
    return Recipe("hopper", config, tuple(launches), planned.scratch)
