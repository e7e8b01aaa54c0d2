"""What both forward kernels read and write."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flexind.templates.entry import Value, View
from flexind.templates.hopper import softmax, tiles
from flexind.templates.hopper.scores import Place, Scores
from flexind.templates.hopper.softmax import Softmax
from flexind.templates.hopper.tiles import ROWS
from flexind.templates.lists import list_row
from flexind.templates.plan.patches import Patches, position


class Inputs(NamedTuple):
    query: Value
    key: Value
    value: Value


class Outputs(NamedTuple):
    out: Value
    lse_log2: Value
    max_log2: Value


@gluon.jit
def output_buffers(descriptors: gl.tuple, count: gl.constexpr) -> gl.tuple:
    buffers: gl.tuple = ()
    for part in gl.static_range(count):
        buffers += (tiles.one_buffer(descriptors[part]),)
    return buffers


@gluon.jit
def _store_rows(view: View, values: gl.tensor, place: Place, length: gl.tensor, patches: Patches) -> None:
    rows, inside = position(patches, place.row + gl.arange(0, ROWS, values.type.layout), length)
    gl.store(list_row(view, place.b, place.h, rows), values, inside)


@gluon.jit
def store(
    outputs: Outputs,
    buffers: gl.tuple,
    out: gl.tuple,
    state: Softmax,
    place: Place,
    scores: Scores,
    patches: Patches,
) -> None:
    total, shift, length = gl.sum(state.total, 1), softmax.in_base_2(scores, state.shift), scores.rule.held.length
    log_total = gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [total], gl.float32, True, 1)
    inverse = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [total], gl.float32, True, 1)
    corner = tiles.corner_of(place.b, place.h, place.row, patches)
    tiles.store(outputs.out, buffers, tiles.times_rows(out, gl.where(total == 0, 0.0, inverse)), corner)
    # These come last, as the fence before a TMA store would wait for them.
    _store_rows(outputs.lse_log2, shift + log_total, place, length, patches)
    if outputs.max_log2 is not None:
        _store_rows(outputs.max_log2, gl.where(total == 0, float("-inf"), shift), place, length, patches)
