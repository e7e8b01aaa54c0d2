"""Tensors and sizes as a template sees them: symbolic, and with no data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv

type Size = sympy.Expr | int


@dataclass(frozen=True)
class Tensor:
    """A strided view. Tensors of one name in a recipe share their first element's address."""

    name: str
    dtype: torch.dtype
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    """In elements."""
    aligned: bool = True
    """Whether the first element's address is known to be a multiple of 16 bytes."""

    @classmethod
    def contiguous(cls, name: str, dtype: torch.dtype, sizes: Sequence[Size]) -> Tensor:
        strides = tuple(sympy.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
        return cls(name, dtype, tuple(sizes), strides)

    @property
    def numel(self) -> Size:
        return sympy.prod(self.sizes)


class Sizes(Protocol):
    """What the compiler knows of symbolic sizes."""

    def hint(self, size: Size) -> int:
        """A typical value. It may steer tuning, never correctness."""

    def known(self, claim: sympy.Basic | bool) -> bool:
        """Whether the claim holds for every input that the compiled graph accepts."""

    def guard(self, claim: sympy.Basic | bool) -> bool:
        """Whether the claim holds from now on: inputs that break it recompile. False where no guard may be added."""


def ceil_div(size: Size, divisor: Size) -> Size:
    return FloorDiv(sympy.sympify(size + divisor - 1), sympy.sympify(divisor))


def divides(divisor: int, size: Size, sizes: Sizes) -> bool:
    return sizes.known(sympy.Eq(sympy.Mod(size, divisor), 0))


def has_aligned_rows(tensor: Tensor, sizes: Sizes) -> bool:
    """Whether those of a 4-D tensor are contiguous, and begin at multiples of 16 bytes."""
    strides = [stride for size, stride in zip(tensor.sizes[:3], tensor.strides, strict=False) if size != 1]
    even = all(divides(16 // tensor.dtype.itemsize, stride, sizes) for stride in strides)
    return tensor.aligned and even and tensor.strides[3] == 1


def broadcast(tensor: Tensor, sizes: Sequence[Size]) -> Tensor:
    """A view of these sizes. Missing axes and those of size 1 repeat; the others must be long enough."""
    missing = len(sizes) - len(tensor.sizes)
    strides = (0 if size == 1 else step for size, step in zip(tensor.sizes, tensor.strides, strict=True))
    return replace(tensor, sizes=tuple(sizes), strides=(*[0] * missing, *strides))
