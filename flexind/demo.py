"""The `demo` command: one row of the benchmark, small enough for a first run."""

from __future__ import annotations

import argparse

from flexind.bench import report
from flexind.bench.contenders import OURS, STOCK, parse_contender
from flexind.bench.measure import AttentionRow, Bench
from flexind.bench.workloads import parse_workload
from flexind.environment import add_device_argument, headline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)


def run(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    device = arguments.device
    tokens = 2048 if device.type == "cpu" else 8192
    workload = parse_workload(f"documents=1,8,{tokens},64,causal,docs:300", device)
    print(f"Causal attention within packed documents: {tokens} tokens, 8 heads of 64, {workload.dtype}")
    print(headline(device))
    bench = Bench(AttentionRow(workload, device))
    for name, meaning in {
        OURS: 'torch.compile(flex_attention, backend="flexind")',
        STOCK: "torch.compile(flex_attention), which has no backward on the CPU",
        "sdpa": "scaled_dot_product_attention with the same mask",
    }.items():
        print(f"Preparing {name}: {meaning}", flush=True)
        bench.prepare(parse_contender(name))
    measurements = bench.time()
    print("", report.table(measurements), "", *report.notes(measurements), sep="\n")
    if report.failed(measurements):
        return 1
    print("flexind's output and gradients match a float64 reference.")
    return 0
