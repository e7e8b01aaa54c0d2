"""What a line of a plan will probably look like, from the mask's arithmetic alone. It steers tuning."""

from __future__ import annotations

from typing import NamedTuple

from flexind.templates.mods.build import Term, argument, constant, substitute
from flexind.templates.mods.program import in_order
from flexind.templates.mods.ranges import Domain
from flexind.templates.mods.rectangles import CORNERS, rectangle_tests
from flexind.templates.problem import Problem

_TILE = 128
_MOST_SAMPLES = 32


class Line(NamedTuple):
    """In tiles of 128 by 128."""

    full: float
    undecided: float
    """They are masked, or the mask reads tensors that may make them anything."""


def middle_line(problem: Problem) -> Line:
    hint = problem.sizes.hint
    q_len, kv_len = hint(problem.q_len), hint(problem.kv_len)
    steps = -(-kv_len // _TILE)
    if problem.mask_mod is None:
        return Line(0 if problem.sparsity else steps, 0)
    tests = rectangle_tests(problem.mask_mod, Domain.of(problem))
    roots = (tests.may_keep_any, tests.keeps_all)
    sizes = (node for node in in_order(roots) if node.op == "size" and not node.dtype.is_floating_point)
    hinted = {node: constant(hint(node.value), node.dtype).node for node in sizes}
    q_first, every = q_len // 2 // _TILE * _TILE, -(-steps // _MOST_SAMPLES)
    full = undecided = 0
    for kv_first in range(0, kv_len, every * _TILE):
        corners = (0, 0, q_first, min(q_first + _TILE, q_len) - 1, kv_first, min(kv_first + _TILE, kv_len) - 1)
        arguments = (argument(name) for name in CORNERS)
        values = {term.node: constant(value, term.dtype).node for term, value in zip(arguments, corners, strict=True)}
        may, must = (Term(node).constant for node in substitute(roots, hinted | values))
        full += must is True
        undecided += must is not True and may is not False
    return Line(full * every, undecided * every)
