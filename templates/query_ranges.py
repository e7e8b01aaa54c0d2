"""Cuts a dynamic number of queries into ranges that each get their own kernels.

One graph may serve prompts and speculative steps, and the template for either is several times slower on the other.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import sympy
from torch.utils._sympy.functions import Max

from flexind.templates.device import Vendor
from flexind.templates.problem import FEW_QUERIES, Backward, Forward, Problem
from flexind.templates.tensor import Size, Sizes

_DRAFT, _LONGEST_DRAFT, _PROMPT = 8, 16, 2048
"""Queries. The decoding template reads the keys once for each draft."""
_DRAFT_ROWS = 32
"""Group size times queries, up to which decoding runs at the memory's speed."""


class Range(NamedTuple):
    call: Forward | Backward
    unless_zero: Size = 1


@dataclass(frozen=True)
class _Supposing:
    """Hints as if the example had so many queries."""

    sizes: Sizes
    q_len: sympy.Expr
    queries: int
    throughout: bool = True
    """Whether the sizes that follow from theirs change too."""

    def hint(self, size: Size) -> int:
        if self.throughout or size == self.q_len:
            size = sympy.sympify(size).xreplace({self.q_len: sympy.Integer(self.queries)})
        return self.sizes.hint(size)

    def known(self, claim: sympy.Basic | bool) -> bool:
        return self.sizes.known(claim)

    def guard(self, claim: sympy.Basic | bool) -> bool:
        return self.sizes.guard(claim)


def ranges(call: Forward | Backward, *, trains: bool) -> list[Range]:
    """Exactly one applies to any sizes. The first applies to the example."""
    problem, q_len = call.problem, sympy.sympify(call.problem.q_len)
    if isinstance(call, Backward) or not _may_cut(problem):
        return [Range(call)]

    def supposing(queries: int) -> Forward:
        sizes = _Supposing(problem.sizes, q_len, queries)
        # A batch may be the tokens over the queries, and a cache what the queries leave of a window.
        possible = sizes.hint(problem.batch) > 0 and sizes.hint(problem.kv_len) > 0
        return replace(call, problem=replace(problem, sizes=replace(sizes, throughout=possible)))

    first, draft = problem.sizes.hint(q_len), min(_DRAFT, max(_DRAFT_ROWS // problem.group, 1))
    if first <= FEW_QUERIES:
        few = supposing(max(first, draft))
        if problem.sizes.known(q_len <= FEW_QUERIES):
            return [Range(few)]
        return [Range(few, Max(FEW_QUERIES + 1 - q_len, 0)), Range(supposing(_PROMPT), Max(q_len - FEW_QUERIES, 0))]
    has_no_cache = trains or first == problem.sizes.hint(problem.kv_len)
    if has_no_cache or problem.sizes.known(q_len > _LONGEST_DRAFT):
        return [Range(call)]
    return [Range(call, Max(q_len - _LONGEST_DRAFT, 0)), Range(supposing(draft), Max(_LONGEST_DRAFT + 1 - q_len, 0))]


def _may_cut(problem: Problem) -> bool:
    # In a padded batch, the longest sequence would choose the kernels of all.
    if problem.device.vendor is Vendor.CPU or problem.batch_invariant:
        return False
    # Sizes that were equal in the example may share a symbol, and the size of a group follows from hints.
    symbols = sympy.sympify(problem.q_len).free_symbols
    of_heads = sympy.Tuple(problem.heads, problem.kv_heads).free_symbols
    return bool(symbols) and symbols.isdisjoint(of_heads) and problem.q_len != problem.kv_len
