"""Guesses a forward's backward, which autograd lowers only when it runs, so that their kernels compile together.

Kernels are found again by their text. A wrong guess is never launched.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import sympy
import torch
from torch import fx
from torch._inductor.virtualized import V

from flexind.lowerings import mods
from flexind.lowerings.mods import Capture
from flexind.lowerings.nodes import positional
from flexind.lowerings.operands import once
from flexind.lowerings.options import Options
from flexind.templates.device import Vendor
from flexind.templates.launch import Launch
from flexind.templates.mods.build import argument
from flexind.templates.mods.program import Mod
from flexind.templates.mods.ranges import Domain
from flexind.templates.problem import Backward, Forward, Problem, Unsupported, score_dtype
from flexind.templates.select import select
from flexind.templates.tensor import Size, Sizes, Tensor

_JOINT = "flexind_joint"


def note_joint_graphs(graph: fx.Graph) -> None:
    """Leaves the graph of each score_mod's gradient on its forward, before the two go to separate graphs."""
    for backward in graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention_backward):
        source, joint = positional(backward)[3], positional(backward)[8]
        while source.target is not torch.ops.higher_order.flex_attention and source.all_input_nodes:
            source = source.all_input_nodes[0]
        source.meta[_JOINT] = getattr(graph.owning_module, joint.target)


def backward_launches(call: Forward, options: Options, captures: Sequence[Capture]) -> Sequence[Launch]:
    """`captures` are those of flex_attention's score_mod. Layers that are alike share one guess."""
    problem = call.problem
    if V.graph.is_inference or V.graph.is_backward or problem.device.vendor is not Vendor.NVIDIA:
        return ()

    def guess() -> Sequence[Launch]:
        try:
            return select(_likely_backward(call, captures), options.template).launches
        except (Unsupported, ValueError):  # The backward reports these, if it ever runs.
            return ()

    return once(("backward", problem.query, problem.key, problem.value, problem.score_mod, problem.mask_mod), guess)


def _likely_backward(call: Forward, captures: Sequence[Capture]) -> Backward:
    """Gradients lie as their tensors do, and lists by key as those by query."""
    sparsity = call.problem.sparsity and replace(call.problem.sparsity, by_key=call.problem.sparsity.by_query)
    problem = replace(call.problem, sizes=_Unguarded(call.problem.sizes), sparsity=sparsity)
    score_grad = problem.score_mod and _likely_score_grad(problem, captures)

    def gradient(tensor: Tensor) -> Tensor:
        return replace(tensor, name=f"grad_{tensor.name}", dtype=problem.query.dtype)

    grads = map(gradient, (problem.query, problem.key, problem.value))
    return Backward(problem, call.out, call.lse_log2, gradient(call.out), None, score_grad, *grads)


def _likely_score_grad(problem: Problem, captures: Sequence[Capture]) -> Mod:
    dtype = score_dtype(problem.query.dtype)
    if (joint := V.graph.current_node.meta.get(_JOINT)) is None:
        return Mod(argument("grad", dtype).node)  # SDPA only adds its mask.
    sums = [
        Tensor.contiguous(f"grad_capture_{i}", dtype, capture.sizes) if isinstance(capture, Tensor) else None
        for i, capture in enumerate(captures)
    ]
    return mods.score_grad(joint, captures, sums, Domain.of(problem))


@dataclass(frozen=True)
class _Unguarded:
    """A guess must not narrow the inputs that the graph accepts."""

    sizes: Sizes

    def hint(self, size: Size) -> int:
        return self.sizes.hint(size)

    def known(self, claim: sympy.Basic | bool) -> bool:
        return self.sizes.known(claim)

    def guard(self, claim: sympy.Basic | bool) -> bool:
        claim = sympy.sympify(claim)
        return bool(claim.xreplace({symbol: self.hint(symbol) for symbol in claim.free_symbols}))
