"""Rewrites a score_mod so that a kernel spends the fewest instructions on each score.

Here the argument "score" is the bare dot product, and a kernel wants the modified score in base 2.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from flexind.templates.mods.build import Term, argument, clamp, constant, rewrite, substitute, where
from flexind.templates.mods.program import Mod, Node, in_order
from flexind.templates.problem import LOG2_E, Problem

_SCORE = argument("score", torch.float32)
_ZERO = constant(0, torch.float32)


@dataclass(frozen=True)
class Exponent:
    """The modified score in base 2: `factor * (values + slope * distance) + bias`."""

    factor: float
    """Positive, so the largest value is the largest score."""
    values: Mod | None = None
    """None for the dot product itself."""
    linear: tuple[Node, Node] | None = None
    """The bias at some point of a row, and the slope by which it goes on from there."""
    relative: Node | None = None
    """A bias that depends on `q - kv` alone, to be added to the dot product."""
    unbounded: bool = False
    """The values may be as large as a mask's -1e30. Fusing their product into a subtraction would then overflow."""


def exponent(mod: Mod | None, scale: float, along: str, *, tabulate: bool = False, linear: bool = True) -> Exponent:
    """`along` names the index that varies along a row of the kernel's tile."""
    scaled = on_products(mod or Mod(_SCORE.node), scale)
    inner, factor = _split_factor(Term(scaled.result))
    if scaled.fault is None and (affine := _affine(Term(scaled.result))) and affine[0] > 0:
        weight, bias = affine
        if bias == _ZERO:
            return Exponent(weight * LOG2_E)
        slope = _slope(bias, along)
        if linear and slope is not None and slope.constant != 0:
            return Exponent(weight * LOG2_E, linear=((bias * LOG2_E).node, (slope * (1 / weight)).node))
        if tabulate and slope is None and is_relative([bias.node]):
            return Exponent(weight * LOG2_E, relative=_saturating_product(bias, 1 / weight).node, unbounded=True)
    if inner.node.op == "tanh" and factor > 0:
        return Exponent(factor * LOG2_E, replace(scaled, result=inner.node))
    return Exponent(LOG2_E, scaled, unbounded=True)


def may_be_huge(problem: Problem) -> bool:
    """Whether a whole row may be pushed to something like -1e9, as masks that are written as biases do to padding."""
    return not problem.centred and problem.score_mod is not None and has_fill_value(problem.score_mod)


def has_fill_value(mod: Mod) -> bool:
    """Whether a large or unknown number reaches the result, other than as a small factor of a score or a distance."""
    fills: dict[Node, bool] = {}
    for node in in_order([mod.result]):
        is_float = node.dtype.is_floating_point
        if node.op == "constant":
            fills[node] = 1e3 <= abs(node.value) < math.inf
        elif node.op in ("load", "size"):
            fills[node] = is_float
        elif node.dtype == torch.bool or (node.op in ("mul", "div") and any(map(_is_graded, node.args))):
            fills[node] = False
        else:
            fills[node] = any(fills[arg] for arg in node.args)
        if (
            is_float
            and fills[node]
            and (node.op == "constant" or (node.op == "load" and node.depends_on & {"q", "kv"}))
        ):
            return True
    return fills[mod.result]


def _is_graded(node: Node) -> bool:
    """A score or a distance, as opposed to a mask's zero or one."""
    if "score" in node.depends_on:
        return True
    return bool(node.depends_on & {"q", "kv"}) and all(part.dtype != torch.bool for part in in_order([node]))


def _saturating_product(term: Term, factor: float) -> Term:
    """The lowest float hides a score, but unlike -inf it leaves a row of such scores its even weights."""
    largest = torch.finfo(torch.float32).max
    return where(abs(term) < math.inf, clamp(term * factor, -largest, largest), term)


def on_products(mod: Mod, scale: float) -> Mod:
    """The mod of the scaled dot product, with its chains of constant factors merged."""
    roots = substitute(mod.roots, {_SCORE.node: (_SCORE * float(scale)).node})
    merged = rewrite(roots, _merge_factors)
    return mod.with_roots(merged[root] for root in roots)


