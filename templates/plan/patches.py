"""Tiles as patches of a grid, for masks that split positions into rows and columns with `//` and `%`.

A neighbourhood on a wide grid keeps a sliver of each row that it meets, and fills most of a few patches.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import sympy
import triton
import triton.language as tl

from flexind.templates.mods.build import Term, argument
from flexind.templates.mods.program import Mod, in_order
from flexind.templates.plan import Tiling
from flexind.templates.plan.estimate import Outline
from flexind.templates.problem import Problem

_COLUMNS = (8, 16, 32)
_WORTHWHILE = 0.75
"""Of the tiles that rows would take. Every patch is masked, and planning takes another launch."""


class Patches(NamedTuple):
    """A grid cut into tiles of `rows` by `columns`. The first begins `up` and `left` of the grid's corner."""

    height: int
    width: int
    rows: int
    columns: int
    up: int
    left: int
    across: int
    length: int
    """Of all the patches, with what they hold beyond the grid."""


def cut(height: int, width: int, rows: int, columns: int, up: int = 0, left: int = 0) -> Patches:
    down, across = -(-(height + up) // rows), -(-(width + left) // columns)
    return Patches(height, width, rows, columns, up, left, across, down * across * rows * columns)


@triton.jit
def cell(patches: Patches, index: tl.tensor) -> tl.tuple:
    """The row and column of an index in patch order, and whether they lie in the grid. It serves for terms too."""
    patch = index // (patches.rows * patches.columns)
    y = patch // patches.across * patches.rows + index // patches.columns % patches.rows - patches.up
    x = patch % patches.across * patches.columns + index % patches.columns - patches.left
    return y, x, (y >= 0) & (y < patches.height) & (x >= 0) & (x < patches.width)


@triton.jit
def position(patches: Patches, index: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Where an index lies in its tensor, and whether it does. With no patches, it is in the tensor's own order."""
    if patches is None:
        inside = index < length
    else:
        y, x, inside = cell(patches, index)
        index = y * patches.width + x
    return index, inside


def choose(problem: Problem, tiling: Tiling) -> tuple[Patches, Patches] | tuple[None, None]:
    """The patches of the queries and of the keys, if they save enough work."""
    if problem.mask_mod is None or problem.batch_invariant or problem.q_len != problem.kv_len:
        return None, None
    if not sympy.sympify(problem.q_len).is_number:
        return None, None
    length = int(problem.q_len)
    widths = [width for width in _divisors_of_keys(problem.mask_mod) if width >= 64 and length % width == 0]
    if not (widths and _is_local(outline := Outline(problem), length)):
        return None, None
    block = problem.blocks[1] or length
    options = (option for width in widths for option in _options(outline, tiling, length // width, width, block))
    share, held, stepped = min(options, default=(1, None, None))
    if share > _WORTHWHILE or held is None or stepped is None:
        return None, None
    return (stepped, held) if tiling.holds_keys else (held, stepped)


def _is_local(outline: Outline, length: int) -> bool:
    """Whether the first and last queries keep their own keys, and not each other's.

    A patch also loads keys beside those that it keeps, and padding may hold NaN. Global tokens make full blocks.
    """
    pairs = itertools.product((range(1), range(length - 1, length)), repeat=2)
    return outline.is_fixed and all(outline.keeps(query, key) is (query == key) for query, key in pairs)


def _divisors_of_keys(mask: Mod) -> set[int]:
    divisions = (n for n in in_order([mask.result]) if n.op in ("floordiv", "shr") and n.args[0] is argument("kv").node)
    constants = ((node.op, Term(node.args[1]).constant) for node in divisions)
    return {number if op == "floordiv" else 2**number for op, number in constants if number is not None}


def _options(
    outline: Outline, tiling: Tiling, height: int, width: int, block: int
) -> Iterator[tuple[float, Patches, Patches]]:
    """Ways to cut the held and stepped sides, each with its work as a share of what rows would take."""
    y, x = height // 2, width // 2
    query = range(y * width + x, y * width + x + 1)
    anywhere, in_row = (
        outline.reach(query, keys) for keys in (range(height * width), range(y * width, (y + 1) * width))
    )
    if not in_row:
        return
    above, below = y - anywhere[0] // width, anywhere[-1] // width - y
    before, after = query[0] - in_row[0], in_row[-1] - query[0]
    if before + after + 1 >= min(width, block):  # Blocks may be full.
        return
    if tiling.holds_keys:
        above, below, before, after = below, above, after, before
    in_a_row = min(width / tiling.stepped, (tiling.held + before + after) / tiling.stepped + 1)
    by_rows = (above + below + -(-tiling.held // width)) * in_a_row * height * width
    for held_columns, columns in itertools.product(_COLUMNS, repeat=2):
        held_rows, rows = tiling.held // held_columns, tiling.stepped // columns
        if rows <= held_rows and columns <= held_columns:
            held = cut(height, width, held_rows, held_columns)
            steps = -(-(held_rows + above + below) // rows) * -(-(held_columns + before + after) // columns)
            yield steps * held.length / by_rows, held, cut(height, width, rows, columns, above % rows, before % columns)
