"""The launches of a forward."""

from __future__ import annotations

from flexind.templates.entry import triton_launch, view
from flexind.templates.hopper import arguments, forward_kernel, mod_steps
from flexind.templates.hopper.config import ROWS, ForwardConfig, forward_config
from flexind.templates.hopper.forward_kernel import Inputs, Outputs, Team
from flexind.templates.launch import Recipe
from flexind.templates.plan import Tiling, plan
from flexind.templates.problem import Forward

_REGISTERS = {2: (168, 232, 40), 3: (128, 160, 32)}
"""By the number of consumers: a thread's registers at launch, in a consumer and in the loader."""


def forward(call: Forward, config: ForwardConfig | None = None) -> Recipe:
    problem = call.problem
    arguments.check_dtypes(problem)
    arguments.check_score_mod(problem)
    config = config or forward_config(problem)
    queries = config.consumers * ROWS
    planned = plan(problem, Tiling(queries, config.keys, holds_keys=False))
    step_bytes = 2 * config.keys * (problem.qk_dim + problem.v_dim)
    jobs, blocks = arguments.queue(problem, planned, problem.heads, step_bytes=step_bytes, sharing=problem.group)
    mods = mod_steps.for_forward(problem, planned)
    workers, (average, each, loader) = config.consumers - 1, _REGISTERS[config.consumers]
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
        "scores": mods.scores,
        "config": config,
        "team": Team(tuple(range(config.consumers + 1)), (*[4] * workers, 1), (*[each] * workers, loader)),
    }
    main = triton_launch(
        "hopper_forward", forward_kernel.forward, tree, (blocks,), language="gluon", num_warps=4, maxnreg=average
    )
    launches = (planned.launch, *mods.before, main, *mods.after)
    return Recipe("hopper", config, launches, (*planned.scratch, *mods.scratch), (queries, config.keys))
