"""How `create_block_mask` appears in a graph: the mask_mod on all `positions`, then `block_lists` of the result.

That means the right thing to any backend. Ours reads the mask_mod back from between the two, and never runs it so.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F


@torch.library.custom_op("flexind::positions", mutates_args=())
def positions(length: int, device: torch.device) -> torch.Tensor:
    return torch.arange(length, device=device)


@positions.register_fake
def _(length: int, device: torch.device) -> torch.Tensor:
    return torch.empty(length, dtype=torch.int64, device=device)


@torch.library.custom_op("flexind::block_lists", mutates_args=())
def block_lists(
    keep: torch.Tensor,
    blocks: Sequence[int],
    counts: Sequence[int],
    separate_full: bool,
    captures: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    """The eight tensors of a BlockMask that has `counts` rows and columns of blocks, of the size `blocks`.

    `captures` is empty until our pass puts there what `keep` is made from.
    """
    return lists_of(kept_scores(keep, blocks, counts), blocks, separate_full)


@block_lists.register_fake
def _(keep: torch.Tensor, blocks: Sequence[int], counts: Sequence[int], *_: object) -> list[torch.Tensor]:
    rows, columns = counts
    shapes = [(rows,), (rows, columns)] * 2 + [(columns,), (columns, rows)] * 2
    return [keep.new_empty((*keep.shape[:2], *shape), dtype=torch.int32) for shape in shapes]


def kept_scores(keep: torch.Tensor, blocks: Sequence[int], counts: Sequence[int]) -> torch.Tensor:
    """How many scores each block keeps. Those past the end are dropped."""
    (q_block, kv_block), (rows, columns) = blocks, counts
    padded = F.pad(keep, (0, columns * kv_block - keep.shape[3], 0, rows * q_block - keep.shape[2]))
    return padded.reshape(*keep.shape[:2], rows, q_block, columns, kv_block).sum((3, 5))


def lists_of(kept: torch.Tensor, blocks: Sequence[int], separate_full: bool) -> list[torch.Tensor]:
    full = (kept == blocks[0] * blocks[1]) & separate_full
    partial = (kept > 0) & ~full
    lists = []
    for chosen in (partial, full, partial.mT, full.mT):
        order = chosen.to(torch.int8).argsort(dim=-1, descending=True, stable=True)
        lists += [chosen.sum(-1, dtype=torch.int32).contiguous(), order.int().contiguous()]
    return lists
