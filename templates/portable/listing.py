"""Block lists for a mask that came without them, as SDPA's does, so that its empty tiles are skipped."""

from __future__ import annotations

from dataclasses import replace

from flexind.templates.block_mask import gpu
from flexind.templates.block_mask.request import Request, Side
from flexind.templates.mods.ranges import Domain
from flexind.templates.problem import BlockList, BlockLists, Problem
from flexind.templates.steps import Steps
from flexind.templates.tensor import Size, Tensor, broadcast, ceil_div

_BLOCK = 128


def with_lists(problem: Problem, *, transposed: bool = False) -> tuple[Problem, Steps]:
    """The same problem with a sparsity where one pays, and the launches that fill its lists."""
    mask = problem.mask_mod
    too_short = problem.expected_keys <= 2 * _BLOCK and not problem.batch_invariant
    if mask is None or problem.sparsity is not None or too_short:
        return problem, Steps()
    batch = problem.batch if "b" in mask.depends_on else 1
    heads = problem.heads if "h" in mask.depends_on else 1
    domain = replace(Domain.of(problem), batch=batch, heads=heads)
    request = Request("listed", problem.device, domain, mask, _side(problem.q_len), _side(problem.kv_len), transposed)
    recipe, found = gpu.recipe(request, shared=True), request.sparsity
    by_key = found.by_key and _broadcast(problem, found.by_key)
    sparsity = replace(found, by_query=_broadcast(problem, found.by_query), by_key=by_key)
    # Listing has already reported the mask's faults.
    listed = replace(problem, sparsity=sparsity, mask_mod=replace(mask, fault=None))
    return listed, Steps(recipe.launches, recipe.scratch + request.outputs)


def _side(length: Size) -> Side:
    return Side(length, _BLOCK, ceil_div(length, _BLOCK), may_be_full=ceil_div(length, _BLOCK))


def _broadcast(problem: Problem, lists: BlockLists) -> BlockLists:
    def tensor(narrow: Tensor) -> Tensor:
        return broadcast(narrow, (problem.batch, problem.heads, *narrow.sizes[2:]))

    def listed(narrow: BlockList) -> BlockList:
        return BlockList(tensor(narrow.counts), tensor(narrow.indices))

    return BlockLists(listed(lists.partial), lists.full and listed(lists.full))
