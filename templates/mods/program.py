"""A mod as a graph of scalar operations, free of any kernel language.

Whoever evaluates a mod passes `b`, `h`, `q` and `kv` inside the problem's sizes, so padding lanes are clamped first.
In return every load and scatter stays inside its tensor: an index that cannot be proven in range is clamped, and the
lanes on which that happened are named by `Mod.fault`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from flexind.templates.tensor import Tensor

INDICES = ("b", "h", "q", "kv")


@dataclass(frozen=True)
class Node:
    """One value. Nodes that are built alike are equal, so a dict removes common terms.

    | op          | args                  | value                               |
    | "argument"  |                       | "score", "grad" or one of `INDICES` |
    | "constant"  |                       | a bool, int or float                |
    | "size"      |                       | a sympy expression, known at launch |
    | "load"      | one index a dimension | the captured `Tensor`               |
    | "cast"      | the operand           |                                     |
    | a primitive | its operands          |                                     |

    The operands of a primitive share one dtype (the condition of "where" aside): promotion is spelled as casts.
    """

    op: str
    dtype: torch.dtype
    args: tuple[Node, ...] = ()
    value: Any = None

    @cached_property
    def depends_on(self) -> frozenset[str]:
        """The names of the arguments that this value is computed from."""
        if self.op == "argument":
            return frozenset([self.value])
        return frozenset().union(*(arg.depends_on for arg in self.args))

    @cached_property
    def _hash(self) -> int:
        return hash((self.op, self.dtype, self.args, self.value))

    def __hash__(self) -> int:
        return self._hash


@dataclass(frozen=True)
class Scatter:
    """Adds `value` to `target[indices]` on every unmasked lane: the gradient of a captured tensor."""

    target: Tensor
    """Zeroed before the recipe runs; fp32, or fp64 for fp64 scores."""
    indices: tuple[Node, ...]
    value: Node
    combine: Literal["add", "max"] = "add"
    """The portable template takes the largest of values that are not negative, on its way to repeatable sums."""


@dataclass(frozen=True)
class Mod:
    """A score_mod, its gradient or a mask_mod.

    "score" is the scaled dot product, in fp32 (fp64 for fp64 inputs). Indices are int32.
    """

    result: Node
    fault: Node | None = None
    """True where an index left its tensor or an integer divisor was zero. On a lane that counts, the kernel raises."""
    scatters: tuple[Scatter, ...] = ()

    @property
    def passes_gradient(self) -> bool:
        """Whether a gradient's mod does nothing, as for a constant bias. The forward has reported its faults."""
        return self.result.op == "argument" and self.result.value == "grad" and not self.scatters

    @property
    def roots(self) -> tuple[Node, ...]:
        scattered = (node for scatter in self.scatters for node in (*scatter.indices, scatter.value))
        return (self.result, *([self.fault] if self.fault else []), *scattered)

    def with_roots(self, roots: Iterable[Node]) -> Mod:
        """The same mod with other nodes in the places of its `roots`."""
        new = dict(zip(self.roots, roots, strict=True))
        scatters = (replace(s, indices=tuple(new[i] for i in s.indices), value=new[s.value]) for s in self.scatters)
        return Mod(new[self.result], self.fault and new[self.fault], tuple(scatters))

    @property
    def depends_on(self) -> frozenset[str]:
        return frozenset().union(*(root.depends_on for root in self.roots))


def in_order(roots: Iterable[Node]) -> list[Node]:
    """Every node under the roots, once, each after its operands."""
    done: dict[Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        waiting = [arg for arg in stack[-1].args if arg not in done]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done)


def loads(mod: Mod | None) -> list[Node]:
    return [node for node in in_order(mod.roots if mod else ()) if node.op == "load"]


def loads_by_score(mod: Mod | None) -> bool:
    """Whether the mod reads an element for each score, as SDPA's mask does."""
    return any(load.depends_on >= {"q", "kv"} for load in loads(mod))
