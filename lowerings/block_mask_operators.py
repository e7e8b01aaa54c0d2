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
    keep: torch.Tensor, q_block: int, kv_block: int, separate_full: bool, captures: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """The eight tensors of a BlockMask. `captures` is empty until our pass puts there what `keep` is made from."""
    return lists_of(*block_extremes(keep, q_block, kv_block), separate_full)


@block_lists.register_fake
def _(
    keep: torch.Tensor, q_block: int, kv_block: int, separate_full: bool, captures: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    rows, columns = _block_counts(keep, q_block, kv_block)
    shapes = [(rows,), (rows, columns)] * 2 + [(columns,), (columns, rows)] * 2
    return [keep.new_empty((*keep.shape[:2], *shape), dtype=torch.int32) for shape in shapes]


def block_extremes(keep: torch.Tensor, q_block: int, kv_block: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Which blocks keep any score, and which keep all. Scores past the end count as dropped."""
    rows, columns = _block_counts(keep, q_block, kv_block)
    padded = F.pad(keep, (0, columns * kv_block - keep.shape[3], 0, rows * q_block - keep.shape[2]))
    blocks = padded.to(torch.uint8).reshape(*keep.shape[:2], rows, q_block, columns, kv_block)
    return blocks.amax((3, 5)).bool(), blocks.amin((3, 5)).bool()


def lists_of(keeps_any: torch.Tensor, keeps_all: torch.Tensor, separate_full: bool) -> list[torch.Tensor]:
    full = keeps_all & separate_full
    partial = keeps_any & ~full
    lists = []
    for chosen in (partial, full, partial.mT, full.mT):
        order = chosen.to(torch.int8).argsort(dim=-1, descending=True, stable=True)
        lists += [chosen.sum(-1, dtype=torch.int32).contiguous(), order.int().contiguous()]
    return lists


def _block_counts(keep: torch.Tensor, q_block: int, kv_block: int) -> tuple[int, int]:
    return (keep.shape[2] + q_block - 1) // q_block, (keep.shape[3] + kv_block - 1) // kv_block
