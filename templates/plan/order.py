"""A problem whose positions are numbered patch by patch. It is planned as any other: only addresses need the grid."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from flexind.templates.entry import View, view
from flexind.templates.launch import Pointer, Scalar
from flexind.templates.lists import list_row, lists_of, spread, under_states
from flexind.templates.mods.build import Term, argument, clamp, load, substitute
from flexind.templates.mods.program import INDICES, Mod, Node
from flexind.templates.mods.ranges import Domain, simplify, simplify_nodes
from flexind.templates.overlap import follow_previous_kernel
from flexind.templates.plan import planner_launch, varies
from flexind.templates.plan.patches import Patches, cell
from flexind.templates.problem import Problem
from flexind.templates.steps import Steps
from flexind.templates.tensor import Tensor, ceil_div

_AT_ONCE = tl.constexpr(512)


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


def order_of(problem: Problem, queries: Patches | None, keys: Patches | None, *, holds_keys: bool) -> Order:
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

    query, key = lengthened(problem.query, queries), lengthened(problem.key, keys)
    ordered = Order(replace(problem, sparsity=None, query=query, key=key), steps, renumbering)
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
        "heads": Scalar(sets[1]),
        "lines": Scalar(lines),
        "blocks": Scalar(blocks),
    }
    launch = planner_launch(problem, "plan_blocks", tabulate_blocks, tree, sets[0] * sets[1] * lines)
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
