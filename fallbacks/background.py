"""Compiles NVIDIA kernels side by side.

Triton's front end holds the GIL and swaps the process's warning filters, so the caller waits until it is through.
The later two thirds of a compilation (MLIR, LLVM and ptxas) run on a thread, beside the caller.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from torch._inductor.async_compile import get_compile_threads

from flexind.fallbacks import elf, jit
from flexind.fallbacks.signature import Signature
from flexind.fallbacks.threads import threads


class Compiled(NamedTuple):
    """All that is kept of Triton's result, which also holds megabytes of intermediate code."""

    metadata: Any
    cubin: bytes


def _compile(signature: Signature, arch: int, after_front_end: Callable[[], None]) -> Compiled:
    target = jit.Target("cuda", arch, 32)
    kernel = jit.compile_for(signature, target, after_front_end)
    if not elf.is_whole(kernel.asm["cubin"]):
        for path in kernel.metadata_group.values():
            Path(path).unlink(missing_ok=True)
        kernel = jit.compile_for(signature, target, after_front_end)
    return Compiled(kernel.metadata, kernel.asm["cubin"])


@functools.lru_cache(maxsize=256)
def start(signature: Signature, arch: int) -> Future[Compiled]:
    jit.function(signature.kernel)  # Imports the kernel's modules here: two threads that import at once can deadlock.
    parsed = threading.Event()
    compiling = threads.submit(_compile, signature, arch, parsed.set)
    compiling.add_done_callback(lambda _: parsed.set())
    parsed.wait()
    return compiling


def start_if_spare(signature: Signature, arch: int) -> None:
    """For a kernel that may never run. It joins others that are compiling, and leaves a thread free."""
    if 0 < threads.unfinished < get_compile_threads() - 1:
        start(signature, arch)


def finish(signature: Signature, arch: int) -> Compiled:
    # It may have started long ago, in a cache folder that was since removed.
    with contextlib.suppress(OSError):
        return _result(signature, arch)
    return _result(signature, arch)


def _result(signature: Signature, arch: int) -> Compiled:
    """A failure is not remembered: ptxas may only have been interrupted."""
    try:
        return start(signature, arch).result()
    except Exception:
        start.cache_clear()
        raise


os.register_at_fork(after_in_child=start.cache_clear)
