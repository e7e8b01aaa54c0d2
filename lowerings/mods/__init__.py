"""The FX graphs of a score_mod, its gradient and a mask_mod, as `Mod`s.

Captures are given in the order of the graph's placeholders: each a `Tensor`, a sympy expression or a number.
"""

from __future__ import annotations

from collections.abc import Sequence

import sympy
import torch
from torch import fx

from flexind.lowerings.mods import faults
from flexind.lowerings.mods.arrays import Array, Index, Scope, position
from flexind.lowerings.mods.translate import Translator
from flexind.lowerings.sizes import GraphSizes
from flexind.templates.mods.build import Term, argument, constant, load, working_dtype
from flexind.templates.mods.program import INDICES, Mod, Scatter
from flexind.templates.mods.ranges import Domain, simplify
from flexind.templates.problem import Unsupported
from flexind.templates.tensor import Sizes, Tensor

type Capture = Tensor | sympy.Basic | int | float


def score_mod(graph: fx.GraphModule, captures: Sequence[Capture], domain: Domain) -> Mod | None:
    """None if it leaves the score as it is."""
    scope, score = Scope(domain.sizes), argument("score", domain.score_dtype)
    outputs = Translator("score_mod", scope, rounds=False).run(graph, _inputs([score, *_indices()], captures, domain))
    result = _single(outputs[0], "score_mod").to(score.dtype)
    mod = simplify(Mod(result.node, faults.of_score(result, scope, domain)), domain)
    return None if mod == Mod(score.node) else mod


def mask_mod(graph: fx.GraphModule, captures: Sequence[Capture], domain: Domain) -> Mod | None:
    """None if it keeps every score."""
    scope = Scope(domain.sizes)
    outputs = Translator("mask_mod", scope, rounds=True).run(graph, _inputs(_indices(), captures, domain))
    mod = _mask(_single(outputs[0], "mask_mod").to(torch.bool), scope, domain)
    return None if mod == Mod(constant(True, torch.bool).node) else mod


def dense_mask(graph: fx.GraphModule, captures: Sequence[Capture], domain: Domain) -> Mod:
    """From a graph that takes only captures, and returns the whole (batch, heads, q_len, kv_len) mask."""
    scope = Scope(domain.sizes)
    outputs = Translator("mask_mod", scope, rounds=True).run(graph, _inputs([], captures, domain))
    return _mask(outputs[0].at(tuple(_indices())), scope, domain)


def score_grad(
    joint: fx.GraphModule, captures: Sequence[Capture], grads: Sequence[Tensor | None], domain: Domain
) -> Mod:
    """`grads` holds, for each capture, the tensor that its gradient is added to, if it has one."""
    scope, dtype = Scope(domain.sizes), domain.score_dtype
    inputs = _inputs([argument("score", dtype), *_indices(), argument("grad", dtype)], captures, domain)
    outputs = Translator("gradient of the score_mod", scope, rounds=False).run(joint, inputs, gradient=inputs[5])
    result = constant(0, dtype) if outputs[0] is None else _single(outputs[0], "score_mod").to(dtype)
    sums: dict[tuple[Tensor, Index], Term] = {}
    for target, gradient in zip(grads, outputs[1 + len(INDICES) :], strict=True):
        if target is not None and gradient is not None and 0 not in target.sizes:
            for index, value in scope.entries(gradient):
                sums[target, index] = sums.get((target, index), 0) + value.to(target.dtype)
    scatters = (Scatter(target, tuple(i.node for i in index), total.node) for (target, index), total in sums.items())
    # The forward has reported any fault. Here a quotient also stands outside the `where` that guarded it there.
    return simplify(Mod(result.node, None, tuple(scatters)), domain)


def _indices() -> list[Term]:
    return [argument(name).to(torch.int64) for name in INDICES]


def _inputs(arguments: Sequence[Term], captures: Sequence[Capture], domain: Domain) -> list[object]:
    scalars = [Array.full((), term) for term in arguments]
    return [*scalars, *(_captured(each, domain.sizes) if isinstance(each, Tensor) else each for each in captures)]


def _captured(tensor: Tensor, sizes: Sizes) -> Array:
    if tensor.dtype.is_complex:
        raise Unsupported(f"a mod captures a tensor of {tensor.dtype}")
    if 0 in tensor.sizes:
        return Array.full(tensor.sizes, constant(0, working_dtype(tensor.dtype)))
    if not sizes.guard(tensor.numel > 0):
        # An index out of range is clamped before it is reported, and there must be an element to clamp it to.
        GraphSizes().require(tensor.numel > 0, "index out of bounds: a mod captures an empty tensor")

    def at(index: Index) -> Term:
        return load(tensor, [position(0) if step == 0 else i for i, step in zip(index, tensor.strides, strict=True)])

    return Array.of(tensor.sizes, at)


def _single(output: object, role: str) -> Term:
    if not isinstance(output, Array) or any(extent != 1 for extent in output.shape):
        raise Unsupported(f"a {role} must return a tensor of one element")
    return output.at(tuple(position(0) for _ in output.shape))


def _mask(keep: Term, scope: Scope, domain: Domain) -> Mod:
    return simplify(Mod(keep.node, faults.of_mask(keep, scope, domain)), domain)
