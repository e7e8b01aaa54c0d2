"""What a Python wrapper calls: turns a kernel's text into a function of its flat arguments."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._inductor.async_compile import AsyncCompile, get_compile_threads
from torch._inductor.codecache import LambdaFuture
from torch._inductor.runtime.hints import DeviceProperties

from flexind.fallbacks import background, cpu, cuda, jit
from flexind.fallbacks.signature import Signature, Slot
from flexind.templates.launch import Kernel, Launch

__all__ = ["Kernel", "Signature", "Slot", "compile_ahead", "expect", "load", "nvidia_arch", "start", "takes_addresses"]


def nvidia_arch(device: torch.device) -> int | None:
    """The compute capability, such as 90, if kernels for this device go through our own launcher."""
    if device.type != "cuda" or os.environ.get("TRITON_INTERPRET") == "1":
        return None
    properties = DeviceProperties.create(device)
    return properties.cc if properties.type == "cuda" else None


def takes_addresses(kernel: Kernel, arch: int | None) -> bool:
    return kernel.language == "cpp" or arch is not None


def start(signature: Signature, arch: int | None, compiler: AsyncCompile) -> Callable[[], Callable[..., None]]:
    """Starts compiling. The result waits for that, so that a graph's kernels compile side by side."""
    if signature.kernel.language == "cpp":
        return cpu.start(signature, compiler)
    if arch is not None:
        return cuda.start(signature, arch)
    return lambda: jit.launcher(signature)


def load(signature: Signature, arch: int | None, compiler: AsyncCompile) -> Any:
    """A wrapper's global. `compiler` replaces futures by their results, unless it has a single thread."""
    finish = start(signature, arch, compiler)
    return LambdaFuture(finish) if get_compile_threads() > 1 else finish()


def compile_ahead(launches: Iterable[Launch], device: torch.device) -> None:
    """NVIDIA's kernels start compiling on other threads, and are ready sooner when they are asked for."""
    for signature, arch in _slowest_first(launches, device):
        background.start(signature, arch)


def expect(launches: Iterable[Launch], device: torch.device) -> None:
    """Launches that a later graph is likely to hold. NVIDIA's compile while this graph waits for its own."""
    for signature, arch in _slowest_first(launches, device):
        background.expect(signature, arch)


def _slowest_first(launches: Iterable[Launch], device: torch.device) -> list[tuple[Signature, int]]:
    if (arch := nvidia_arch(device)) is None:
        return []
    ordered = sorted(launches, key=lambda launch: launch.kernel.language != "gluon")
    return [(Signature.of(launch), arch) for launch in ordered]
