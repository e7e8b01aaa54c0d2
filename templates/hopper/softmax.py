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
from flexind.templates.hopper.scores import times_factor

_LOWEST = gl.constexpr(-3.4028234663852886e38)


class Softmax(NamedTuple):
    weights: Value
    """Of the last step, packed."""
    shift: Value
    total: Value
    """One a thread: the four of a row are added up at the end."""


@gluon.jit
def nothing(columns: gl.constexpr, dtype: gl.constexpr):
    rows, thread = lanes.grid(columns)
    total = gl.zeros_like(rows + thread).to(gl.float32)
    return Softmax(lanes.pack(tiles.zeros(columns), dtype), gl.max(total, 1), total)


@gluon.jit
def _peak(scores, values, offset):
    # Four chains of comparisons a row, as one would wait for itself.
    view = lanes.by_thread(values)
    chains = gl.max(view.reshape([view.shape[0], view.shape[1], view.shape[2] // 4, 4]), 2)
    peak = times_factor(scores, gl.convert_layout(gl.max(chains, 2), offset.type.layout, assert_trivial=True))
    return gl.max(peak if scores.linear is None else peak + offset, 1)


@gluon.jit
def _weigh(scores, values, offset, shift, dtype: gl.constexpr):
    weights = gl.exp2(times_factor(scores, values) + lanes.spread(offset - shift[:, None], values.shape[1]))
    return lanes.pack(weights, dtype), gl.sum(lanes.by_thread(weights), 2)


@gluon.jit
def _too_large(added, dtype: gl.constexpr):
    return lanes.any_in_warp_above(added, 2.0**15 if dtype == gl.float16 else 2.0**30)


@gluon.jit
def _raise_shift(shift, total, out, peak):
    fade = gl.exp2(gl.minimum(shift - peak, 0.0))
    return gl.maximum(peak, shift), total * fade[:, None], tiles.times_rows(out, fade)


@gluon.jit
def advance(state, out, scores, values, offset, first, dtype: gl.constexpr, true_maximum: gl.constexpr):
    """The new state, and the output so far under its shift. The `first` step of a row ignores both.

    With `first=None` the step is known to be a later one, and its usual path is straight. Otherwise the code is shorter.
    """
    weights, shift, total = state
    if first is None and not true_maximum:
        weights, added = _weigh(scores, values, offset, shift, dtype)
        if _too_large(added, dtype):
            shift, total, out = _raise_shift(shift, total, out, _peak(scores, values, offset))
            weights, added = _weigh(scores, values, offset, shift, dtype)
    else:
        added, search, again = total, True if true_maximum else first, True
        while again:
            if search:
                peak = _peak(scores, values, offset)
                if first is not None and first:
                    shift, total = gl.maximum(peak, _LOWEST), gl.zeros_like(total)
                else:
                    shift, total, out = _raise_shift(shift, total, out, peak)
            weights, added = _weigh(scores, values, offset, shift, dtype)
            search, again = True, _too_large(added, dtype) & ~search
    return Softmax(weights, shift, total + added), out
