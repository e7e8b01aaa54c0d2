"""Tiles as patches of a grid, for masks that split positions into rows and columns with `//` and `%`.

A neighbourhood on a wide grid keeps a sliver of each row that it meets, and fills most of a few patches. Numbering the
positions patch by patch gives an ordinary problem, which is planned as any other. Only addresses need the grid.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import sympy
import torch
import triton
import triton.language as tl

from flexind.templates.entry import View, view
from flexind.templates.launch import Pointer, Scalar
from flexind.templates.lists import list_row, lists_of, spread, under_states
from flexind.templates.mods.build import Term, argument, clamp, load, substitute
from flexind.templates.mods.program import INDICES, Mod, Node, in_order
from flexind.templates.mods.ranges import Domain, simplify, simplify_nodes
from flexind.templates.overlap import follow_previous_kernel
from flexind.templates.plan import Tiling, planner_launch, varies
from flexind.templates.plan.estimate import Outline
from flexind.templates.problem import Problem
from flexind.templates.steps import Steps
from flexind.templates.tensor import Tensor, ceil_div

_COLUMNS = (8, 16, 32)
_WORTHWHILE = 0.75
"""Of the tiles that rows would take. Every patch is masked, and planning takes another launch."""
_AT_ONCE = tl.constexpr(512)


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
    widths = (width for width in _divisors_of_keys(problem.mask_mod) if width >= 64 and length % width == 0)
    options = (option for width in widths for option in _options(problem, tiling, length // width, width))
    share, held, stepped = min(options, default=(1, None, None))
    if share > _WORTHWHILE or held is None or stepped is None:
        return None, None
    return (stepped, held) if tiling.holds_keys else (held, stepped)


def _divisors_of_keys(mask: Mod) -> set[int]:
    divisions = (n for n in in_order([mask.result]) if n.op in ("floordiv", "shr") and n.args[0] is argument("kv").node)
    constants = ((node.op, Term(node.args[1]).constant) for node in divisions)
    return {number if op == "floordiv" else 2**number for op, number in constants if number is not None}


def _options(problem: Problem, tiling: Tiling, height: int, width: int) -> Iterator[tuple[float, Patches, Patches]]:
    """Ways to cut the held and stepped sides, each with its work as a share of what rows would take."""
    outline, y, x = Outline(problem), height // 2, width // 2
    query = range(y * width + x, y * width + x + 1)
    anywhere, in_row = (
        outline.reach(query, keys) for keys in (range(height * width), range(y * width, (y + 1) * width))
    )
    if not in_row:
        return
    above, below = y - anywhere[0] // width, anywhere[-1] // width - y
    before, after = query[0] - in_row[0], in_row[-1] - query[0]
    if before + after + 1 >= min(width, problem.blocks[1] or width):  # Blocks may be full.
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


@dataclass(frozen=True)
class Order:
    """The order in which kernels go through queries and keys."""

    problem: Problem
    """Its lengths and mods are in that order. Its tensors only carry those lengths."""
    steps: Steps
    renumbering: dict[Node, Node]

    def mod(self, mod: Mod | None) -> Mod | None:
        if mod is None or not self.renumbering:
            return mod
        renumbered = mod.with_roots(substitute(mod.roots, self.renumbering))
        return simplify(renumbered, Domain.of(self.problem))


def order(problem: Problem, queries: Patches | None, keys: Patches | None, *, holds_keys: bool) -> Order:
    if queries is None or keys is None:
        return Order(problem, Steps(), {})
    mask, steps = _with_lists_in_mask(problem, holds_keys)
    assert mask is not None
    renumbering: dict[Node, Node] = {}
    insides = []
    for name, patches in (("q", queries), ("kv", keys)):
        index = argument(name)
        y, x, inside = cell.fn(patches, index)
        y, x = clamp(y, 0, patches.height - 1), clamp(x, 0, patches.width - 1)
        # Naming the row and the column outright lets the mask's bounds see each of them.
        parts = simplify_nodes([(index // patches.width).node, (index % patches.width).node], Domain.of(problem))
        renumbering |= dict(zip((*parts, index.node), (y.node, x.node, (y * patches.width + x).node), strict=True))
        insides.append(inside)

    def lengthened(tensor: Tensor, patches: Patches) -> Tensor:
        return replace(tensor, sizes=(*tensor.sizes[:2], patches.length, tensor.sizes[3]))

    tensors = {"query": lengthened(problem.query, queries), "key": lengthened(problem.key, keys)}
    ordered = Order(replace(problem, sparsity=None, **tensors), steps, renumbering)
    mask = ordered.mod(mask)
    assert mask is not None
    mask = simplify(
        replace(mask, result=(Term(mask.result) & insides[0] & insides[1]).node), Domain.of(ordered.problem)
    )
    return replace(ordered, problem=replace(ordered.problem, mask_mod=mask, score_mod=ordered.mod(problem.score_mod)))


def _with_lists_in_mask(problem: Problem, holds_keys: bool) -> tuple[Mod | None, Steps]:
    """A patch crosses blocks, so each score looks up its own. Full blocks void the mask's bounds, if there are any."""
    sparsity = problem.sparsity
    if sparsity is None:
        return problem.mask_mod, Steps()
    by_batch, by_head = (varies(problem, index, holds_keys=holds_keys) for index in "bh")
    sets = (problem.batch if by_batch else 1, problem.heads if by_head else 1)
    b, h, q, kv = map(argument, INDICES)
    sides = [(q // sparsity.q_block, ceil_div(problem.q_len, sparsity.q_block))]
    sides.insert(not holds_keys, (kv // sparsity.kv_block, ceil_div(problem.kv_len, sparsity.kv_block)))
    (line, lines), (block, blocks) = sides
    states = Tensor.contiguous("block_states", torch.int8, (*sets, lines, blocks))
    any_full = Tensor.contiguous("any_full_block", torch.int32, sets)
    tree = {
        "lists": lists_of(problem, by_query=not holds_keys),
        "states": view(states, problem.sizes, writes=True),
        "any_full": Pointer(any_full, writes=True),
        **{"heads": Scalar(sets[1]), "lines": Scalar(lines), "blocks": Scalar(blocks)},
    }
    launch = planner_launch(problem, "plan_blocks", tabulate_blocks, tree, sets[0] * sets[1] * lines, 4)
    b, h = b * int(by_batch), h * int(by_head)
    mask = under_states(problem.mask_mod, load(states, (b, h, line, block)), load(any_full, (b, h)) > 0)
    return mask, Steps((launch,), (states, any_full))


@triton.jit
def tabulate_blocks(
    lists: tl.tuple,
    states: View,
    any_full: tl.tensor,
    heads: tl.tensor,
    lines: tl.tensor,
    blocks: tl.tensor,
    overlapped: tl.constexpr,
) -> None:
    follow_previous_kernel(overlapped)
    plan_set, line = tl.program_id(0) // lines, tl.program_id(0) % lines
    b, h = plan_set // heads, plan_set % heads
    bad = spread(lists, b, h, line, list_row(states, b, h, line), blocks)
    assert ~bad, "flexind: a block index or count of the BlockMask is out of range"
    if line == 0:
        found = 0
        if len(lists) == 2:
            for start in range(0, lines, _AT_ONCE):
                others = start + tl.arange(0, _AT_ONCE)
                found |= tl.max((tl.load(list_row(lists[1].counts, b, h, others), others < lines, 0) > 0).to(tl.int32))
        tl.store(any_full + plan_set, found)
