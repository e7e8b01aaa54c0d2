"""Turns the scatters of an unrolled reduction back into loops. Triton takes minutes to compile a hundred of them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from flexind.templates.mods.build import Term, argument, constant, rebuild, substitute
from flexind.templates.mods.program import Node, Scatter
from flexind.templates.mods.ranges import is_integer


@dataclass(frozen=True)
class ScatterLoop:
    """`scatter` for each value of the argument `counter` below `count`. With a count of 1 it does not read that."""

    scatter: Scatter
    counter: str
    count: int


def reroll(scatters: Sequence[Scatter]) -> list[ScatterLoop]:
    families: dict[object, list[Scatter]] = {}
    for scatter in scatters:
        families.setdefault((scatter.target, scatter.combine), []).append(scatter)
    loops: list[ScatterLoop] = []
    for family in families.values():
        while family:
            loops.append(_leading_loop(family, f"step{len(loops)}"))
            family = family[loops[-1].count :]
    return loops


def _roots(scatter: Scatter) -> list[Node]:
    return [*scatter.indices, scatter.value]


def _leading_loop(family: list[Scatter], name: str) -> ScatterLoop:
    """Guesses a loop from the first two scatters, and takes it as far as it gives the very same nodes."""
    counter = argument(name)

    @functools.cache
    def merge(first: Node, second: Node) -> Node:
        if first is second or (first.op, first.dtype) != (second.op, second.dtype):
            return first
        if first.op == "constant" and is_integer(first):
            return (counter.to(first.dtype) * (Term(second) - Term(first)) + Term(first)).node
        return rebuild(first, list(map(merge, first.args, second.args))) if first.value == second.value else first

    body = list(map(merge, _roots(family[0]), _roots(family[:2][-1])))

    def repeats(step: int) -> bool:
        return substitute(body, {counter.node: constant(step, counter.dtype).node}) == _roots(family[step])

    count = len(list(itertools.takewhile(repeats, range(len(family)))))
    if count < 2:
        return ScatterLoop(family[0], name, 1)
    return ScatterLoop(replace(family[0], indices=tuple(body[:-1]), value=body[-1]), name, count)
