"""What a Python wrapper calls: turns a kernel's text into a function of its flat arguments."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from typing import Any

import torch
from torch._inductor.async_compile import AsyncCompile, get_compile_threads
from torch._inductor.codecache import LambdaFuture
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_compat import HAS_TRITON, triton_key

from flexind.fallbacks import background, cpu, cuda, jit
from flexind.fallbacks.signature import Signature, Slot
from flexind.fallbacks.threads import threads
from flexind.templates.launch import Kernel, Launch

# Generated wrappers name these.
__all__ = ["Kernel", "Signature", "Slot", "load"]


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


def compile_ahead(launches: Sequence[Launch], device: torch.device, expected: Sequence[Launch] = ()) -> None:
    """NVIDIA's kernels start compiling on other threads, with those that a later graph is `expected` to launch."""
    if (arch := nvidia_arch(device)) is None:
        return
    jobs: list[tuple[Launch, Callable[[Signature, int], object]]] = [(launch, background.start) for launch in launches]
    jobs += [(launch, background.start_if_spare) for launch in expected]
    # Gluon's are the large ones, which would end last.
    for launch, begin in sorted(jobs, key=lambda job: job[0].kernel.language != "gluon"):
        begin(Signature.of(launch), arch)


@contextlib.contextmanager
def warming_up(device: torch.device) -> Iterator[None]:
    """Inductor's first cache key waits while Triton hashes its 400 MB library. The block runs during that time."""
    jobs = []
    if HAS_TRITON and get_compile_threads() > 1:
        jobs.append(threads.submit(triton_key))
        if nvidia_arch(device) is not None:
            threads.submit(cuda.binder)
    yield
    wait(jobs)
