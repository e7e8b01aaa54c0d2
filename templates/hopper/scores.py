"""From a tile of dot products to base-2 exponents: the score_mod, and the mask that the planner prepared."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flexind.templates.entry import Value
from flexind.templates.hopper import lanes, queue, relative, tiles
from flexind.templates.hopper.queue import Job
from flexind.templates.hopper.relative import Table
from flexind.templates.hopper.tiles import ROWS
from flexind.templates.plan import layout as planned
from flexind.templates.plan import words as bits
from flexind.templates.plan.words import WORDS_PER_ROW, Rule
from flexind.templates.portable.errors import BAD_INDEX


class Scores(NamedTuple):
    """A score's exponent is `values * factor + offset`, where `modify` gives the values and the offset."""

    plan: Value
    rule: Value
    factor: Value
    table: Value
    """A relative bias, which the dot products start from. Or None."""
    varying: Value
    """From a dot product to a value, or None."""
    linear: Value
    """The offset and the slope, a dot product's units to a column, of a bias that is linear along a row. Or None."""
    positional: Value
    """Whether any of those reads the index of a column."""
    unbounded: Value
    flags: Value
    """The second is raised where `varying` meets a bad index. None if it cannot."""


class Place(NamedTuple):
    b: Value
    h: Value
    row: Value
    column: Value


@gluon.jit
def mask_words(scores: Scores, job: Job, h: gl.tensor, place: gl.tensor, consumer: gl.tensor) -> gl.tensor:
    """This consumer's words for the step at `place`."""
    rows, word = lanes.grid(scores.rule.stepped.tile)
    rows += consumer * ROWS
    if place >= job.masked:
        words = (rows + word) * 0 - (place < job.length).to(gl.int32)
    elif place < scores.plan.capacity:
        words = gl.load(planned.words_at(scores.plan, scores.rule, job.plan_line, place) + rows * WORDS_PER_ROW + word)
    else:
        step = queue.step_at(scores.plan, job, place)
        rows += job.line * scores.rule.held.tile
        words, _ = bits.evaluate(scores.rule, job.b, h, job.plan_line, job.line, step, rows, word, False)
    return words


@gluon.jit
def _table_entries(base: gl.tensor, table: Table, place: Place, fragments: gl.tensor) -> gl.tensor:
    eighth, warp, element = lanes.fragment_indices(fragments)
    first = relative.offset_of(table, place.b, place.h, table.origin + (place.column - place.row) // 8)
    # The last term is a constant of each instruction.
    return base + first + (element - 2 * warp * relative.BLOCK) + eighth * relative.BLOCK


@gluon.jit
def start_products(scores: Scores, held: gl.tuple, stepped: gl.tuple, place: Place) -> gl.tensor:
    bias = None
    if scores.table is not None:
        fragments = lanes.by_fragment(tiles.zeros(stepped[0].shape[0]))
        bias = lanes.from_fragments(gl.load(_table_entries(scores.table.biases, scores.table, place, fragments)))
    return tiles.start_inner_products(held, stepped, bias)


@gluon.jit
def add_to_table(scores: Scores, grads: gl.tensor, place: Place) -> None:
    if scores.table is not None and scores.table.trains:
        fragments = lanes.by_fragment(grads)
        gl.atomic_add(_table_entries(scores.table.grads, scores.table, place, fragments), fragments, sem="relaxed")


@gluon.jit
def _query_and_key(rule: Rule, rows: gl.tensor, columns: gl.tensor) -> gl.tuple:
    rows = gl.minimum(rows, rule.held.length - 1)
    return (columns, rows) if rule.holds_keys else (rows, columns)


@gluon.jit
def indices(rule: Rule, place: Place) -> gl.tuple:
    """The query and the key of each score."""
    layout: gl.constexpr = tiles.accumulator_layout(rule.stepped.tile)
    rows = place.row + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    columns = place.column + gl.arange(0, rule.stepped.tile, gl.SliceLayout(0, layout))[None, :]
    return _query_and_key(rule, rows, gl.minimum(columns, rule.stepped.length - 1) if rule.stepped.ragged else columns)


@gluon.jit
def modify(scores: Scores, products: gl.tensor, place: Place, words: gl.tensor) -> gl.tuple:
    """The values, and the offset of each row and thread."""
    columns: gl.constexpr = products.shape[1]
    rows, word = lanes.grid(columns)
    values, offset = products, gl.zeros_like(rows + word).to(gl.float32)
    if scores.linear is not None:
        q, kv = _query_and_key(scores.rule, place.row + rows, place.column + 2 * word)
        bias, slope = scores.linear.function(place.b, place.h, q, kv, scores.linear.captures)
        offset, slope = gl.broadcast(bias, offset)[0], gl.broadcast(slope, offset)[0]
        values += lanes.spread(slope, columns) * bits.column_of(lanes.registers(columns)).to(gl.float32)
    if scores.varying is not None:
        q, kv = indices(scores.rule, place)
        values, fault = scores.varying.function(products, place.b, place.h, q, kv, scores.varying.captures)
        values = gl.broadcast(values, products)[0]
        if scores.flags is not None:
            _report(scores, gl.broadcast(fault & lanes.kept(words, columns), products)[0], place)
    return values, offset


@gluon.jit
def _report(scores: Scores, faults: gl.tensor, place: Place) -> None:
    """A later kernel asserts on the flag: a call to the assertion handler would serialise the products here."""
    rows, _ = lanes.grid(faults.shape[1])
    found = gl.max(lanes.by_thread(faults.to(gl.int32)), 2)
    gl.store(scores.flags + 1 + found * 0, BAD_INDEX, (found > 0) & (place.row + rows < scores.rule.held.length))
