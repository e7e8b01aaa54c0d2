"""The online softmax of one consumer, which mostly skips the search for a row's maximum.

Any shift serves under which no weight overflows, and one that is the maximum of earlier scores loses nothing to
underflow. So a step first tries the shift that it has. Only if the weights come out too large does it find the maximum
and rescale what came before. That spares a third of a step's instructions, and all of its shuffles.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flexind.templates.entry import Value
from flexind.templates.hopper import lanes, tiles
from flexind.templates.hopper.scores import Scores

_LOWEST = gl.constexpr(-3.4028234663852886e38)


class Softmax(NamedTuple):
    weights: Value
    """Of the last step, packed."""
    shift: Value
    """A base-2 exponent. Unbounded values are shifted before they are scaled, so theirs is one of the values."""
    total: Value
    """One a thread: the four of a row are added up at the end."""


@gluon.jit
def nothing(columns: gl.constexpr, dtype: gl.constexpr) -> Softmax:
    rows, thread = lanes.grid(columns)
    total = gl.zeros_like(rows + thread).to(gl.float32)
    return Softmax(lanes.pack(tiles.zeros(columns), dtype), gl.max(total, 1), total)


@gluon.jit
def _own_peak(scores: Scores, values: gl.tensor, offset: gl.tensor) -> gl.tensor:
    """Of each row and thread."""
    # Four chains of comparisons a row, as one would wait for itself.
    view = lanes.by_thread(values)
    chains = gl.max(view.reshape([view.shape[0], view.shape[1], view.shape[2] // 4, 4]), 2)
    peak = gl.convert_layout(gl.max(chains, 2), offset.type.layout, assert_trivial=True)
    if not scores.unbounded:
        peak *= scores.factor
    return peak if scores.linear is None else peak + offset


@gluon.jit
def _weigh(scores: Scores, values: gl.tensor, offset: gl.tensor, shift: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    rest = lanes.spread(offset - shift[:, None], values.shape[1])
    weights = gl.exp2((values + rest) * scores.factor if scores.unbounded else values * scores.factor + rest)
    return lanes.pack(weights, dtype), gl.sum(lanes.by_thread(weights), 2)


@gluon.jit
def _too_large(added: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return lanes.any_in_warp_above(added, 2.0**15 if dtype == gl.float16 else 2.0**30)


@gluon.jit
def in_base_2(scores: Scores, shift: gl.tensor) -> gl.tensor:
    return shift * scores.factor if scores.unbounded else shift


@gluon.jit
def cover(state: Softmax, out: gl.tuple, scores: Scores, steps: gl.tuple, first: gl.tensor) -> gl.tuple:
    """Raises the shift to the maximum of these steps' values and offsets, and rescales what came before them."""
    peaks = _own_peak(scores, *steps[0])
    for step in gl.static_range(1, len(steps)):
        peaks = gl.maximum(peaks, _own_peak(scores, *steps[step]))
    peak, shift, total = gl.max(peaks, 1), state.shift, state.total
    if first is not None and first:
        shift, total = gl.maximum(peak, _LOWEST), gl.zeros_like(total)
    else:
        fade = gl.exp2(in_base_2(scores, gl.minimum(shift - peak, 0.0)))
        shift, total, out = gl.maximum(peak, shift), total * fade[:, None], tiles.times_rows(out, fade)
    return Softmax(state.weights, shift, total), out


@gluon.jit
def weigh_under_shift(
    state: Softmax, scores: Scores, values: gl.tensor, offset: gl.tensor, dtype: gl.constexpr
) -> Softmax:
    weights, added = _weigh(scores, values, offset, state.shift, dtype)
    return Softmax(weights, state.shift, state.total + added)


@gluon.jit
def advance(
    state: Softmax,
    out: gl.tuple,
    scores: Scores,
    values: gl.tensor,
    offset: gl.tensor,
    first: gl.tensor,
    dtype: gl.constexpr,
    true_maximum: gl.constexpr,
) -> gl.tuple:
    """The new state, and the output so far under its shift. The `first` step of a row ignores both.

    With `first=None` the step is a later one, and its usual path is straight. Otherwise the code is shorter.
    """
    weights, shift, total = state
    if first is None and not true_maximum:
        weights, added = _weigh(scores, values, offset, shift, dtype)
        if _too_large(added, dtype):
            raised, out = cover(state, out, scores, ((values, offset),), None)
            _, shift, total = raised
            weights, added = _weigh(scores, values, offset, shift, dtype)
    else:
        added, search, again = total, True if true_maximum else first, True
        while again:
            if search:
                raised, out = cover(Softmax(weights, shift, total), out, scores, ((values, offset),), first)
                _, shift, total = raised
            weights, added = _weigh(scores, values, offset, shift, dtype)
            search, again = True, _too_large(added, dtype) & ~search
    return Softmax(weights, shift, total + added), out
