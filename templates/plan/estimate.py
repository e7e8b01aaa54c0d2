"""What the lines of a plan will probably look like, from the mask's arithmetic alone. It steers tuning."""

from __future__ import annotations

import bisect
from typing import NamedTuple

import sympy
import torch

from flexind.templates.mods.build import Term, argument, constant, substitute
from flexind.templates.mods.program import Mod, in_order
from flexind.templates.mods.ranges import Domain
from flexind.templates.mods.rectangles import CORNERS, rectangle_tests
from flexind.templates.problem import Problem

_TILE = 128
_MOST_SAMPLES = 32
_LONG_EDGE = 512


class Line(NamedTuple):
    """In tiles of 128 by 128."""

    full: float
    undecided: float
    """They are masked, or the mask reads tensors that may make them anything."""


class Outline:
    """The mask's rectangle tests for the first batch entry and head, at the typical sizes."""

    def __init__(self, problem: Problem) -> None:
        tests = rectangle_tests(problem.mask_mod or Mod(constant(True, torch.bool).node), Domain.of(problem))
        self._roots = (tests.may_keep_any, tests.keeps_all)
        sizes = (node for node in in_order(self._roots) if node.op == "size" and not node.dtype.is_floating_point)
        self._sizes = {node: constant(problem.sizes.hint(node.value), node.dtype).node for node in sizes}

    @property
    def is_fixed(self) -> bool:
        """Whether it stays the same for other sizes, batch entries and heads."""
        return not self._sizes and not self._roots[0].depends_on & {"b", "h"}

    def keeps(self, queries: range, keys: range) -> bool | None:
        """True for all of the rectangle, False for none of it, or None."""
        corners = (0, 0, queries[0], queries[-1], keys[0], keys[-1])
        terms = map(argument, CORNERS)
        values = {term.node: constant(value, term.dtype).node for term, value in zip(terms, corners, strict=True)}
        may, must = (Term(node).constant for node in substitute(self._roots, self._sizes | values))
        return True if must is True else False if may is False else None

    def reach(self, queries: range, keys: range) -> range:
        """From the first of the keys that the queries may keep to the last."""
        counts = range(1, len(keys) + 1)
        before = bisect.bisect(counts, False, key=lambda count: self.keeps(queries, keys[:count]) is not False)
        after = bisect.bisect(counts, False, key=lambda count: self.keeps(queries, keys[-count:]) is not False)
        return keys[before : len(keys) - after]


def middle_line(problem: Problem) -> Line:
    q_len, kv_len = problem.sizes.hint(problem.q_len), problem.sizes.hint(problem.kv_len)
    steps = -(-kv_len // _TILE)
    if problem.mask_mod is None:
        return Line(0 if problem.sparsity else steps, 0)
    outline, queries = Outline(problem), range(q_len)[q_len // 2 // _TILE * _TILE :][:_TILE]
    every = -(-steps // _MOST_SAMPLES)
    kinds = [outline.keeps(queries, range(kv_len)[first:][:_TILE]) for first in range(0, kv_len, every * _TILE)]
    return Line(kinds.count(True) * every, kinds.count(None) * every)


def has_undecided_edge(problem: Problem, *, holds_keys: bool) -> bool:
    """Whether the first or last line is long and masked throughout, as by sinks, global tokens or a ragged end."""
    lengths = [range(problem.sizes.hint(length)) for length in (problem.q_len, problem.kv_len)]
    held, stepped = lengths[::-1] if holds_keys else lengths
    if len(stepped) < _LONG_EDGE:
        return False
    outline = Outline(problem)

    def undecided(line: range, first: int) -> bool:
        sides = (line, stepped[first:][:_TILE])
        keeps = outline.keeps(*(sides[::-1] if holds_keys else sides))
        return keeps is None or (keeps and holds_keys and len(line) < _TILE)

    edges = (held[:_TILE], held[held[-1] // _TILE * _TILE :])
    return any(all(undecided(line, len(stepped) * thirds // 3) for thirds in (1, 2)) for line in edges)


def short_span(problem: Problem, tile: int, most: int) -> int | None:
    """How many square tiles the first, middle and last lines span at any lengths, unless that is more than `most`."""
    outline = Outline(problem)
    if not outline.is_fixed:
        return None
    # A symbolic length may grow past what its first value suggests.
    q_len, kv_len = (
        problem.sizes.hint(length) + (0 if sympy.sympify(length).is_number else 2 * most * tile)
        for length in (problem.q_len, problem.kv_len)
    )
    last, longest = (q_len - 1) // tile, 1
    for line in (last // 2, 0, last):
        if keys := outline.reach(range(q_len)[line * tile :][:tile], range(kv_len)):
            longest = max(longest, keys[-1] // tile - keys[0] // tile + 1)
        if longest > most:
            return None
    return longest
