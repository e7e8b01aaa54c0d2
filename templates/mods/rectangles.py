"""What a mask does on a whole rectangle of queries and keys, found by interval arithmetic on its program."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from flexind.templates.mods.build import Term, apply, argument, constant, maximum, minimum, where
from flexind.templates.mods.program import Mod, Node, in_order
from flexind.templates.mods.ranges import Domain, Range, Ranges, simplify_nodes

CORNERS = ("b", "h", "q_first", "q_last", "kv_first", "kv_last")
"""The arguments of the tests. The last index of a side belongs to it, and lies inside the problem."""

_SIDES = frozenset(["q", "kv"])


@dataclass(frozen=True)
class Summary:
    """A further argument of the tests, `name`: the least or greatest value of `term` along one side."""

    name: str
    side: str
    """Either "q" or "kv". The term depends on it, and perhaps on "b" and "h"."""
    reduction: Literal["minimum", "maximum"]
    term: Node
    """Never bool, and never NaN."""


@dataclass(frozen=True)
class RectangleTests:
    """Both are conservative. A rectangle on which the mask may have a fault passes the first and fails the second."""

    may_keep_any: Node
    keeps_all: Node
    summaries: tuple[Summary, ...] = ()

    @property
    def arguments(self) -> tuple[str, ...]:
        return (*CORNERS, *(summary.name for summary in self.summaries))


def rectangle_tests(mask: Mod, domain: Domain, *, summarise: bool = False) -> RectangleTests:
    """Without `summarise`, nothing is assumed of what the mask loads by query or key."""
    fault = mask.fault or constant(False, torch.bool).node
    analysis = _Analysis(Ranges(domain), summarise)
    keep, faulty = analysis.run([mask.result, fault])
    may, must = simplify_nodes([(keep.high | faulty.high).node, (keep.low & ~faulty.high).node], domain)
    read = may.depends_on | must.depends_on
    return RectangleTests(may, must, tuple(summary for summary in analysis.summaries if summary.name in read))


class _Interval(NamedTuple):
    """False is less than True. Float bounds are finite, or both NaN, which says nothing."""

    low: Term
    high: Term

    @property
    def is_point(self) -> bool:
        return self.low == self.high

    def map(self, increasing: Callable[[Term], Term]) -> _Interval:
        return _Interval(increasing(self.low), increasing(self.high))


class _Analysis:
    def __init__(self, ranges: Ranges, summarise: bool) -> None:
        self.ranges, self.summarise = ranges, summarise
        self.summaries: list[Summary] = []

    def run(self, roots: list[Node]) -> list[_Interval]:
        intervals: dict[Node, _Interval] = {}
        loading: set[Node] = set()
        for node in in_order(roots):
            sides = node.depends_on & _SIDES
            if sides and (node.op == "load" or not loading.isdisjoint(node.args)):
                loading.add(node)
            if not sides:
                intervals[node] = _Interval(Term(node), Term(node))
            elif node.op == "argument":
                intervals[node] = _Interval(argument(f"{node.value}_first"), argument(f"{node.value}_last"))
            elif self.summarise and node in loading and len(sides) == 1:
                intervals[node] = self.summarised(node, *sides)
            else:
                intervals[node] = self.derive(node, [intervals[arg] for arg in node.args])
        return [intervals[root] for root in roots]

    def summarised(self, node: Node, side: str) -> _Interval:
        term = Term(node).to(torch.int32) if node.dtype == torch.bool else Term(node)

        def bound(reduction: Literal["minimum", "maximum"], instead_of_nan: float) -> Term:
            value = where(term.eq(term), term, instead_of_nan) if term.dtype.is_floating_point else term
            self.summaries.append(Summary(f"{reduction}_{len(self.summaries) // 2}", side, reduction, value.node))
            return argument(self.summaries[-1].name, term.dtype).to(node.dtype)

        if not _is_working(node):
            return self.anything(node)
        interval = _Interval(bound("minimum", -math.inf), bound("maximum", math.inf))
        return _finite(interval) if node.dtype.is_floating_point else interval

    def anything(self, node: Node) -> _Interval:
        if node.dtype.is_floating_point:
            unknown = constant(math.nan, torch.float64 if node.dtype == torch.float64 else torch.float32)
            return _Interval(unknown, unknown)
        dtype = node.dtype if _is_working(node) else torch.int64
        return _Interval(*(constant(end, dtype) for end in self.ranges.of(node)))

    def derive(self, node: Node, operands: list[_Interval]) -> _Interval:
        rule = _RULES.get(node.op)
        if rule is None or not all(map(_is_working, (node, *node.args))):
            return self.anything(node)
        # An operand that is one value throughout comes as it is, and may not be finite.
        operands = [_finite(x) if x.is_point and x.low.dtype.is_floating_point else x for x in operands]
        found = rule(node, *operands)
        if found is None:
            return self.anything(node)
        if node.dtype.is_floating_point:
            return _finite(_widened(found) if node.op in ("mul", "div", "sqrt") else found)
        if node.dtype == torch.bool:
            return found
        if not self.ranges.wraps(node) and not node.args[0].dtype.is_floating_point:
            return found
        safe, (low, high) = _cannot_overflow(node, operands), self.anything(node)
        return _Interval(where(safe, found.low, low), where(safe, found.high, high))


def _is_working(node: Node) -> bool:
    return node.dtype in (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)


def _cannot_overflow(node: Node, operands: list[_Interval]) -> Term:
    """A test of the operands' values, where their types leave overflow possible."""
    largest = Range.of(node.dtype).high
    limit = math.isqrt(largest) if node.op == "mul" else largest // 2
    tests = ((operand.low >= -limit) & (operand.high <= limit) for operand in operands)
    return functools.reduce(Term.__and__, tests)


