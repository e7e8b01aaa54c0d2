"""Gives each row a process of its own, so that rows compile side by side and a crash or a hang costs one row."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait

import torch
import torch._inductor.config

from flexind.bench import timing
from flexind.bench.contenders import Contender
from flexind.bench.measure import Bench, Measurement, Row

_EXIT_SECONDS = 30


@dataclass(frozen=True)
class Schedule:
    jobs: int
    timeout_s: float
    """For compiling and checking one contender, and for timing one row."""
    profile: bool
    timing_lock: contextlib.AbstractContextManager[object]


def measure_rows(
    rows: Sequence[Row], contenders: Sequence[Contender], schedule: Schedule, say: Callable[[str], None]
) -> Iterator[list[Measurement]]:
    """Yields each row's measurements. While one row is timed, every other worker sleeps."""
    for wave in itertools.batched(rows, schedule.jobs):
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(contextlib.closing(_Worker(row, contenders, schedule))) for row in wave]
            for worker in workers:
                # Processes take a while to end. All are told before any is awaited.
                stack.callback(worker.pipe.close)
            _listen(workers, say)
            for worker in workers:
                with schedule.timing_lock:
                    worker.start_timing()
                    _listen([worker], say)
                yield worker.measurements


class _Worker:
    """The parent's end. The child sends its measurements so far, with the contender that it starts on or None."""

    def __init__(self, row: Row, contenders: Sequence[Contender], schedule: Schedule) -> None:
        context = multiprocessing.get_context("spawn")
        self.row, self.timeout_s = row, schedule.timeout_s
        self.contender: str | None = contenders[0].name
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_work, args=(far_end, row, contenders, schedule.profile))
        self.process.start()
        far_end.close()
        self.measurements: list[Measurement] = []
        self.deadline: float | None = time.monotonic() + self.timeout_s

    def start_timing(self) -> None:
        if not self.pipe.closed:
            self.deadline = time.monotonic() + self.timeout_s
            with contextlib.suppress(BrokenPipeError):
                self.pipe.send(None)

    def receive(self, say: Callable[[str], None]) -> None:
        try:
            self.measurements, self.contender = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(self.timeout_s)
            self.give_up(f"the worker process ended with code {self.process.exitcode}")
            return
        self.deadline = time.monotonic() + self.timeout_s if self.contender else None
        if self.contender:
            say(f"{self.row.name}: compiling and checking {self.contender}")

    def give_up(self, problem: str) -> None:
        self.close()
        self.deadline = None
        if self.contender:
            self.measurements.append(Measurement(self.row.name, self.row.phases[0], self.contender))
        stage = f"preparing {self.contender}" if self.contender else "timing"
        for cell in self.measurements:
            cell.problem = cell.problem or f"{problem} while {stage}"

    def close(self) -> None:
        """An idle child ends when its pipe closes. A busy one is killed."""
        self.pipe.close()
        self.process.join(_EXIT_SECONDS if self.deadline is None else 0)
        self.process.kill()
        self.process.join()


def _listen(workers: Sequence[_Worker], say: Callable[[str], None]) -> None:
    while busy := {worker: worker.deadline for worker in workers if worker.deadline is not None}:
        ready = wait([worker.pipe for worker in busy], max(0, min(busy.values()) - time.monotonic()))
        for worker, deadline in busy.items():
            if worker.pipe in ready:
                worker.receive(say)
            elif deadline <= time.monotonic():
                worker.give_up(f"no answer in {worker.timeout_s:g} s")


def _work(pipe: Connection, row: Row, contenders: Sequence[Contender], profile: bool) -> None:
    # Inductor's own pool of compiler processes would only compete with the other workers, and outlive a killed one.
    torch._inductor.config.compile_threads = 1
    if row.device.type != "cpu":
        torch.accelerator.set_device_index(row.device.index or 0)
    bench = Bench(row)
    for contender in contenders:
        pipe.send((bench.measurements, contender.name))
        bench.prepare(contender)
        # After a fault every GPU call raises, and the measurements already say why.
        with contextlib.suppress(RuntimeError):
            timing.release_memory(row.device)
    pipe.send((bench.measurements, None))
    with contextlib.suppress(EOFError):
        pipe.recv()
        pipe.send((bench.time(profile), None))
        # A process that exits would disturb the next row's timing, so all wait for their pipes to close.
        pipe.recv()
