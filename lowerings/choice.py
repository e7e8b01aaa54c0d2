"""Whether an SDPA or varlen call takes our kernels or PyTorch's. A forward and its backward get the same answer."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from flexind.lowerings.device import describe_device
from flexind.lowerings.options import Options
from flexind.lowerings.report import Slower
from flexind.lowerings.sizes import typical
from flexind.templates.device import Device, Vendor
from flexind.templates.problem import FEW_QUERIES, LARGEST_HEAD_DIM, Unsupported
from flexind.templates.select import is_hopper

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Head dims up to which our kernels beat PyTorch's on sm_90.
_WIDEST_TUNED = {torch.bfloat16: 256, torch.float16: 256, torch.float32: 64}
_WORTH_PLANNING, _WORTH_PLANNING_TO_TRAIN = 4 * 10**9, 10**9


@dataclass(frozen=True)
class Candidate:
    """What the choice depends on. The tensors are the traced values."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None = None
    trains: bool = False
    dropout: float = 0.0
    fused: bool = True
    """Whether PyTorch has a fused kernel for it."""
    max_q: int | None = None
    """The typical length of the longest sequence, when the query packs several."""


def check(call: Candidate, options: Options) -> None:
    """Raises `Unsupported` for a call that is left to PyTorch."""
    device = describe_device(call.query.device)
    if call.dropout != 0:
        raise Unsupported("it has dropout")
    if call.query.dtype not in _DTYPES:
        raise Unsupported(f"its dtype is {call.query.dtype}")
    if max(call.query.shape[-1], call.value.shape[-1]) > LARGEST_HEAD_DIM:
        raise Unsupported(f"a head dim is above {LARGEST_HEAD_DIM}")
    if options.strict or options.sdpa == "flexind":
        return
    if options.sdpa == "fallback":
        raise Slower('flexind.sdpa is "fallback"')
    if options.template == "auto" and not options.batch_invariant and call.fused and device.vendor is not Vendor.CPU:
        _check_faster(call, device)


def _check_faster(call: Candidate, device: Device) -> None:
    queries = typical(call.query.shape[-2]) if call.max_q is None else call.max_q
    if queries <= FEW_QUERIES and not call.trains:
        return
    head_dim = max(typical(tensor.shape[-1]) for tensor in (call.query, call.value))
    if not is_hopper(device) or head_dim > _WIDEST_TUNED.get(call.query.dtype, 0):
        raise Slower(f"ours is not known to be faster for {call.query.dtype} at head dim {head_dim} on {device.arch}")
    if call.trains and call.query.dtype == torch.float32:
        raise Slower("our backward is not known to be faster in fp32")
    if call.mask is not None and call.mask.is_floating_point() and typical((1, 1, 1, *call.mask.shape)[-3]) > 1:
        raise Slower("an additive mask for each head is a bias, which leaves no tiles to skip")
    products = math.prod(map(typical, call.query.shape)) * typical(call.key.shape[-2])
    least = _WORTH_PLANNING_TO_TRAIN if call.trains else _WORTH_PLANNING
    if call.mask is None and call.max_q is None and products < least:
        raise Slower("the call is too short to repay the launch that plans its work")
