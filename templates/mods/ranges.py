"""What the problem's sizes prove about a mod's integers: tests that cannot fail go, and int64 narrows to int32."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv

from flexind.templates.mods.build import Term, apply, clamp, constant, rebuild, rewrite, size
from flexind.templates.mods.primitives import PRIMITIVES
from flexind.templates.mods.program import INDICES, Mod, Node, Scatter, in_order
from flexind.templates.problem import Problem, score_dtype
from flexind.templates.tensor import Size, Sizes

# A symbolic size is guarded to stay below this, which leaves int32 room for sums and small multiples of it.
_USUAL_SIZE = 2**24
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minimum": min,
    "maximum": max,
    "floordiv": lambda dividend, divisor: max(dividend, 0) // max(divisor, 1),
    "shl": lambda value, count: value << min(max(count, 0), 63),
    "shr": lambda value, count: value >> min(max(count, 0), 63),
}
_CHOICES = {"minimum", "maximum", "where"}
# The low bits of their results depend on the low bits of their operands alone.
_MODULAR = {"add", "sub", "mul", "and", "or", "xor", "where"}


@dataclass(frozen=True)
class Domain:
    """The values that a mod's arguments take."""

    sizes: Sizes
    batch: Size
    heads: Size
    q_len: Size
    kv_len: Size
    score_dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, problem: Problem) -> Domain:
        dtype = score_dtype(problem.query.dtype)
        return cls(problem.sizes, problem.batch, problem.heads, problem.q_len, problem.kv_len, dtype)

    def extent(self, name: str) -> Size | None:
        """The bound of the index `name`, and of those named after it, such as "q_first"."""
        extents = dict(zip(INDICES, (self.batch, self.heads, self.q_len, self.kv_len), strict=True))
        return extents.get(name.removesuffix("_first").removesuffix("_last"))


class Range(NamedTuple):
    low: int
    high: int

    @classmethod
    def of(cls, dtype: torch.dtype) -> Range:
        return cls(0, 1) if dtype == torch.bool else cls(torch.iinfo(dtype).min, torch.iinfo(dtype).max)

    def fits(self, dtype: torch.dtype) -> bool:
        return Range.of(dtype).low <= self.low and self.high <= Range.of(dtype).high


