"""A launch split in two: what decides the compiled kernel, and the flat values that each call passes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import sympy
import torch
from torch._inductor import ir

from flexind.templates.launch import Descriptor, Kernel, Launch, Parameter, Pointer, Scalar
from flexind.templates.tensor import Size, Tensor

type Argument = Tensor | Size | float

GRID_AXES = 3


@dataclass(frozen=True)
class Part(Tensor):
    """A tensor that starts inside the buffer of its name."""

    offset_bytes: Size = 0


def offset_bytes(tensor: Tensor) -> sympy.Expr:
    return sympy.sympify(tensor.offset_bytes if isinstance(tensor, Part) else 0)


class Address(NamedTuple):
    node: ir.IRNode
    offset_bytes: sympy.Expr


type Value = Address | sympy.Expr | float
"""An argument in a graph."""


@dataclass(frozen=True)
class Call:
    """A launch as a wrapper prints it."""

    signature: Signature
    values: tuple[Value, ...]
    arch: int | None
    """Of an NVIDIA GPU that our own launcher serves."""
    unless_zero: sympy.Expr


class Slot(NamedTuple):
    """The type of a parameter."""

    kind: Literal["pointer", "descriptor", "scalar"]
    dtype: torch.dtype
    aligned: bool = False
    box: tuple[int, ...] = ()


@dataclass(frozen=True)
class Signature:
    kernel: Kernel
    slots: tuple[Slot, ...]

    @classmethod
    def of(cls, launch: Launch) -> Signature:
        return cls(launch.kernel, tuple(map(_slot, launch.parameters)))

    @property
    def words(self) -> tuple[torch.dtype | None, ...]:
        """The type of each of `arguments`. None is an address."""
        words: list[torch.dtype | None] = [] if self.kernel.language == "cpp" else [torch.int64] * GRID_AXES
        for slot in self.slots:
            words += [slot.dtype] if slot.kind == "scalar" else [None, *[torch.int64] * (2 * len(slot.box))]
        return tuple(words)


def _slot(parameter: Parameter) -> Slot:
    match parameter:
        case Pointer(tensor):
            return Slot("pointer", tensor.dtype, tensor.aligned)
        case Descriptor(tensor, box):
            return Slot("descriptor", tensor.dtype, True, tuple(map(int, box)))
    return Slot("scalar", parameter.dtype)


def arguments(launch: Launch) -> list[Argument]:
    """The grid, if there is one, then the parameters. A descriptor is its tensor, its sizes and its strides."""
    flat: list[Argument] = [] if launch.kernel.language == "cpp" else [*launch.grid, 1, 1, 1][:GRID_AXES]
    for parameter in launch.parameters:
        match parameter:
            case Pointer(tensor):
                flat.append(tensor)
            case Descriptor(tensor):
                flat += [tensor, *tensor.sizes, *tensor.strides]
            case Scalar(value):
                flat.append(value)
    return flat


def tensor_names(launches: Iterable[Launch], *, only_written: bool = False) -> list[str]:
    """Each once, in the order of the parameters."""
    pointers = (one for launch in launches for one in launch.parameters if not isinstance(one, Scalar))
    return list(dict.fromkeys(pointer.tensor.name for pointer in pointers if pointer.writes or not only_written))
