"""Measures one row of the table: first every contender is compiled and checked, then all are timed."""

from __future__ import annotations

import functools
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch._functorch.config

from flexind.bench import timing
from flexind.bench.accuracy import Reference, Verdict
from flexind.bench.contenders import Contender, NotApplicable, Task
from flexind.bench.inputs import make_call
from flexind.bench.oracle import Results, Sample
from flexind.bench.workloads import Workload

FORWARD = "forward"
BACKWARD = "backward"


@dataclass
class Measurement:
    """One cell of the table."""

    row: str
    phase: str
    contender: str
    ms: float | None = None
    error_share: float | None = None
    """The largest error, as a share of what the accuracy rule allows."""
    problem: str | None = None
    """Why there is no time, or what was wrong with the result."""
    traceback: str | None = None
    first_call_s: float | None = None
    peak_bytes: int | None = None
    kernel_ms: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Trial:
    """A call that has run once."""

    run: timing.Run
    verdicts: Sequence[Verdict]
    first_call_s: float


class Row(Protocol):
    """It is pickled for a worker process, so it makes its tensors when first asked."""

    name: str
    workload: Workload
    device: torch.device
    phases: tuple[str, ...]

    def trials(self, contender: Contender) -> Iterator[Trial]:
        """One for each phase in turn, as far as the contender goes."""

    def times(self, runs: Sequence[timing.Run]) -> list[float]: ...


class AttentionRow:
    def __init__(self, workload: Workload, device: torch.device, through_sdpa: bool = False, backward: bool = True):
        self.name, self.workload, self.device, self.through_sdpa = workload.name, workload, device, through_sdpa
        self.phases: tuple[str, ...] = (FORWARD, BACKWARD) if backward and not workload.decodes else (FORWARD,)

    @functools.cached_property
    def task(self) -> Task:
        return Task(self.workload, make_call(self.workload, self.device, BACKWARD in self.phases), self.through_sdpa)

    @functools.cached_property
    def reference(self) -> Reference:
        return Reference(self.task.call, Sample.corners(self.task.call))

    def trials(self, contender: Contender) -> Iterator[Trial]:
        for run, results, seconds in self.first_calls(contender):
            yield Trial(run, self.reference.verdicts(results), seconds)

    def first_calls(self, contender: Contender) -> Iterator[tuple[timing.Run, Results, float]]:
        call, attention = self.task.call, contender.attention(self.task)
        trains = attention.trains and BACKWARD in self.phases
        inputs = [tensor if trains else tensor.detach() for tensor in (call.query, call.key, call.value)]

        def forward() -> torch.Tensor:
            with torch.set_grad_enabled(trains):
                return attention.function(*inputs)

        out, seconds = first_call(forward, self.device)
        yield forward, Results(out), seconds
        if trains:
            leaves = [*inputs, *call.captures]
            backward = functools.partial(torch.autograd.grad, out, leaves, call.grad_out, retain_graph=True)
            (query, key, value, *captures), seconds = first_call(backward, self.device)
            yield backward, Results(grad_query=query, grad_key=key, grad_value=value, grad_captures=captures), seconds

    def times(self, runs: Sequence[timing.Run]) -> list[float]:
        return timing.run_times(runs, self.device)


def first_call(run: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    start = time.perf_counter()
    result = run()
    timing.synchronize(device)
    return result, time.perf_counter() - start


class Bench:
    """Holds a row's compiled calls between their checking and their timing."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.measurements: list[Measurement] = []
        self._runs: list[tuple[Measurement, timing.Run]] = []

    # A backward that is timed runs many times on the same saved tensors, so it must not overwrite them.
    @torch._functorch.config.patch(donated_buffer=False)
    def prepare(self, contender: Contender) -> None:
        trials = self.row.trials(contender)
        for phase in self.row.phases:
            cell = Measurement(self.row.name, phase, contender.name)
            try:
                trial = next(trials)
            except (StopIteration, NotApplicable):
                return
            except Exception as error:
                cell.problem = f"{type(error).__name__}: {error}"
                cell.traceback = traceback.format_exc()
            else:
                cell.first_call_s = trial.first_call_s
                cell.error_share = max((verdict.share_of_limit for verdict in trial.verdicts), default=None)
                cell.problem = "; ".join(str(verdict) for verdict in trial.verdicts if not verdict.passed) or None
                self._runs.append((cell, trial.run))
            self.measurements.append(cell)

    @torch._functorch.config.patch(donated_buffer=False)
    def time(self, profile: bool = False) -> list[Measurement]:
        times = self.row.times([run for _, run in self._runs])
        for (cell, run), ms in zip(self._runs, times, strict=True):
            cell.ms = ms
            cell.peak_bytes = timing.peak_bytes(run, self.row.device)
            if profile:
                cell.kernel_ms = timing.kernel_times(run, self.row.device)
        return self.measurements
