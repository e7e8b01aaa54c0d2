"""How a problem's score_mod and its gradient reach the kernels, with the launches that they need around them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from flexind.templates.entry import triton_launch
from flexind.templates.hopper import relative
from flexind.templates.hopper.scores import Scores
from flexind.templates.launch import Launch, Pointer, Scalar
from flexind.templates.mods import fold
from flexind.templates.mods.build import Term, argument
from flexind.templates.mods.program import INDICES, Mod, Node
from flexind.templates.mods.triton import BoundMod, bind, bind_nodes
from flexind.templates.plan import Planned
from flexind.templates.portable.errors import checking
from flexind.templates.problem import LOG2_E, Problem
from flexind.templates.tensor import Tensor


@dataclass(frozen=True)
class ModSteps:
    scores: Scores
    score_grad: BoundMod | None = None
    before: tuple[Launch, ...] = ()
    after: tuple[Launch, ...] = ()
    scratch: tuple[Tensor, ...] = ()
    as_computed: Mod | None = None
    """With a table: the modified score as the kernels round it, from the bare dot product."""


def _exponent(problem: Problem, along: str, *, tabulate: bool) -> fold.Exponent:
    return fold.exponent(
        problem.score_mod, problem.scale, along, tabulate=tabulate, linear=not fold.may_be_huge(problem)
    )


def for_forward(problem: Problem, planned: Planned) -> ModSteps:
    folded = _exponent(problem, "kv", tabulate=True)
    steps = _with_table(problem, planned, folded, _scores(problem, planned, folded, "kv"), None)
    if folded.values is None or folded.values.fault is None:
        return steps
    flags = Pointer(planned.flags, writes=True)
    return replace(steps, scores=steps.scores._replace(flags=flags), after=(checking(planned.flags),))


def for_backward(problem: Problem, planned: Planned, score_grad: Mod | None) -> ModSteps:
    """Bad indices go unchecked: the forward has met the same ones."""
    grad = score_grad and fold.on_products(score_grad, problem.scale)
    tabulate = grad is None or fold.is_relative(grad.roots)
    folded = _exponent(problem, "q", tabulate=tabulate)
    scattered = grad if grad and grad.scatters and folded.relative else None
    steps = _with_table(problem, planned, folded, _scores(problem, planned, folded, "q"), scattered)
    if scattered:
        grad = replace(scattered, scatters=())
    if grad is None or grad.passes_gradient:
        return steps
    return replace(steps, score_grad=bind(grad, problem.sizes, "grad", fast=True))


def _scores(problem: Problem, planned: Planned, folded: fold.Exponent, along: str) -> Scores:
    in_values = folded.values is not None and along in folded.values.depends_on
    return Scores(
        plan=planned.plan,
        rule=planned.rule,
        factor=folded.factor,
        table=None,
        varying=folded.values and bind(folded.values, problem.sizes, "score", fast=True),
        linear=folded.linear and bind_nodes("linear_bias", INDICES, folded.linear, problem.sizes),
        positional=in_values or folded.linear is not None or folded.relative is not None,
        unbounded=folded.unbounded,
        flags=None,
    )


def _with_table(
    problem: Problem, planned: Planned, folded: fold.Exponent, scores: Scores, scattered: Mod | None
) -> ModSteps:
    if folded.relative is None:
        return ModSteps(scores)
    roots: tuple[Node, ...] = (folded.relative, *(scattered.roots if scattered else ()))
    by_batch, by_head = (any(index in root.depends_on for root in roots) for index in "bh")
    batch, heads = problem.batch if by_batch else 1, problem.heads if by_head else 1
    rule = planned.rule
    origin = planned.lines * (rule.held.tile // 8)
    blocks = origin + planned.plan.line_steps.value * (rule.stepped.tile // 8)
    values = Tensor.contiguous("bias_table", torch.float32, (batch * heads, blocks, relative.BLOCK.value))
    grads = scattered and replace(values, name="bias_table_grads")

    def table(*, writes: bool) -> relative.Table:
        numbers = map(Scalar, (blocks, origin, heads if by_batch else 0, int(by_head)))
        return relative.Table(
            Pointer(values, writes), Pointer(grads or values, writes or bool(grads)), bool(grads), *numbers
        )

    def over_table(name: str, body: object, *, writes: bool, **mods: BoundMod) -> Launch:
        extent = relative.Extent(Scalar(heads), Scalar(problem.q_len), Scalar(problem.kv_len), rule.holds_keys)
        programs = batch * heads * (blocks // relative.BLOCKS_AT_ONCE.value)
        return triton_launch(name, body, {"table": table(writes=writes), "extent": extent, **mods}, (programs,))

    bias = bind_nodes("relative_bias", INDICES, (folded.relative,), problem.sizes)
    steps = ModSteps(scores._replace(table=table(writes=False)), scratch=(values, *([grads] if grads else [])))
    score = (argument("score", torch.float32) + Term(folded.relative)) * (folded.factor / LOG2_E)
    fill = over_table("fill_bias_table", relative.fill, writes=True, bias=bias)
    steps = replace(steps, before=(fill,), as_computed=Mod(score.node))
    if scattered is None:
        return steps
    score_grad = bind(scattered, problem.sizes, "grad")
    return replace(
        steps, after=(over_table("scatter_bias_table", relative.scatter, writes=False, score_grad=score_grad),)
    )
