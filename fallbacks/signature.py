"""A launch split in two: what decides the compiled kernel, and the flat values that each call passes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from flexind.templates.launch import Descriptor, Kernel, Launch, Parameter, Pointer, Scalar
from flexind.templates.tensor import Size, Tensor

Argument = Tensor | Size | float

_GRID_AXES = 3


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
        words: list[torch.dtype | None] = [] if self.kernel.language == "cpp" else [torch.int64] * _GRID_AXES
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
    flat: list[Argument] = [] if launch.kernel.language == "cpp" else [*launch.grid, 1, 1, 1][:_GRID_AXES]
    for parameter in launch.parameters:
        match parameter:
            case Pointer(tensor):
                flat.append(tensor)
            case Descriptor(tensor):
                flat += [tensor, *tensor.sizes, *tensor.strides]
            case Scalar(value):
                flat.append(value)
    return flat
