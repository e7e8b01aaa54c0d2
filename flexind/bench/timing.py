"""Clocks. Each takes the calls to compare and returns milliseconds for each."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import DeviceType

type Run = Callable[[], Any]

_CPU_REPEATS = 7
_CPU_PATIENCE_MS = 4000
_GPU_REPEATS = 11
_HOST_REPEATS = 200
_FINISHED_REPEATS, _FINISHED_MS = 3, 100
_FLUSH_BYTES = 128 << 20
_HEAD_START_CYCLES = (20_000_000, 200_000_000)
_REST_SECONDS = 0.1


def run_times(runs: Sequence[Run], device: torch.device) -> list[float]:
    if device.type == "cpu":
        return best_of_interleaved(runs, _wall_ms)
    flush = torch.zeros(_FLUSH_BYTES // 4, device=device)
    return [_gpu_ms(run, flush) for run in runs]


def host_times(runs: Sequence[Run], device: torch.device) -> list[float]:
    """The time until a call returns, which on a GPU is before its kernels finish."""

    def host_ms(run: Run) -> float:
        synchronize(device)
        return statistics.median(_wall_ms(run) for _ in range(_HOST_REPEATS))

    return best_of_interleaved(runs, host_ms)


def finished_ms(run: Run, device: torch.device) -> float:
    """The median wall-clock time from a call until the device has finished it, whichever of the two is slower."""

    def finish() -> None:
        run()
        synchronize(device)

    times: list[float] = []
    while len(times) < _FINISHED_REPEATS or sum(times) < _FINISHED_MS:
        times.append(_wall_ms(finish))
    return statistics.median(times)


def kernel_times(run: Run, device: torch.device) -> dict[str, float]:
    """Milliseconds in each GPU kernel of one call."""
    with torch.profiler.profile(acc_events=True) as profile:
        run()
        synchronize(device)
    times: Counter[str] = Counter()
    for event in profile.events() or ():
        if event.device_type != DeviceType.CPU and not event.is_user_annotation:
            times[event.name] += event.device_time / 1000
    return dict(times)


def peak_bytes(run: Run, device: torch.device) -> int | None:
    """The most GPU memory that a call holds, its results included. None for a call made in another process."""
    if device.type == "cpu":
        return None
    gpu = torch.get_device_module(device)
    gpu.reset_peak_memory_stats()
    before = gpu.memory_allocated()
    run()
    return gpu.max_memory_allocated() - before or None


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()


def release_memory(device: torch.device) -> None:
    """For the other processes on the device."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def best_of_interleaved(runs: Sequence[Run], clock: Callable[[Run], float], rounds: int = _CPU_REPEATS) -> list[float]:
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, so_far in zip(runs, times, strict=True):
            if len(so_far) < 2 or sum(so_far) < _CPU_PATIENCE_MS:
                so_far.append(clock(run))
    return list(map(min, times))


def _wall_ms(run: Run) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1000


def _gpu_ms(run: Run, flush: torch.Tensor) -> float:
    """The median time between events around a call that finds a cold L2 cache and never waits for the host."""
    gpu = torch.get_device_module(flush.device)
    for cycles in _HEAD_START_CYCLES:
        events = [[gpu.Event(enable_timing=True) for _ in range(2)] for _ in range(_GPU_REPEATS)]
        run()
        flush.sum()
        gpu.synchronize()
        # Every contender starts from the same power state.
        time.sleep(_REST_SECONDS)
        if hasattr(gpu, "_sleep"):
            gpu._sleep(cycles)
        overtaken = 0
        for start, end in events:
            flush.sum()
            start.record()
            run()
            end.record()
            overtaken += start.query()
        gpu.synchronize()
        if overtaken <= _GPU_REPEATS // 4:
            break
    return statistics.median(start.elapsed_time(end) for start, end in events)
