"""Draws speedups as an SVG bar chart, one panel for each phase."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from flexind.bench.contenders import OURS, STOCK
from flexind.bench.measure import Measurement
from flexind.bench.report import Line, is_ours, lines_of

_LABELS, _PANEL, _BARS, _TOP, _ROW, _BAR = 130, 380, 290, 72, 26, 10
_OUR_COLOUR, _PEER_COLOUR = "#0b6bcb", "#b0b7bf"
# Longer bars are cut, or one row would flatten all the others. Their label still gives the figure.
_LONGEST_BAR = 6


def chart(measurements: Sequence[Measurement], title: str) -> str:
    lines = lines_of(measurements)
    rows = list(dict.fromkeys(line.row for line in lines))
    phases = list(dict.fromkeys(line.phase for line in lines))
    width, height = _LABELS + _PANEL * max(len(phases), 2), _TOP + _ROW * len(rows) + 10
    legend = "Speed as a multiple of stock's, or of the best peer's where stock has none. Blue: flexind. Grey: peer."
    parts = [_text(10, 20, title, 'font-weight="bold"'), _text(10, 38, legend)]
    parts += [_text(_LABELS - 8, _TOP + _ROW * i + 14, row, 'text-anchor="end"') for i, row in enumerate(rows)]
    for place, phase in enumerate(phases):
        left = _LABELS + _PANEL * place
        parts.append(_text(left, _TOP - 10, phase, 'font-weight="bold"'))
        parts += _panel([line for line in lines if line.phase == phase], rows, left)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="sans-serif" font-size="12">\n<rect width="{width}" height="{height}" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _panel(lines: Sequence[Line], rows: list[str], left: int) -> Iterator[str]:
    bars = [(line.row, *bar) for line in lines for bar in _bars(line)]
    unit = _BARS / min(_LONGEST_BAR, math.ceil(max((speedup for _, _, speedup, _ in bars), default=1)))
    yield f'<path d="M{left + unit:.1f} {_TOP - 4}v{_ROW * len(rows)}" stroke="#666" stroke-dasharray="2 3"/>'
    for row, ours, speedup, name in bars:
        top, length = _TOP + _ROW * rows.index(row) + (0 if ours else _BAR + 1), min(speedup * unit, _BARS)
        colour = _OUR_COLOUR if ours else _PEER_COLOUR
        yield f'<rect x="{left}" y="{top}" width="{length:.1f}" height="{_BAR}" fill="{colour}"/>'
        yield _text(left + length + 4, top + _BAR - 1, f"{speedup:.2f} {name}".strip(), 'font-size="10"')


def _bars(line: Line) -> Iterator[tuple[bool, float, str]]:
    """Whether the bar is ours, its length, and the peer that it stands for."""
    peer = line.best_peer
    base = STOCK if STOCK in line.cells and line.cells[STOCK].ms else peer
    if speedup := line.speedup(next(filter(is_ours, line.cells), OURS), base):
        yield True, speedup, ""
    if peer and (speedup := line.speedup(peer, base)):
        yield False, speedup, peer


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'
