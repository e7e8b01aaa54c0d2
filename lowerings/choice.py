"""Whether an SDPA or varlen call takes our kernels or PyTorch's. A forward and its backward get the same answer."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from flexind.lowerings.device import describe_device
from flexind.lowerings.options import Options
from flexind.lowerings.report import Slower
from flexind.templates.device import Vendor
from flexind.templates.problem import Unsupported
from flexind.templates.select import is_hopper

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LARGEST_HEAD_DIM = 512
FEW_QUERIES = 64


@dataclass(frozen=True)
class Candidate:
    """What the choice depends on. The tensors are the traced values."""

    query: torch.Tensor
    value: torch.Tensor
    queries: int
    """Typically, in one sequence."""
    masked: bool = False
    dropout: float = 0.0
    fused: bool = True
    """Whether PyTorch has a fused kernel for it."""


def check(call: Candidate, options: Options) -> None:
    """Raises `Unsupported` for a call that is left to PyTorch."""
    device = describe_device(call.query.device)
    if call.dropout != 0:
        raise Unsupported("it has dropout")
    if call.query.dtype not in _DTYPES:
        raise Unsupported(f"its dtype is {call.query.dtype}")
    if max(call.query.shape[-1], call.value.shape[-1]) > _LARGEST_HEAD_DIM:
        raise Unsupported(f"a head dim is above {_LARGEST_HEAD_DIM}")
    if options.strict or options.sdpa == "flexind":
        return
    if options.sdpa == "fallback":
        raise Slower('flexind.sdpa is "fallback"')
    if options.template != "auto" or device.vendor is Vendor.CPU or not call.fused or call.queries <= FEW_QUERIES:
        return
    if not (is_hopper(device) and call.query.dtype.itemsize == 2):
        raise Slower(f"PyTorch's kernel is tuned for {call.query.dtype} on {device.arch}, and ours is not")
