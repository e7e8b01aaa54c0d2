"""The launches of a forward."""

from __future__ import annotations

import contextlib

from flexind.templates.entry import Value, view
from flexind.templates.hopper import arguments, forward_kernel, mod_steps, short_forward_kernel
from flexind.templates.hopper.config import ROWS, ForwardConfig, ShortConfig, forward_config, short_config
from flexind.templates.hopper.forward_ends import Inputs, Outputs
from flexind.templates.hopper.forward_kernel import Team
from flexind.templates.launch import Launch, Recipe
from flexind.templates.plan import Planned, Tiling, plan
from flexind.templates.plan.order import order_of
from flexind.templates.problem import Forward, Problem, Unsupported
from flexind.templates.steps import Steps

_REGISTERS = {2: (168, 232, 40), 3: (128, 160, 32)}
"""By the number of consumers: a thread's registers at launch, in a consumer and in the loader."""


def forward(call: Forward, config: ForwardConfig | ShortConfig | None = None) -> Recipe:
    problem = call.problem
    arguments.check_dtypes(problem)
    arguments.check_score_mod(problem)
    if config is None and (short := short_config(problem)):
        with contextlib.suppress(Unsupported):  # Its plan is four times as large.
            return forward(call, short)
    config = config or forward_config(problem)
    queries = ROWS if isinstance(config, ShortConfig) else config.consumers * ROWS
    by_query, by_key = (None, None) if isinstance(config, ShortConfig) else (config.query_patches, config.key_patches)
    order = order_of(problem, by_query, by_key, holds_keys=False)
    planned = plan(order.problem, Tiling(queries, config.keys, holds_keys=False))
    mods = mod_steps.for_forward(order.problem, planned)
    tree = {
        "inputs": Inputs(
            arguments.descriptors(problem, problem.query, ROWS, config.qk_parts, by_query),
            arguments.descriptors(problem, problem.key, config.keys, config.qk_parts, by_key),
            arguments.descriptors(problem, problem.value, config.keys, config.v_parts, by_key),
        ),
        "outputs": Outputs(
            arguments.descriptors(problem, call.out, ROWS, config.v_parts, by_query, writes=True),
            view(call.lse_log2, problem.sizes, writes=True),
            call.max_log2 and view(call.max_log2, problem.sizes, writes=True),
        ),
        "scores": mods.scores,
        "config": config,
    }
    if isinstance(config, ShortConfig):
        main = _short(problem, config, planned, tree)
    else:
        main = _persistent(problem, config, planned, tree)
    steps = planned.steps + Steps((*mods.before, main, *mods.after), mods.scratch)
    return (order.steps + steps).recipe("hopper", config, None if by_query else (queries, config.keys))


def _persistent(problem: Problem, config: ForwardConfig, planned: Planned, tree: dict[str, Value]) -> Launch:
    step_bytes = 2 * config.keys * (problem.qk_dim + problem.v_dim)
    jobs, blocks = arguments.queue(problem, planned, problem.heads, step_bytes=step_bytes, sharing=problem.group)
    workers, (average, each, loader) = config.consumers - 1, _REGISTERS[config.consumers]
    team = Team(tuple(range(config.consumers + 1)), (*[4] * workers, 1), (*[each] * workers, loader))
    tree |= {"jobs": jobs, "team": team}
    return arguments.launch("hopper_forward", forward_kernel.forward, tree, blocks, average)


def _short(problem: Problem, config: ShortConfig, planned: Planned, tree: dict[str, Value]) -> Launch:
    sharing = problem.group // config.heads_per_job
    heads = problem.kv_heads * sharing
    tree |= {"jobs": arguments.queue(problem, planned, heads, step_bytes=1, sharing=sharing)[0]}
    body, blocks = short_forward_kernel.forward, problem.batch * heads * planned.lines
    return arguments.launch("hopper_short_forward", body, tree, blocks, 168)
