"""The threads that compile beside the caller. A worker process would take as long to import torch as a kernel takes."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch._inductor.async_compile import get_compile_threads

from flexind.fallbacks.deep_calls import call_deeply

# A job needs the GIL for a moment after each of its many native calls, and would wait Python's usual 5 ms for it.
_SWITCH_SECONDS = 1e-4


def _done_here[T](job: Callable[..., T], *arguments: Any) -> Future[T]:
    future: Future[T] = Future()
    try:
        future.set_result(job(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


class _Threads:
    """While any job is unfinished, Python switches threads sooner."""

    def __init__(self) -> None:
        self.unfinished = 0
        self._usual_seconds = sys.getswitchinterval()
        self._lock = threading.Lock()
        self._pool: ThreadPoolExecutor | None = None

    def submit[T](self, job: Callable[..., T], *arguments: Any) -> Future[T]:
        if not threading.main_thread().is_alive():  # Pools refuse work once the main thread has returned.
            return _done_here(job, *arguments)
        with self._lock:
            self._pool = self._pool or ThreadPoolExecutor(get_compile_threads(), thread_name_prefix="flexind_compile")
            future = self._pool.submit(call_deeply, job, *arguments)
            self.unfinished += 1
            if self.unfinished == 1:
                self._usual_seconds = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual_seconds, _SWITCH_SECONDS))
        future.add_done_callback(self._count_finished)
        return future

    def forget(self) -> None:
        """A forked child has none of its parent's threads."""
        if self.unfinished:
            sys.setswitchinterval(self._usual_seconds)
        self.unfinished, self._lock, self._pool = 0, threading.Lock(), None

    def _count_finished(self, _: object) -> None:
        with self._lock:
            self.unfinished -= 1
            if not self.unfinished:
                sys.setswitchinterval(self._usual_seconds)


threads = _Threads()
os.register_at_fork(after_in_child=threads.forget)
