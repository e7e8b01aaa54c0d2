"""From a torch device to the facts that templates read."""

from __future__ import annotations

import torch

from flexind.templates.device import Device, Vendor
from flexind.templates.problem import Unsupported


def describe_device(device: torch.device) -> Device:
    if device.type == "cpu":
        return Device(Vendor.CPU, torch.backends.cpu.get_cpu_capability().lower())
    if device.type == "xpu":
        return _intel(device)
    if device.type == "cuda":
        # ROCm's devices are called "cuda" too, and report capabilities such as (9, 4).
        return _amd(device) if torch.version.hip else _nvidia(device)
    raise Unsupported(f"there are no kernels for {device.type} devices")


def _nvidia(device: torch.device) -> Device:
    card = torch.cuda.get_device_properties(device)
    return Device(
        Vendor.NVIDIA,
        f"sm_{card.major}{card.minor}",
        card.multi_processor_count,
        card.shared_memory_per_block_optin,
        card.warp_size,
        card.L2_cache_size,
    )


def _amd(device: torch.device) -> Device:
    card = torch.cuda.get_device_properties(device)
    return Device(
        Vendor.AMD,
        card.gcnArchName.split(":")[0],
        card.multi_processor_count,
        card.shared_memory_per_block,
        card.warp_size,
        card.L2_cache_size,
    )


def _intel(device: torch.device) -> Device:
    card = torch.xpu.get_device_properties(device)
    return Device(Vendor.INTEL, card.name, card.gpu_subslice_count, card.local_mem_size, min(card.sub_group_sizes))
