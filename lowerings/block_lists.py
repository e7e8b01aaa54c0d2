"""From the tensors of block lists to a problem's `Sparsity`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir

from flexind.lowerings.operands import Operands, inline_for_all_sizes
from flexind.templates.problem import BlockList, BlockLists, Problem, Sparsity
from flexind.templates.tensor import Size, broadcast, ceil_div

type Lists = Sequence[Any]
"""Inductor's nodes: counts and indices of the partial blocks, then those of the full ones or None twice."""


def sparsity_of(
    operands: Operands,
    problem: Problem,
    blocks: tuple[int, int],
    query_lists: Lists,
    key_lists: Lists | None,
    *,
    backward: bool,
) -> Sparsity:
    q_block, kv_block = blocks
    q_lines, kv_lines = ceil_div(problem.q_len, q_block), ceil_div(problem.kv_len, kv_block)
    by_query = _bind_lists(operands, problem, "by_query", query_lists, q_lines)
    if not backward:
        return Sparsity(q_block, kv_block, by_query, None)
    # Torch takes the number of key blocks from the width of the lists, so its transpose of compact ones is cut short.
    if key_lists is None or not operands.sizes.guard(sympy.Ge(key_lists[0].get_size()[-1], kv_lines)):
        key_lists = _transposed_lists(query_lists, q_lines, kv_lines)
    return Sparsity(q_block, kv_block, by_query, _bind_lists(operands, problem, "by_key", key_lists, kv_lines))


def _bind_lists(operands: Operands, problem: Problem, name: str, lists: Lists, lines: Size) -> BlockLists:
    def bind(kind: str, counts_node: ir.IRNode, indices_node: ir.IRNode) -> BlockList:
        counts = operands.bind(f"{name}_{kind}_counts", counts_node)
        indices = operands.bind(f"{name}_{kind}_indices", indices_node)
        for sizes in (counts.sizes, indices.sizes[:-1]):
            _check_covers(operands, problem, sizes, lines)
        sizes = (problem.batch, problem.heads, operands.sizes.simplify(lines))
        return BlockList(broadcast(counts, sizes), broadcast(indices, (*sizes, indices.sizes[-1])))

    return BlockLists(bind("partial", *lists[:2]), None if lists[2] is None else bind("full", *lists[2:]))


def _check_covers(operands: Operands, problem: Problem, sizes: Sequence[Size], lines: Size) -> None:
    if len(sizes) > 3:
        raise ValueError(f"a BlockMask has a batch and a head dimension, but this one has {len(sizes) - 1} of them")
    batch, heads, listed_lines = (1, 1, *sizes)[-3:]
    for axis, (built, needed) in enumerate([(batch, problem.batch), (heads, problem.heads)]):
        if built != 1:
            operands.sizes.require(sympy.Ge(built, needed), built_for_fewer(axis), built, needed)
    message = "the BlockMask lists {} rows of blocks, but the sequence fills {}"
    operands.sizes.require(sympy.Ge(listed_lines, lines), message, listed_lines, lines)


def built_for_fewer(axis: int) -> str:
    """The message for too few batch entries (axis 0) or heads, with braces for the two sizes."""
    what = ("batch size", "head count")[axis]
    return f"the BlockMask was built for a {what} of {{}}, but the query has a {what} of {{}}"


def _transposed_lists(lists: Lists, lines: Size, columns: Size) -> Lists:
    def transposed(counts: ir.IRNode | None, indices: ir.IRNode | None) -> Lists:
        return (None, None) if counts is None else inline_for_all_sizes(transpose_list, counts, indices, lines, columns)

    return (*transposed(*lists[:2]), *transposed(*lists[2:]))


def transpose_list(counts: torch.Tensor, indices: torch.Tensor, lines: int, columns: int) -> tuple[torch.Tensor, ...]:
    counts, indices = counts.narrow(-1, 0, lines), indices.narrow(-2, 0, lines)
    listed = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
    # Entries that do not count go to one spare column.
    met = counts.new_zeros((*counts.shape, columns + 1)).scatter(-1, torch.where(listed, indices, columns).long(), 1)
    met = met.narrow(-1, 0, columns).mT
    return met.sum(-1, dtype=torch.int32), met.argsort(dim=-1, descending=True, stable=True).int()
