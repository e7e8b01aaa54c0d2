"""Gradients of captured tensors that repeat bit for bit.

Atomic adds arrive in any order, which changes a floating-point sum but not an integer one. So a first pass finds the
largest term of each element, and a second adds the terms as fixed-point fractions of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from flexind.templates.entry import triton_launch
from flexind.templates.launch import Launch, Pointer, Scalar
from flexind.templates.mods import build
from flexind.templates.mods.build import Term
from flexind.templates.mods.program import INDICES, Mod, Node, Scatter
from flexind.templates.problem import Problem
from flexind.templates.tensor import Tensor, ceil_div

_AT_ONCE = 1024
_RANGE = 2.0**62


@triton.jit
def clear(buffers: tl.tuple, size: tl.tensor, at_once: tl.constexpr) -> None:
    place = tl.program_id(0).to(tl.int64) * at_once + tl.arange(0, at_once)
    for which in tl.static_range(len(buffers)):
        tl.store(buffers[which] + place, 0, place < size)


@triton.jit
def convert(
    target: tl.tensor, largest: tl.tensor, digits: tl.tuple, terms: tl.tensor, size: tl.tensor, at_once: tl.constexpr
) -> None:
    place = tl.program_id(0).to(tl.int64) * at_once + tl.arange(0, at_once)
    dtype: tl.constexpr = target.dtype.element_ty
    unit = terms.to(dtype) * 2.0**-62
    total = tl.zeros([at_once], dtype)
    for which in tl.static_range(len(digits)):
        total = (total + tl.load(digits[len(digits) - 1 - which] + place, place < size).to(dtype)) * unit
    tl.store(target + place, total * tl.load(largest + place, place < size), place < size)


@dataclass(frozen=True)
class _Sum:
    target: Tensor
    largest: Tensor
    digits: tuple[Tensor, ...]
    """The most significant first."""


class ExactSums:
    """Run `clearing`, a kernel with the `measuring` mod, one with the `adding` mod, and then `converting`."""

    def __init__(self, problem: Problem, mod: Mod) -> None:
        self._mod = mod
        self._terms = len(mod.scatters) * problem.batch * problem.heads * problem.q_len * problem.kv_len
        digits = 1 if problem.query.dtype.itemsize <= 2 else 2
        targets = [scatter.target for scatter in mod.scatters]
        contended = (s.target for s in mod.scatters if targets.count(s.target) > 1 or not _one_to_one(problem, s))
        self._sums = {target: _scratch(target, digits) for target in contended}

    @property
    def scratch(self) -> tuple[Tensor, ...]:
        """Empty if no two terms meet, so that the plain mod is exact."""
        return tuple(tensor for sums in self._sums.values() for tensor in (sums.largest, *sums.digits))

    @property
    def measuring(self) -> Mod:
        def measure(scatter: Scatter) -> Scatter:
            value = Term(scatter.value)
            size = build.where(value.eq(value), abs(value), float("inf"))
            return Scatter(self._sums[scatter.target].largest, scatter.indices, size.node, "max")

        return replace(self._mod, scatters=tuple(measure(s) for s in self._mod.scatters if s.target in self._sums))

    @property
    def adding(self) -> Mod:
        return replace(self._mod, scatters=tuple(new for old in self._mod.scatters for new in self._in_digits(old)))

    def _in_digits(self, scatter: Scatter) -> Iterator[Scatter]:
        if scatter.target not in self._sums:
            yield scatter
            return
        sums = self._sums[scatter.target]
        largest = build.load(sums.largest, [Term(index) for index in scatter.indices])
        radix = _RANGE / build.size(self._terms, torch.int64).to(largest.dtype)
        rest = Term(scatter.value).to(largest.dtype) / build.where(largest > 0, largest, 1.0)
        for tensor in sums.digits:
            digit = (rest * radix).to(torch.int64)
            rest = rest * radix - digit.to(largest.dtype)
            yield Scatter(tensor, scatter.indices, digit.node)

    @property
    def clearing(self) -> Iterator[Launch]:
        for sums in self._sums.values():
            buffers = tuple(Pointer(tensor, writes=True) for tensor in (sums.largest, *sums.digits))
            yield _elementwise("clear_sums", clear, sums.target, {"buffers": buffers})

    @property
    def converting(self) -> Iterator[Launch]:
        for sums in self._sums.values():
            tree = {
                "target": Pointer(sums.target, writes=True),
                "largest": Pointer(sums.largest),
                "digits": tuple(map(Pointer, sums.digits)),
                "terms": Scalar(self._terms, torch.int64),
            }
            yield _elementwise("convert_sums", convert, sums.target, tree)


def _scratch(target: Tensor, digits: int) -> _Sum:
    whole = (replace(target, name=f"{target.name}_digit_{place}", dtype=torch.int64) for place in range(digits))
    return _Sum(target, replace(target, name=f"{target.name}_largest"), tuple(whole))


def _one_to_one(problem: Problem, scatter: Scatter) -> bool:
    def bare(node: Node) -> object:
        return (
            bare(node.args[0])
            if node.op == "cast" and node.dtype == torch.int64
            else node.op == "argument" and node.value
        )

    extents = zip(INDICES, (problem.batch, problem.heads, problem.q_len, problem.kv_len), strict=True)
    return {name for name, extent in extents if extent != 1} <= set(map(bare, scatter.indices))


def _elementwise(name: str, body: object, target: Tensor, tree: dict[str, object]) -> Launch:
    tree = tree | {"size": Scalar(target.numel, torch.int64), "at_once": _AT_ONCE}
    return triton_launch(name, body, tree, (ceil_div(target.numel, _AT_ONCE),))
