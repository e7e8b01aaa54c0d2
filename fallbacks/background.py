"""Compiles NVIDIA kernels side by side, and uses the wait for one to start those that will soon be needed.

Triton's front end holds the GIL and swaps the process's warning filters, so the caller waits until it is through.
The later two thirds of a compilation (MLIR, LLVM and ptxas) run on a thread, beside the caller.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from torch._inductor.async_compile import get_compile_threads

from flexind.fallbacks import jit
from flexind.fallbacks.signature import Signature

_expected: collections.deque[tuple[Signature, int]] = collections.deque(maxlen=32)
_running: set[Future[Compiled]] = set()


class Compiled(NamedTuple):
    """All that is kept of Triton's result, which also holds megabytes of intermediate code."""

    metadata: Any
    cubin: bytes


def _compile(signature: Signature, arch: int, after_front_end: Callable[[], None]) -> Compiled:
    kernel = jit.compile_for(signature, jit.Target("cuda", arch, 32), after_front_end)
    return Compiled(kernel.metadata, kernel.asm["cubin"])


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """A worker process would take as long to import torch as a kernel takes to compile."""
    return ThreadPoolExecutor(get_compile_threads(), thread_name_prefix="flexind_compile")


@functools.lru_cache(maxsize=256)
def start(signature: Signature, arch: int) -> Future[Compiled]:
    jit.function(signature.kernel)  # Imports the kernel's modules here: two threads that import at once can deadlock.
    parsed = threading.Event()
    compiling = _threads().submit(_compile, signature, arch, parsed.set)
    _running.add(compiling)
    compiling.add_done_callback(_running.discard)
    compiling.add_done_callback(lambda _: parsed.set())
    parsed.wait()
    return compiling


def expect(signature: Signature, arch: int) -> None:
    """The kernel is started only in time that would be spent waiting for another, and on a thread that is free."""
    _expected.append((signature, arch))


def finish(signature: Signature, arch: int) -> Compiled:
    compiling = start(signature, arch)
    while _expected and not compiling.done():
        if len(busy := _running.copy()) >= get_compile_threads():
            wait(busy, return_when=FIRST_COMPLETED)
        else:
            with contextlib.suppress(IndexError):  # Another thread took the last one.
                start(*_expected.popleft())
    return compiling.result()


def _forget_threads() -> None:
    _threads.cache_clear()
    start.cache_clear()
    _running.clear()


os.register_at_fork(after_in_child=_forget_threads)
