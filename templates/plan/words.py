"""The mask of one tile as bits, ordered so that each thread of a matrix instruction finds its own in one word.

A tile holds `held.tile` rows of one axis and `stepped.tile` columns of the other. A row has four words. Bit `i` of word
`w` stands for column `8 * (i // 2) + 2 * w + i % 2`. These functions serve Triton and Gluon kernels alike.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value
from flexind.templates.lists import FULL, PARTIAL
from flexind.templates.mods.triton_library import clamped_run

WORDS_PER_ROW = tl.constexpr(4)


class Side(NamedTuple):
    """Queries or keys, cut into the kernel's tiles and the BlockMask's blocks."""

    length: Value
    tile: Value
    block: Value
    ragged: Value
    """The length may be no multiple of the tile."""


class Rule(NamedTuple):
    """What decides whether a score counts. A step's tile lies within one block; a line may span several."""

    held: Value
    stepped: Value
    holds_keys: Value
    mask: Value
    states: Value
    """(line, held block within the line, stepped block), as the planner finds them in the lists. None without lists."""
    spans: Value
    """The most blocks that one line meets."""


@triton.jit
def states_of(rule: Rule, plan_line: tl.tensor, span: tl.tensor) -> tl.tensor:
    blocks = (rule.stepped.length - 1) // rule.stepped.block + 1
    return rule.states + (plan_line.to(tl.int64) * rule.spans + span) * blocks


@triton.jit
def column_of(bit: tl.tensor) -> tl.tensor:
    """The column of a bit of word 0."""
    return bit // 2 * 8 + bit % 2


@triton.jit
def _mask(rule: Rule, b: tl.tensor, h: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    if rule.holds_keys:
        rows, columns = columns, rows
    return rule.mask.function(b, h, rows, columns, rule.mask.captures)


@triton.jit
def _by_columns(rule: Rule, b: tl.tensor, h: tl.tensor, rows: tl.tensor, first: tl.tensor) -> tl.tuple:
    """Neighbouring threads take neighbouring columns, as a mask that is loaded score by score needs."""
    offsets = tl.arange(0, 8)
    found = tl.zeros([rows.shape[0], 8], tl.int32)
    faults = found != 0
    for start in range(0, rule.stepped.tile, 8):
        columns = first + start + offsets
        if rule.stepped.ragged:
            columns = clamped_run(columns, rule.stepped.length - 1)
        keep, fault = _mask(rule, b, h, rows, columns[None, :])
        found |= tl.where(keep, (1 << (start // 4 + offsets % 2))[None, :], 0)
        faults |= fault
    return tl.reduce_or(found.reshape([rows.shape[0], WORDS_PER_ROW, 2]), 2), faults


@triton.jit
def _by_bits(rule: Rule, b: tl.tensor, h: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Each thread finds its own words, in the least code and registers."""
    words, bit = (rows + columns) * 0, rule.stepped.tile // WORDS_PER_ROW - 1
    # Neither LLVM nor ptxas unrolls a loop that it cannot count, and only LLVM can count shifts.
    remaining = tl.minimum(rule.stepped.length, 1) << bit
    while remaining != 0:
        column = columns + column_of(bit)
        if rule.stepped.ragged:
            column = tl.minimum(column, rule.stepped.length - 1)
        words |= tl.where(_mask(rule, b, h, rows, column)[0], 1 << bit, 0).to(tl.int32)
        bit -= 1
        remaining = tl.inline_asm_elementwise("shr.u32 $0, $1, 1;", "=r,r", [remaining], tl.int32, True, 1)
    return words


@triton.jit
def evaluate(
    rule: Rule,
    b: tl.tensor,
    h: tl.tensor,
    plan_line: tl.tensor,
    line: tl.tensor,
    step: tl.tensor,
    rows: tl.tensor,
    word: tl.tensor,
    plans: tl.constexpr,
) -> tl.tuple:
    """The words of a tile, and for the planner the mask_mod's faults. `rows` is a column and `word` a row of a grid.

    Columns past the end are masked, as are keys past the end. Queries past the end repeat the last one.
    """
    columns = step * rule.stepped.tile + 2 * word
    inside = tl.minimum(rows, rule.held.length - 1)
    words = (rows + word) * 0
    faults = words != 0
    if rule.mask is None:
        words -= 1
    elif plans:
        words, faults = _by_columns(rule, b, h, inside, step * rule.stepped.tile)
    else:
        words = _by_bits(rule, b, h, inside, columns)
    if rule.states is not None:
        span = 0 if rule.spans == 1 else inside // rule.held.block - line * rule.held.tile // rule.held.block
        state = tl.load(states_of(rule, plan_line, span) + step * rule.stepped.tile // rule.stepped.block)
        words = tl.where(state == PARTIAL, words, tl.where(state == FULL, -1, 0))
        faults &= state == PARTIAL
    if rule.holds_keys:
        words = tl.where(rows == inside, words, 0)
    left = tl.minimum(tl.maximum(rule.stepped.length - columns, 0), rule.stepped.tile)
    bits_inside = (left // 8 * 2 + tl.minimum(left % 8, 2)).to(tl.int64)
    return words & ((1 << bits_inside) - 1).to(tl.int32), faults
