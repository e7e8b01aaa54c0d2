"""A new process with empty compiler caches, for timing a first call as a user meets it."""

from __future__ import annotations

import importlib
import multiprocessing
import multiprocessing.util
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import torch

from flexind.bench.contenders import Contender


class ColdProcess:
    """Inductor is loaded before anything is timed. Both compilers need it, and only flexind's import is its cost."""

    def __init__(self, device: torch.device) -> None:
        self._cache = tempfile.TemporaryDirectory()
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (self._cache.name, device))
        # A worker that ends would otherwise wait for this child before it tells it to end.
        multiprocessing.util.Finalize(None, self.close, exitpriority=sys.maxsize)

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._pool.submit(function, *arguments)

    def close(self) -> None:
        self._pool.shutdown()
        self._cache.cleanup()


def loading_seconds(contender: Contender) -> float:
    """What the first `torch.compile` of a process takes before any call: it imports the backend."""
    start = time.perf_counter()
    contender.compile(lambda: None)
    return time.perf_counter() - start


def _start(cache: str, device: torch.device) -> None:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    importlib.import_module("torch._inductor.compile_fx")
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index or 0)


def _end_with_parent() -> None:
    """A worker that is killed for its silence would otherwise leave this process holding the GPU's memory."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
