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
def _peak(scores: Scores, values: gl.tensor, offset: gl.tensor) -> gl.tensor:
    # Four chains of comparisons a row, as one would wait for itself.
    view = lanes.by_thread(values)
    chains = gl.max(view.reshape([view.shape[0], view.shape[1], view.shape[2] // 4, 4]), 2)
    peak = gl.convert_layout(gl.max(chains, 2), offset.type.layout, assert_trivial=True)
    if not scores.unbounded:
        peak *= scores.factor
    return gl.max(peak if scores.linear is None else peak + offset, 1)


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
def _raise_shift(scores: Scores, shift: gl.tensor, total: gl.tensor, out: gl.tuple, peak: gl.tensor) -> gl.tuple:
    fade = gl.exp2(in_base_2(scores, gl.minimum(shift - peak, 0.0)))
    return gl.maximum(peak, shift), total * fade[:, None], tiles.times_rows(out, fade)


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
            shift, total, out = _raise_shift(scores, shift, total, out, _peak(scores, values, offset))
            weights, added = _weigh(scores, values, offset, shift, dtype)
    else:
        added, search, again = total, True if true_maximum else first, True
        while again:
            if search:
                peak = _peak(scores, values, offset)
                if first is not None and first:
                    shift, total = gl.maximum(peak, _LOWEST), gl.zeros_like(total)
                else:
                    shift, total, out = _raise_shift(scores, shift, total, out, peak)
            weights, added = _weigh(scores, values, offset, shift, dtype)
            search, again = True, _too_large(added, dtype) & ~search
    return Softmax(weights, shift, total + added), out
