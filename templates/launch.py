"""What a template hands back: kernels as text, and launches in terms of symbolic sizes.

Nothing here runs. The same description is called from Python or printed as C for a package.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from flexind.templates.tensor import Size, Tensor


@dataclass(frozen=True)
class Pointer:
    """The address of a tensor's first element."""

    tensor: Tensor
    writes: bool = False


@dataclass(frozen=True)
class Descriptor:
    """A TMA tensor map, in Gluon's default shared layout for its box. Out-of-range elements read as zero."""

    tensor: Tensor
    box: tuple[int, ...]
    writes: bool = False


@dataclass(frozen=True)
class Scalar:
    """A number passed at launch, so that one compiled kernel serves all its values."""

    value: Size | float
    dtype: torch.dtype = torch.int32


Parameter = Pointer | Descriptor | Scalar

L2Policy = Literal["drop_copies", "keep_stores"]
"""Both keep a kernel's results in L2 while its asynchronous copies stream past, so the memory need not turn to write.

With the first, L2 evicts the copied lines before others. With the second it evicts the results after others, and a copy
fetches its whole line, which then stays for another block that needs the rest.
"""


@dataclass(frozen=True)
class Kernel:
    """`source` defines a function called `name`, which takes a launch's parameters in order."""

    name: str
    language: Literal["triton", "gluon", "cpp"]
    source: str
    options: tuple[tuple[str, int | bool | str], ...] = ()
    """For Triton's compiler, such as num_warps."""
    l2_policy: L2Policy | None = None
    """A hint for our own NVIDIA compiles."""


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    parameters: tuple[Parameter, ...]
    grid: tuple[Size, ...] = ()
    """Empty for C++, which threads itself."""
    shared: bool = False
    """Its scratch depends on its other parameters alone, so equal launches in one graph run once.

    A later launch that writes that scratch must leave it fit for the next.
    """


@dataclass(frozen=True)
class Recipe:
    """The launches that compute one forward or backward, in order."""

    template: str
    config: object
    """The template's frozen tile config, for reports."""
    launches: tuple[Launch, ...]
    scratch: tuple[Tensor, ...] = ()
    """Allocated for the launches, and not initialised."""
    tile: tuple[int, int] | None = None
    """The queries and keys that a forward computes or skips together, for reports."""
