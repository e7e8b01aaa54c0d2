"""varlen_attn's pools of pages as one sequence of keys, and its block table as block lists."""

from __future__ import annotations

from collections.abc import Sequence

import sympy
import torch
from torch import Tensor
from torch._inductor import ir, lowering

from flexind.lowerings.key_ranges import check
from flexind.lowerings.sizes import GraphSizes

_MOST_KEYS = 1 << 31


def flatten(sizes: GraphSizes, pools: Sequence[ir.TensorBox]) -> tuple[list[ir.TensorBox], int]:
    """From (pages, page size, heads, dim) to (tokens, heads, dim). Also returns the blocks from one page to the next.

    Pages that lie apart, as in one half of a cache for keys and values, stay where they are. No list names the gaps.
    """
    pages, page_size = pools[0].get_size()[:2]
    views = [ir.as_storage_and_layout(ir.ExternKernel.realize_input(pool), freeze=True) for pool in pools]
    by_page, by_token = map(sizes.hint, views[0][1].stride[:2])
    pitch = by_page // max(sizes.hint(page_size) * by_token, 1)
    tokens = ((pages - 1) * pitch + 1) * page_size
    claims = [sympy.Eq(layout.stride[0], pitch * page_size * layout.stride[1]) for _, layout in views]
    if pitch < 2 or not all(map(sizes.guard, (*claims, sympy.Gt(pages, 0), sympy.Lt(tokens, _MOST_KEYS)))):
        return [lowering.view(pool, [pages * page_size, *pool.get_size()[2:]]) for pool in pools], 1

    def flat(storage: ir.StorageBox, old: ir.Layout) -> ir.TensorBox:
        layout = ir.FixedLayout(old.device, old.dtype, [tokens, *old.size[2:]], old.stride[1:], old.offset)
        return ir.TensorBox(ir.ReinterpretView(data=storage, layout=layout))

    return [flat(*view) for view in views], pitch


def to_pages(table: Tensor, sequence: Tensor, indices: Tensor, pages: int) -> Tensor:
    """The blocks of each row's sequence as pages of the pool."""
    return table[sequence[..., None, None], indices.clamp(max=table.shape[1] - 1)].clamp(0, pages - 1).int()


def block_of_page(table: Tensor, start: Tensor, stop: Tensor, page_size: int, pages: int) -> Tensor:
    """The inverse of the table, for the blocks that each sequence's range of keys reaches. The rest may name any page.

    Only those are written, so the time does not grow with the pool.
    """
    block = torch.arange(table.shape[1], device=table.device, dtype=torch.int32).expand(table.shape)
    seen = ((block + 1) * page_size > start[..., None]) & (block * page_size < stop[..., None])
    inside = (table >= 0) & (table < pages)
    page = torch.where(seen & inside, table, pages).long()
    inverse = block.new_empty((table.shape[0], pages + 1)).scatter_(1, page, block)
    check(stop <= table.shape[1] * page_size, "seqused_k counts more keys than a row of block_table has pages for")
    check(~seen | inside, "block_table names a page outside the pool")
    check((page == pages) | (inverse.gather(1, page) == block), "block_table names a page twice for one sequence")
    return inverse
