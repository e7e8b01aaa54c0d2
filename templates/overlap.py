"""From NVIDIA's sm_90 on, a kernel can start while the one before it runs, which hides the gap between launches."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from flexind.templates.device import Device, Vendor


def can_overlap(device: Device) -> bool:
    return device.vendor is Vendor.NVIDIA and int(device.arch.removeprefix("sm_")) >= 90


def overlap_options(device: Device) -> dict[str, Any]:
    """For a kernel that calls `follow_previous_kernel`."""
    return {"launch_pdl": True} if can_overlap(device) else {}


@triton.jit
def follow_previous_kernel(overlapped: tl.constexpr = True) -> None:
    """A kernel that has the option `launch_pdl` calls this before it writes, or reads what the one before it writes.

    It lets the next one start too.
    """
    if overlapped:
        instructions: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(instructions, "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)