class Ranges:
    """Bounds of integer nodes: as numbers, and in terms of symbolic sizes where numbers do not settle a question."""

    def __init__(self, domain: Domain) -> None:
        self.domain = domain
        self._exact: dict[Node, Range] = {}
        self._symbolic: dict[tuple[Node, bool], sympy.Expr] = {}
        self._ordered: dict[tuple[Node, Node, int], bool] = {}

    def of(self, node: Node) -> Range:
        return Range.of(node.dtype) if self.wraps(node) else self._exact[node]

    def wraps(self, node: Node) -> bool:
        """Whether the operation at the top of `node` may overflow."""
        if node not in self._exact:
            ready = all(arg in self._exact or arg.dtype.is_floating_point for arg in node.args)
            for each in [node] if ready else in_order([node]):
                if each not in self._exact and not each.dtype.is_floating_point:
                    self._exact[each] = self._derive(each)
        return not self._exact[node].fits(node.dtype)

    def at_most(self, left: Node, right: Node, gap: int = 0) -> bool:
        """Whether `left + gap <= right` is proven."""
        if (left, right, gap) not in self._ordered:
            self._ordered[left, right, gap] = self._prove_at_most(left, right, gap)
        return self._ordered[left, right, gap]

    def _prove_at_most(self, left: Node, right: Node, gap: int) -> bool:
        if self.of(left).high + gap <= self.of(right).low:
            return True
        if left.op in _CHOICES:
            return (any if left.op == "minimum" else all)(self.at_most(arg, right, gap) for arg in left.args[-2:])
        if right.op in _CHOICES:
            return (any if right.op == "maximum" else all)(self.at_most(left, arg, gap) for arg in right.args[-2:])
        slack = self._bound(right, upper=False) - self._bound(left, upper=True) - int(gap)
        return bool(slack >= 0) if slack.is_number else self.domain.sizes.known(slack >= 0)

    def _derive(self, node: Node) -> Range:
        anything = Range.of(node.dtype)
        if node.op == "constant":
            return Range(int(node.value), int(node.value))
        if node.op == "size":
            return self._of_size(node.value, anything)
        if node.op == "argument" and (extent := self.domain.extent(node.value)) is not None:
            return Range(0, max(self._of_size(extent, anything).high - 1, 0))
        if node.op in ("argument", "load") or node.dtype == torch.bool or node.args[0].dtype.is_floating_point:
            return anything
        return _combine(node.op, [self.of(arg) for arg in node.args]) or anything

    def _of_size(self, value: Size, anything: Range) -> Range:
        value, sizes = sympy.sympify(value), self.domain.sizes
        if value.is_number:
            return Range(int(value), int(value))

        def holds(claim: sympy.Basic) -> bool:
            return sizes.known(claim) or (abs(sizes.hint(value)) <= _USUAL_SIZE and sizes.guard(claim))

        low = next((least for least in (1, 0) if sizes.known(value >= least)), None)
        if low is None:
            low = -_USUAL_SIZE if holds(value >= -_USUAL_SIZE) else anything.low
        return Range(low, _USUAL_SIZE if holds(value <= _USUAL_SIZE) else anything.high)

    def _bound(self, node: Node, *, upper: bool) -> sympy.Expr:
        if (node, upper) not in self._symbolic:
            found = None if self.wraps(node) else self._derive_bound(node, upper)
            self._symbolic[node, upper] = sympy.sympify(self.of(node)[upper] if found is None else found)
        return self._symbolic[node, upper]

    def _derive_bound(self, node: Node, upper: bool) -> Size | None:
        if node.op == "size":
            return node.value
        if node.op == "argument":
            extent = self.domain.extent(node.value)
            return extent - 1 if upper and extent is not None else None
        if node.op == "load" or not node.args or not all(is_integer(arg) for arg in node.args):
            return None
        left, right = node.args[0], node.args[-1]
        if node.op == "cast":
            return self._bound(left, upper=upper)
        if node.op == "add":
            return self._bound(left, upper=upper) + self._bound(right, upper=upper)
        if node.op == "sub":
            return self._bound(left, upper=upper) - self._bound(right, upper=not upper)
        if node.op == "mul" and right.op == "constant":
            return self._bound(left, upper=upper == (right.value > 0)) * right.value
        if node.op == "mul" and min(self.of(left).low, self.of(right).low) >= 0 and upper:
            return self._bound(left, upper=True) * self._bound(right, upper=True)
        if node.op in ("floordiv", "shr") and right.op == "constant":
            divisor = right.value if node.op == "floordiv" else 2**right.value
            return FloorDiv(self._bound(left, upper=upper), sympy.Integer(divisor))
        if node.op == "mod" and upper:
            return self._bound(right, upper=True) - 1
        if node.op == ("minimum" if upper else "maximum"):
            return self._bound(left if right.depends_on else right, upper=upper)
        return None


def is_integer(node: Node) -> bool:
    return node.dtype in (torch.int32, torch.int64)


def _combine(op: str, operands: list[Range]) -> Range | None:
    """The range of a result, were integers unbounded."""
    first, last = operands[0], operands[-1]
    if op in _MONOTONIC:
        corners = [_MONOTONIC[op](left, right) for left in first for right in last]
        return Range(min(corners), max(corners))
    if op == "cast":
        return first
    if op == "where":
        return Range(min(operands[1].low, last.low), max(operands[1].high, last.high))
    if op == "abs":
        return Range(max(first.low, -first.high, 0), max(-first.low, first.high))
    if op == "mod":
        return Range(0, max(min(first.high, last.high - 1), 0))
    if op == "and" and max(first.low, last.low) >= 0:
        return Range(0, min(operand.high for operand in operands if operand.low >= 0))
    if op in ("and", "or", "xor"):
        span = 2 ** max(max(~operand.low, operand.high).bit_length() for operand in operands)
        return Range(0 if min(first.low, last.low) >= 0 else -span, span - 1)
    return None