def is_relative(roots: Sequence[Node]) -> bool:
    """Whether the values ignore the score, and stay the same when the query and the key both move by one."""
    moves: dict[Node, float] = {}
    for node in in_order(roots):
        operands = [moves[arg] for arg in node.args]
        if node.op == "argument":
            moves[node] = {"q": 1, "kv": 1, "score": math.nan}.get(node.value, 0)
        elif not any(operands):
            moves[node] = 0
        elif node.op in ("add", "sub"):
            moves[node] = operands[0] + operands[1] if node.op == "add" else operands[0] - operands[1]
        elif node.op == "mul" and node.args[1].op == "constant" and not node.dtype.is_floating_point:
            moves[node] = operands[0] * node.args[1].value
        elif node.op in ("lt", "le", "eq") and operands[0] == operands[1]:
            moves[node] = 0
        else:
            keeps = node.op == "cast" and _keeps_values(node.args[0].dtype, node.dtype)
            moves[node] = operands[0] if keeps else math.nan
    return all(moves[root] == 0 for root in roots)


def _split_factor(term: Term) -> tuple[Term, float]:
    node = term.node
    if node.op in ("mul", "div") and node.depends_on & {"score", "grad"} and node.args[1].op == "constant":
        number = node.args[1].value
        if 1e-12 < abs(number) < 1e12:
            return Term(node.args[0]), number if node.op == "mul" else 1 / number
    return term, 1.0


def _merge_factors(node: Node) -> Node:
    if node.dtype != torch.float32 or node.op not in ("mul", "div") or not node.depends_on & {"score", "grad"}:
        return node
    inner, outer = _split_factor(Term(node))
    if inner.node != node:
        inner, factor = _split_factor(inner)
        return (inner * (factor * outer) if not math.isclose(factor * outer, 1, rel_tol=1e-7) else inner).node
    if node.op == "div":
        return node
    (left, first), (right, second) = (_split_factor(Term(arg)) for arg in node.args)
    return (left * right * (first * second)).node


def _affine(term: Term) -> tuple[float, Term] | None:
    """`weight` and `bias`, if the term is `weight * score + bias`."""
    if "score" not in term.node.depends_on:
        return 0.0, term
    if term == _SCORE:
        return 1.0, _ZERO
    inner, factor = _split_factor(term)
    if inner != term:
        found = _affine(inner)
        return found and (found[0] * factor, found[1] * factor)
    if term.node.op in ("add", "sub"):
        left, right = (_affine(Term(arg)) for arg in term.node.args)
        sign = 1 if term.node.op == "add" else -1
        return left and right and (left[0] + sign * right[0], left[1] + right[1] * sign)
    return None


def _slope(bias: Term, along: str) -> Term | None:
    """The derivative by an index, if it is the same everywhere."""
    slopes: dict[Node, Term] = {}
    for node in in_order([bias.node]):
        varying = [arg for arg in node.args if arg in slopes]
        if along not in node.depends_on:
            continue
        if node.op == "argument":
            slopes[node] = constant(1, torch.float32)
        elif node.op == "cast" and _keeps_values(node.args[0].dtype, node.dtype):
            slopes[node] = slopes[node.args[0]]
        elif node.op in ("add", "sub"):
            left, right = (slopes.get(arg, _ZERO) for arg in node.args)
            slopes[node] = left + right if node.op == "add" else left - right
        elif node.op == "mul" and len(varying) == 1 and node.dtype.is_floating_point:
            other = node.args[1] if node.args[0] in slopes else node.args[0]
            slopes[node] = slopes[varying[0]] * Term(other).to(torch.float32)
        elif node.op == "div" and node.args[1] not in slopes:
            slopes[node] = slopes[node.args[0]] / Term(node.args[1]).to(torch.float32)
        else:
            return None
    return slopes.get(bias.node, _ZERO)


def _keeps_values(source: torch.dtype, target: torch.dtype) -> bool:
    return target in (torch.float32, torch.float64) or (source, target) == (torch.int32, torch.int64)
