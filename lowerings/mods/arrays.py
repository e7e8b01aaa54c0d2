"""The tensors inside a mod, as functions from an index to a term. Only the elements that a result needs are built."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import sympy
import torch

from flexind.templates.mods.build import Term, clamp, constant, size, where
from flexind.templates.mods.program import Node, in_order
from flexind.templates.problem import Unsupported
from flexind.templates.tensor import Size, Sizes

type Index = tuple[Term, ...]
type Shape = tuple[Size, ...]
type Entry = tuple[Index, Term]

UNROLL_LIMIT = 2048
"""The most elements that the reductions and gradients of one mod may visit, together."""


@dataclass(frozen=True, eq=False)
class Array:
    shape: Shape
    at: Callable[[Index], Term]
    entries: tuple[Entry, ...] | None = None
    """The same array as a sum of single elements. The gradient of a large capture has no other usable form."""

    @classmethod
    def of(cls, shape: Sequence[Size], at: Callable[[Index], Term]) -> Array:
        return cls(tuple(shape), functools.cache(at))

    @classmethod
    def full(cls, shape: Sequence[Size], term: Term) -> Array:
        return cls(tuple(shape), lambda index: term)

    @classmethod
    def sparse(cls, shape: Sequence[Size], entries: Sequence[Entry], dtype: torch.dtype) -> Array:
        def at(index: Index) -> Term:
            terms = [where(same(index, place), value, 0) for place, value in entries]
            return sum(terms, constant(0, dtype))

        return cls(tuple(shape), functools.cache(at), tuple(entries))

    def broadcast_at(self, index: Index) -> Term:
        own = index[len(index) - len(self.shape) :]
        return self.at(tuple(position(0) if extent == 1 else i for extent, i in zip(self.shape, own, strict=True)))


@dataclass
class Scope:
    """What the translation of one graph has met so far."""

    sizes: Sizes
    bad_indices: dict[Node, Term] = field(default_factory=dict)
    """For each clamped index, where it was out of range."""
    zero_divisors: dict[Node, Term] = field(default_factory=dict)
    """For each quotient or remainder of integers, where its divisor was zero."""
    unrolled: int = 0

    def checked(self, index: Term, extent: Size) -> Term:
        """An index that the user computed, made safe to load from."""
        index, length = index.to(torch.int64), size(extent)
        inside = clamp(where(index < 0, index + length, index), 0, length - 1)
        self.bad_indices[inside.node] = (index < -length) | (index >= length)
        return inside

    def divided(self, result: Term, divisor: Term) -> None:
        """Notes a division of integers that the user wrote."""
        for node in in_order([divisor.node]):
            if node.op == "size":
                # A dynamic Python int may be zero for all that torch knows, which every score would have to check.
                self.sizes.guard(node.value > 0)
        # Range analysis decides inequalities only.
        self.zero_divisors[result.node] = (divisor <= 0) & (divisor >= 0)

    def every(self, shape: Sequence[Size]) -> Iterator[Index]:
        counts = [self.sizes.hint(extent) for extent in shape]
        self.unrolled += math.prod(counts)
        if self.unrolled > UNROLL_LIMIT:
            raise Unsupported(f"it visits more than {UNROLL_LIMIT} elements for each score")
        for extent, count in zip(shape, counts, strict=True):
            if extent != count and not self.sizes.guard(sympy.Eq(extent, count)):
                raise Unsupported(f"it runs over a dimension of dynamic size {extent}")
        return itertools.product(*([position(i) for i in range(count)] for count in counts))

    def entries(self, array: Array) -> tuple[Entry, ...]:
        if array.entries is not None:
            return array.entries
        return tuple((index, array.at(index)) for index in self.every(array.shape))


def position(value: Size) -> Term:
    return size(value, torch.int64)


def same(left: Index, right: Index) -> Term:
    tests = (one.eq(other) for one, other in zip(left, right, strict=True))
    return functools.reduce(Term.__and__, tests, constant(True, torch.bool))


def combine(function: Callable[[Term, Term], Term], terms: Sequence[Term]) -> Term:
    """Pairwise, which keeps both the rounding error and the depth of the graph small."""
    half = len(terms) // 2
    return function(combine(function, terms[:half]), combine(function, terms[half:])) if half else terms[0]