def _finite(x: _Interval) -> _Interval:
    poison = x.low * 0 + x.high * 0
    return x.map(lambda end: end + poison)


def _widened(x: _Interval) -> _Interval:
    """Covers the unrounded product too, which a compiler may fuse into an addition."""
    slack = 4 * torch.finfo(x.low.dtype).eps
    return _Interval(x.low - abs(x.low) * slack, x.high + abs(x.high) * slack)


def _hull(values: list[Term]) -> _Interval:
    return _Interval(functools.reduce(minimum, values), functools.reduce(maximum, values))


def _increasing(node: Node, *operands: _Interval) -> _Interval:
    return _Interval(*(apply(node.op, *ends) for ends in zip(*operands, strict=True)))


def _abs(node: Node, x: _Interval) -> _Interval:
    return _Interval(maximum(maximum(x.low, -x.high), 0), maximum(-x.low, x.high))


def _mul(node: Node, x: _Interval, y: _Interval) -> _Interval:
    if node.args[0] is node.args[1]:
        return _abs(node, x).map(lambda end: end * end)
    return _hull([left * right for left in x for right in y])


def _div(node: Node, x: _Interval, y: _Interval) -> _Interval:
    clear_of_zero = (y.low > 0) | (y.high < 0)
    return _hull([left / right for left in x for right in y]).map(lambda end: where(clear_of_zero, end, math.nan))


def _floordiv(node: Node, x: _Interval, y: _Interval) -> _Interval:
    x, y = x.map(lambda end: maximum(end, 0)), y.map(lambda end: maximum(end, 1))
    return _Interval(apply("floordiv", x.low, y.high), apply("floordiv", x.high, y.low))


def _periodic(turns: _Interval, rests: _Interval, largest: Term) -> _Interval:
    """A remainder grows with its dividend for as long as the quotient stays."""
    stays = turns.low.eq(turns.high)
    return _Interval(where(stays, rests.low, 0), where(stays, rests.high, largest))


def _mod(node: Node, x: _Interval, y: _Interval) -> _Interval:
    divisor = maximum(y.high, 1)
    if not y.is_point:
        return _Interval(constant(0, node.dtype), minimum(maximum(x.high, 0), divisor - 1))
    return _periodic(_floordiv(node, x, y), x.map(lambda end: apply("mod", maximum(end, 0), divisor)), divisor - 1)


def _and(node: Node, x: _Interval, y: _Interval) -> _Interval | None:
    if node.dtype == torch.bool:
        return _increasing(node, x, y)
    ones = Term(node.args[1])
    if ones.constant is None or ones.constant < 0 or ones.constant & (ones.constant + 1):
        return None
    return _periodic(x.map(lambda end: end >> ones.constant.bit_length()), x.map(lambda end: end & ones), ones)


def _xor(node: Node, x: _Interval, y: _Interval) -> _Interval | None:
    if node.dtype != torch.bool:
        return None
    return _Interval((x.low & ~y.high) | (~x.high & y.low), (x.high & ~y.low) | (~x.low & y.high))


def _where(node: Node, condition: _Interval, x: _Interval, y: _Interval) -> _Interval:
    either = _Interval(minimum(x.low, y.low), maximum(x.high, y.high))
    ends = zip(x, either, y, strict=True)
    return _Interval(*(where(condition.low, yes, where(condition.high, unsure, no)) for yes, unsure, no in ends))


def _cast(node: Node, x: _Interval) -> _Interval:
    return x.map(lambda end: end.to(node.dtype))


# Each "may" is the negation of a comparison, so that NaN bounds make it true.
_RULES: dict[str, Callable[..., _Interval | None]] = {
    **dict.fromkeys(("add", "minimum", "maximum", "floor", "sqrt"), _increasing),
    "sub": lambda node, x, y: _Interval(x.low - y.high, x.high - y.low),
    "lt": lambda node, x, y: _Interval(x.high < y.low, ~(y.high <= x.low)),
    "le": lambda node, x, y: _Interval(x.high <= y.low, ~(y.high < x.low)),
    "eq": lambda node, x, y: _Interval((x.high <= y.low) & (y.high <= x.low), ~((x.high < y.low) | (y.high < x.low))),
    "or": lambda node, x, y: _increasing(node, x, y) if node.dtype == torch.bool else None,
    "shr": lambda node, x, y: _increasing(node, x, y) if y.is_point else None,
    "abs": _abs,
    "mul": _mul,
    "div": _div,
    "floordiv": _floordiv,
    "mod": _mod,
    "and": _and,
    "xor": _xor,
    "where": _where,
    "cast": _cast,
}
