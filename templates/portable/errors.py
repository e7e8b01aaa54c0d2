"""How a kernel reports bad input: as a device assertion, after it has kept every access in bounds.

One assertion anywhere in a kernel makes ptxas wait after each of its wgmma instructions. Such a kernel stores a status
for each program instead, and a second kernel asserts.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flexind.templates.entry import Value, triton_launch
from flexind.templates.launch import Launch, Pointer, Scalar
from flexind.templates.steps import Steps
from flexind.templates.tensor import Size, Tensor, ceil_div

BAD_BLOCK = tl.constexpr(1)
BAD_INDEX = tl.constexpr(2)

# Triton drops assertions unless it debugs.
ASSERTING: dict[str, Any] = {"debug": True}

_AT_ONCE = 1024


class Errors(NamedTuple):
    possible: Value
    statuses: Value
    """None if the kernel asserts by itself."""


@triton.jit
def _raise(status: tl.tensor) -> None:
    bad_block, bad_index = status & BAD_BLOCK, status & BAD_INDEX
    assert bad_block == 0, "flexind: a block index or count of the BlockMask is out of range"
    assert bad_index == 0, "flexind: a mod indexes a captured tensor out of bounds, or divides an integer by zero"


@triton.jit
def report(errors: Errors, status: tl.tensor) -> None:
    """Every program calls this once."""
    if errors.statuses is not None:
        tl.store(errors.statuses + tl.program_id(0), status)
    elif errors.possible:
        _raise(status)


@triton.jit
def check_from(statuses: tl.tensor, programs: tl.tensor, first: tl.tensor, at_once: tl.constexpr) -> None:
    program = first + tl.arange(0, at_once)
    _raise(tl.max(tl.load(statuses + program, program < programs, other=0)))


@triton.jit
def check(statuses: tl.tensor, programs: tl.tensor, at_once: tl.constexpr) -> None:
    check_from(statuses, programs, tl.program_id(0) * at_once, at_once)


def checked_launch(
    name: str, body: Any, tree: dict[str, Value], programs: Size, *, possible: bool, deferred: bool, **options: Any
) -> Steps:
    """The launches and scratch of a kernel that takes `errors`, and passes them to `report`."""
    if not (possible and deferred):
        options |= ASSERTING if possible else {}
        return Steps((triton_launch(name, body, tree | {"errors": Errors(possible, None)}, (programs,), **options),))
    statuses = Tensor.contiguous(f"{name}_statuses", torch.int32, (programs,))
    errors = Errors(True, Pointer(statuses, writes=True))
    launch = triton_launch(name, body, tree | {"errors": errors}, (programs,), **options)
    return Steps((launch, checking(statuses)), (statuses,))


def checking(statuses: Tensor) -> Launch:
    """The launch that asserts on statuses which an earlier one stored."""
    tree = {"statuses": Pointer(statuses), "programs": Scalar(statuses.numel), "at_once": _AT_ONCE}
    return triton_launch("check", check, tree, (ceil_div(statuses.numel, _AT_ONCE),), **ASSERTING)
