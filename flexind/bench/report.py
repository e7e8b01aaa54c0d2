"""Measurements as a table of times and ratios."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from flexind.bench.contenders import OURS, STOCK
from flexind.bench.measure import Measurement

_LONGEST_PROBLEM = 300


@dataclass(frozen=True)
class Line:
    """One phase of one row."""

    row: str
    phase: str
    cells: dict[str, Measurement]

    @property
    def best_peer(self) -> str | None:
        times = {name: cell.ms for name, cell in self.cells.items() if cell.ms and not is_ours(name)}
        return min(times, key=times.__getitem__, default=None)

    def speedup(self, contender: str, over: str | None) -> float | None:
        """A wrong result of the contender has none."""
        ours, theirs = self.cells.get(contender), self.cells.get(over or "")
        if ours is None or theirs is None or ours.problem or not ours.ms or not theirs.ms:
            return None
        return theirs.ms / ours.ms


def is_ours(contender: str) -> bool:
    return contender.partition(":")[0] == OURS


def failed(measurements: Iterable[Measurement]) -> bool:
    """Whether flexind gave a wrong result, or none."""
    return any(cell.problem and is_ours(cell.contender) for cell in measurements)


def lines_of(measurements: Iterable[Measurement]) -> list[Line]:
    lines: dict[tuple[str, str], Line] = {}
    for cell in measurements:
        lines.setdefault((cell.row, cell.phase), Line(cell.row, cell.phase, {})).cells[cell.contender] = cell
    return list(lines.values())


def geometric_means(lines: Sequence[Line], contender: str) -> dict[str, dict[str, float]]:
    """For each phase and for "all", the speedups over stock and over each line's best peer."""
    means = {}
    for phase in [*dict.fromkeys(line.phase for line in lines), "all"]:
        chosen = [line for line in lines if phase in (line.phase, "all")]
        speedups = {
            STOCK: [line.speedup(contender, STOCK) for line in chosen],
            "best peer": [line.speedup(contender, line.best_peer) for line in chosen],
        }
        known = {over: list(filter(None, values)) for over, values in speedups.items()}
        means[phase] = {over: statistics.geometric_mean(values) for over, values in known.items() if values}
    return means


def table(measurements: Sequence[Measurement]) -> str:
    """In Markdown. The ratios are those of the first flexind contender."""
    lines = lines_of(measurements)
    contenders = list(dict.fromkeys(cell.contender for cell in measurements))
    subject = next(filter(is_ours, contenders), OURS)
    rows = [["row", "pass", *(f"{name} ms" for name in contenders), "vs stock", "vs best peer", "error / limit"]]
    for line in lines:
        times = (cell_text(line.cells.get(name)) for name in contenders)
        ratios = (_ratio(line.speedup(subject, over)) for over in (STOCK, line.best_peer))
        share = line.cells[subject].error_share if subject in line.cells else None
        rows.append([line.row, line.phase, *times, *ratios, "" if share is None else f"{share:.2f}"])
    for name in filter(is_ours, contenders):
        for phase, means in geometric_means(lines, name).items():
            label = "geometric mean" if name == subject else f"geometric mean, {name}"
            if means and len({line.row for line in lines}) > 1:
                ratios = (_ratio(means.get(over)) for over in (STOCK, "best peer"))
                rows.append([label, phase, *[""] * len(contenders), *ratios, ""])
    return _markdown(rows)


def cell_text(cell: Measurement | None) -> str:
    if cell is None:
        return ""
    if cell.ms is None:
        return "fails"
    text = f"{cell.ms:.0f}" if cell.ms >= 99.95 else f"{cell.ms:#.3g}"
    return f"{text} WRONG" if cell.problem else text


def notes(measurements: Iterable[Measurement]) -> list[str]:
    """What went wrong, and where the time went if kernels were profiled."""
    found = []
    for cell in measurements:
        place = f"{cell.row} {cell.phase}, {cell.contender}"
        if cell.problem:
            found.append(f"{place}: {' '.join(cell.problem.split())[:_LONGEST_PROBLEM]}")
        if cell.kernel_ms:
            found.append(f"{place}: " + ", ".join(f"{name[:40]} {ms:.3f}" for name, ms in cell.kernel_ms.items()))
    return found


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def _markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * width if place < 2 else "-" * (width - 1) + ":" for place, width in enumerate(widths)]

    def padded(row: list[str]) -> Iterable[str]:
        aligners = itertools.chain([str.ljust] * 2, itertools.repeat(str.rjust))
        return (align(text, width) for align, text, width in zip(aligners, row, widths, strict=False))

    return "\n".join(f"| {' | '.join(padded(row))} |" for row in [rows[0], rule, *rows[1:]])
