"""The `bench` command."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import fnmatch
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from flexind.bench import report
from flexind.bench.chart import chart
from flexind.bench.contenders import default_contenders, parse_contender
from flexind.bench.costs import cost_rows
from flexind.bench.measure import AttentionRow, Measurement, Row
from flexind.bench.model import model_rows, model_workloads
from flexind.bench.patterns import term_syntax
from flexind.bench.workers import Schedule, measure_rows
from flexind.bench.workloads import DTYPES, SYNTAX, Workload, parse_workload, standard_workloads
from flexind.environment import add_device_argument, environment, headline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="names of standard rows, or patterns such as 'causal*' (default: all)")
    terms = ", ".join([*term_syntax(), *DTYPES])
    add("--shape", action="append", default=[], help=f"your own row, {SYNTAX}, with any of {terms}; may be repeated")
    modes = "compile flex_attention or SDPA alone, measure the costs beside kernels, or compile a whole model"
    add("--mode", choices=["flex", "sdpa", "costs", "model"], default="flex", help=modes)
    add("--layers", type=int, help="of the model (default: 16 on a GPU, 2 on a CPU)")
    contenders = "flexind[:OPTION=VALUE,...], stock, autotuned, sdpa, cudnn, fa2, fa3, fa4"
    add("--contenders", nargs="+", metavar="NAME", help=f"any of {contenders} (default: those that suit the device)")
    add_device_argument(parser)
    add("--forward-only", action="store_true", help="time inference, and no backward")
    add("--kernels", action="store_true", help="also show the time in each GPU kernel")
    add("--jobs", type=int, default=1, help="rows to compile side by side; each holds its tensors until it is timed")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="give up on a row that is silent for so long")
    add("--lock", type=Path, metavar="FILE", help="hold a lock on this file while timing, to share a device")
    add("--json", type=Path, metavar="FILE", help="write every measurement here, after each row")
    add("--chart", type=Path, metavar="FILE", help="draw the speedups here, as SVG")
    add("--list", action="store_true", help="print the standard rows and stop")


def run(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    device = arguments.device
    try:
        if arguments.list:
            print(*(f"{row.name}={row.workload.text}" for row in _standard_rows(arguments)), sep="\n")
            return 0
        rows, schedule = _rows(arguments), _schedule(arguments)
        contenders = [
            parse_contender(name) for name in dict.fromkeys(arguments.contenders or default_contenders(device))
        ]
        for path in filter(None, (arguments.json, arguments.chart)):
            if path.is_dir() or not os.access(path.parent, os.W_OK):
                raise ValueError(f"cannot write the file {path}")
    except ValueError as error:
        parser.error(str(error))
    start = time.monotonic()

    def say(text: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {text}", file=sys.stderr, flush=True)

    facts, title = environment(), headline(device)
    measurements: list[Measurement] = []
    for done, cells in enumerate(measure_rows(rows, contenders, schedule, say), 1):
        measurements += cells
        say(f"{done} of {len(rows)} done: {rows[done - 1].name} {_summary(cells)}")
        if arguments.json:
            arguments.json.write_text(_json(measurements, facts), encoding="utf-8")
    if arguments.chart:
        arguments.chart.write_text(chart(measurements, title), encoding="utf-8")
    print(title, "", report.table(measurements), "", *report.notes(measurements), sep="\n")
    return int(report.failed(measurements))


def _rows(arguments: argparse.Namespace) -> list[Row]:
    if arguments.layers is not None and (arguments.layers < 1 or arguments.mode != "model"):
        raise ValueError("--layers must be at least 1, and needs --mode model")
    if arguments.mode == "model" and (arguments.forward_only or arguments.kernels):
        raise ValueError("--mode model takes neither --forward-only nor --kernels")
    by_name = {row.name: row for row in _standard_rows(arguments)}
    patterns = [pattern for text in arguments.rows for pattern in text.split(",") if pattern]
    chosen: dict[str, Row] = {}
    for pattern in patterns or ([] if arguments.shape else ["*"]):
        # On the CPU "dense" stands for dense_fp32 and dense_bf16.
        names = fnmatch.filter(by_name, pattern) or fnmatch.filter(by_name, f"{pattern}_*")
        if not names:
            raise ValueError(f"no row matches {pattern!r}: the rows are {', '.join(by_name)}")
        chosen |= {name: by_name[name] for name in names}
    rows = [
        *chosen.values(),
        *_rows_of([parse_workload(text, arguments.device) for text in arguments.shape], arguments),
    ]
    if len({row.name for row in rows}) < len(rows):
        raise ValueError("two rows have the same name")
    return rows


def _standard_rows(arguments: argparse.Namespace) -> list[Row]:
    if arguments.mode == "costs":
        return cost_rows(arguments.device)
    return _rows_of((model_workloads if arguments.mode == "model" else standard_workloads)(arguments.device), arguments)


def _rows_of(workloads: Sequence[Workload], arguments: argparse.Namespace) -> list[Row]:
    device = arguments.device
    if arguments.mode == "model":
        layers = arguments.layers or (2 if device.type == "cpu" else 16)
        return [row for workload in workloads for row in model_rows(workload, device, layers)]
    return [AttentionRow(one, device, arguments.mode == "sdpa", not arguments.forward_only) for one in workloads]


def _schedule(arguments: argparse.Namespace) -> Schedule:
    if arguments.jobs < 1 or not 0 < arguments.timeout < 1e6:
        raise ValueError("--jobs must be at least 1, and --timeout between 0 and a million seconds")
    lock = FileLock(arguments.lock) if arguments.lock else contextlib.nullcontext()
    return Schedule(arguments.jobs, arguments.timeout, arguments.kernels, lock)


def _summary(cells: Sequence[Measurement]) -> str:
    times: dict[str, list[str]] = {}
    for cell in cells:
        times.setdefault(cell.contender, []).append(report.cell_text(cell))
    return ", ".join(f"{name} {' / '.join(texts)}" for name, texts in times.items())


def _json(measurements: Sequence[Measurement], facts: dict[str, str]) -> str:
    lines = report.lines_of(measurements)
    ours = dict.fromkeys(cell.contender for cell in measurements if report.is_ours(cell.contender))
    cells = [dataclasses.asdict(cell) for cell in measurements]
    for cell in cells:
        # JSON has no infinity, which is the share of a NaN result.
        cell["error_share"] = cell["error_share"] and min(cell["error_share"], sys.float_info.max)
    means = {name: report.geometric_means(lines, name) for name in ours}
    return json.dumps({"environment": facts, "geometric_means": means, "measurements": cells}, indent=1)
