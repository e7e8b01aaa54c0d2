"""Rows for what attention costs beside its kernels: building a block mask, the host's time, the first call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import flexind
from flexind.bench import timing
from flexind.bench.accuracy import Verdict
from flexind.bench.cold import ColdProcess, loading_seconds
from flexind.bench.contenders import OURS, Contender, compilers_only
from flexind.bench.inputs import make_block_mask, make_pattern
from flexind.bench.measure import AttentionRow, Row, Trial, first_call
from flexind.bench.workloads import Workload, parse_workload


def cost_rows(device: torch.device) -> list[Row]:
    on_cpu = device.type == "cpu"
    short, long = (4096, 16384) if on_cpu else (32768, 131072)
    padded = "8,8:2,512,64" if on_cpu else "8,32:8,2048,128"
    causal = "1,8,2048,64" if on_cpu else "2,16,8192,128"

    def workload(text: str) -> Workload:
        return parse_workload(text, device)

    return [
        AttentionRow(workload(f"padded_sdpa={padded},causal,padded"), device, through_sdpa=True),
        BlockMaskRow(workload(f"block_mask_{short}=1,1,{short},1,causal,docs:150"), device),
        BlockMaskRow(workload(f"block_mask_{long}=1,1,{long},1,causal,docs:150"), device, stock_eager=False),
        HostRow(workload("host_time=1,2,128,64,causal"), device, backward=False),
        HostRow(workload("host_time_training=1,2,128,64,causal"), device),
        FirstCallRow(workload(f"first_call={causal},causal"), device, backward=not on_cpu),
    ]


class BlockMaskRow:
    phases: tuple[str, ...] = ("compiled", "eager")

    def __init__(self, workload: Workload, device: torch.device, stock_eager: bool = True) -> None:
        self.name, self.workload, self.device, self.stock_eager = workload.name, workload, device, stock_eager

    def trials(self, contender: Contender) -> Iterator[Trial]:
        compilers_only(contender)
        create = flexind.create_block_mask if contender.kind == OURS else create_block_mask
        shape, pattern = self.workload.shape, make_pattern(self.workload, self.device)
        expected = make_block_mask(shape, pattern, self.device)
        functions = [contender.compile(create)] + [create] * (contender.kind == OURS or self.stock_eager)
        for function in functions:
            run = functools.partial(function, pattern.mask_mod, None, None, shape.q_len, shape.kv_len, self.device)
            mask, seconds = first_call(run, self.device)
            yield Trial(run, [Verdict("block lists", "count of", _differences(mask, expected), 0)], seconds)

    def times(self, runs: Sequence[timing.Run]) -> list[float]:
        return timing.run_times(runs, self.device)


class HostRow(AttentionRow):
    def trials(self, contender: Contender) -> Iterator[Trial]:
        compilers_only(contender)
        yield from super().trials(contender)

    def times(self, runs: Sequence[timing.Run]) -> list[float]:
        return timing.host_times(runs, self.device)


class FirstCallRow:
    """Compiles in a new process with empty caches."""

    def __init__(self, workload: Workload, device: torch.device, backward: bool) -> None:
        self.name, self.workload, self.device = workload.name, workload, device
        self.row = AttentionRow(workload, device, backward=backward)
        self.phases: tuple[str, ...] = ("both" if backward else "forward",)

    def trials(self, contender: Contender) -> Iterator[Trial]:
        compilers_only(contender)
        yield Trial(functools.cache(functools.partial(self._cold_ms, contender)), [], 0)

    def times(self, runs: Sequence[timing.Run]) -> list[float]:
        return [run() for run in runs]

    def _cold_ms(self, contender: Contender) -> float:
        with contextlib.closing(ColdProcess(self.device)) as process:
            return process.submit(_first_calls_ms, self.row, contender).result()


def _first_calls_ms(row: AttentionRow, contender: Contender) -> float:
    """Nothing is checked between the two calls: kernels that compile in the background would gain that time."""
    return 1000 * (loading_seconds(contender) + sum(seconds for _, _, seconds in row.first_calls(contender)))


def _differences(actual: BlockMask, expected: BlockMask) -> int:
    counts = "kv_num_blocks", "full_kv_num_blocks", "q_num_blocks", "full_q_num_blocks"
    pairs = [(getattr(actual, name), getattr(expected, name)) for name in counts]
    return sum(int((left != right).sum()) for left, right in [*pairs, (actual.to_dense(), expected.to_dense())])
