"""Guesses a forward's backward, which autograd lowers only when it runs, so that their kernels compile together.

Kernels are found again by their text. A wrong guess is never launched, and costs only time that was idle.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

import sympy
from torch._inductor.virtualized import V

from flexind import fallbacks
from flexind.lowerings.operands import Operands, once
from flexind.lowerings.options import Options
from flexind.templates.device import Vendor
from flexind.templates.launch import Recipe
from flexind.templates.mods.build import argument
from flexind.templates.mods.program import Mod
from flexind.templates.problem import Backward, Forward, Unsupported, score_dtype
from flexind.templates.select import select
from flexind.templates.tensor import Size, Sizes, Tensor


def expect_backward(operands: Operands, call: Forward, recipe: Recipe, options: Options) -> None:
    if V.graph.is_inference or V.graph.is_backward or operands.device.vendor is not Vendor.NVIDIA:
        return

    def expect() -> None:
        with contextlib.suppress(Unsupported):
            fallbacks.expect(select(_likely_backward(call), options.template).launches, operands.torch_device)

    once(("backward of", *(launch.kernel for launch in recipe.launches)), expect)


def _likely_backward(call: Forward) -> Backward:
    """Gradients lie as their tensors do, lists by key as those by query, and a score_mod only adds a bias."""
    sparsity = call.problem.sparsity and replace(call.problem.sparsity, by_key=call.problem.sparsity.by_query)
    problem = replace(call.problem, sizes=_Unguarded(call.problem.sizes), sparsity=sparsity)
    dtype = problem.query.dtype
    score_grad = problem.score_mod and Mod(argument("grad", score_dtype(dtype)).node)

    def gradient(tensor: Tensor) -> Tensor:
        return replace(tensor, name=f"grad_{tensor.name}", dtype=dtype)

    grads = map(gradient, (problem.query, problem.key, problem.value))
    return Backward(problem, call.out, call.lse_log2, gradient(call.out), None, score_grad, *grads)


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