def _decide(node: Node, ranges: Ranges) -> Node:
    """Replaces a comparison or a choice whose outcome is proven."""
    if is_integer(node) and ranges.of(node).low == ranges.of(node).high:
        return constant(ranges.of(node).low, node.dtype).node
    if node.op not in PRIMITIVES or not all(is_integer(arg) for arg in node.args):
        return node
    left, right = node.args[0], node.args[-1]
    if node.op == "abs" and ranges.of(left).low >= 0:
        return left
    if node.op == "mod" and ranges.at_most(left, right, 1):
        return left
    if node.op in ("minimum", "maximum"):
        for lesser, greater in ((left, right), (right, left)):
            if ranges.at_most(lesser, greater):
                return lesser if node.op == "minimum" else greater
    if node.op in ("lt", "le"):
        if ranges.at_most(left, right, node.op == "lt"):
            return constant(True, torch.bool).node
        if ranges.at_most(right, left, node.op == "le"):
            return constant(False, torch.bool).node
    return node


def _narrow(node: Node, ranges: Ranges) -> Node:
    """Computes in int32 what fits it. The result keeps its dtype."""
    wide = [arg for arg in node.args if arg.dtype == torch.int64]
    fitting = [arg for arg in wide if ranges.of(arg).fits(torch.int32)]

    def on_int32(chosen: list[Node]) -> list[Node]:
        return [Term(arg).to(torch.int32).node if arg in chosen else arg for arg in node.args]

    if node.op in ("load", "cast"):
        return rebuild(node, on_int32(fitting))
    if node.dtype == torch.int64 and ranges.of(node).fits(torch.int32):
        if node.op == "size":
            return size(node.value, torch.int32).to(torch.int64).node
        long_shift = node.op in ("shl", "shr") and ranges.of(node.args[1]).high >= 32
        if wide and (node.op in _MODULAR or (wide == fitting and not long_shift)):
            return Term(rebuild(node, on_int32(wide))).to(torch.int64).node
    if node.dtype == torch.bool and wide:
        return rebuild(node, on_int32(wide)) if wide == fitting else _compare_saturated(node, fitting, ranges)
    return node


def _compare_saturated(node: Node, fitting: list[Node], ranges: Ranges) -> Node:
    """In `kv < length[b]`, clamping the wide side once makes every lane's comparison an int32 one."""
    limits = Range.of(torch.int32)
    for small in fitting:
        (large,) = (arg for arg in node.args if arg is not small)
        inside = limits.low < ranges.of(small).low and ranges.of(small).high < limits.high
        if inside and (small.depends_on - large.depends_on) & {"q", "kv"}:
            sides = (Term(arg) if arg is small else clamp(Term(arg), *limits) for arg in node.args)
            return apply(node.op, *(side.to(torch.int32) for side in sides)).node
    return node


def simplify_nodes(roots: list[Node], domain: Domain) -> list[Node]:
    """The same values on the domain, in the same dtypes, at less cost."""
    ranges = Ranges(domain)
    decided = rewrite(roots, lambda node: _decide(node, ranges))
    narrowed = rewrite((decided[root] for root in roots), lambda node: _narrow(node, ranges))
    return [narrowed[decided[root]] for root in roots]


def simplify(mod: Mod, domain: Domain) -> Mod:
    new = dict(zip(mod.roots, simplify_nodes(list(mod.roots), domain), strict=True))
    ranges = Ranges(domain)

    def index(node: Node) -> Node:
        return Term(new[node]).to(torch.int32).node if ranges.of(new[node]).fits(torch.int32) else new[node]

    fault = mod.fault and new[mod.fault]
    scatters = (Scatter(each.target, tuple(map(index, each.indices)), new[each.value]) for each in mod.scatters)
    return Mod(new[mod.result], None if fault is None or Term(fault).constant is False else fault, tuple(scatters))
