"""Torch functions from varlen_attn's offsets to each query's range of keys, and from those to block lists.

They are lowered by `inline_for_all_sizes`, which allows no slice with an open end.
"""

from __future__ import annotations

import torch
from torch import Tensor

Q_BLOCK = 128


def check(claims: Tensor, message: str) -> None:
    torch._assert_async(claims.all(), f"flexind: varlen_attn's {message}")


def packed_rows(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """The sequence of each token and its position there, as one row. The position is -1 outside every sequence."""
    token = torch.arange(tokens, device=offsets.device, dtype=offsets.dtype)
    sequence = (torch.searchsorted(offsets.contiguous(), token, right=True) - 1).clamp(0, offsets.shape[0] - 2)
    position = torch.where((token >= offsets[0]) & (token < offsets[-1]), token - offsets[sequence], -1)
    return sequence[None], position[None]


def key_ranges(
    sequence: Tensor, position: Tensor, q_lengths: Tensor, kv_lengths: Tensor, left: int | None, right: int | None
) -> tuple[Tensor, Tensor]:
    """Where each query's keys start and stop in its sequence. The last query faces the last key."""
    kv_length = torch.where(position >= 0, kv_lengths[sequence], 0)
    facing = position + kv_length - q_lengths[sequence]
    start = torch.zeros_like(facing) if left is None else (facing - left).clamp(min=0)
    stop = kv_length if right is None else torch.minimum(facing + right + 1, kv_length)
    return start, torch.maximum(start, stop)


def seen(q_lengths: Tensor, kv_lengths: Tensor, *window: int | None) -> tuple[Tensor, Tensor]:
    """Where the keys start and stop that any query of a sequence sees."""
    sequence, last = torch.arange(q_lengths.shape[0], device=q_lengths.device), q_lengths - 1
    start, _ = key_ranges(sequence, last.clamp(max=0), q_lengths, kv_lengths, *window)
    return start, key_ranges(sequence, last, q_lengths, kv_lengths, *window)[1]


def block_lists(start: Tensor, stop: Tensor, kv_block: int, width: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Counts and indices of the partial blocks, then of the full ones, for (batch, queries) ranges."""
    queries = start.shape[1]
    lines = torch.arange((queries + Q_BLOCK - 1) // Q_BLOCK, device=start.device)
    rows = (lines[..., None] * Q_BLOCK + torch.arange(Q_BLOCK, device=start.device)).clamp(max=queries - 1)
    start, stop = start[..., rows].unsqueeze(1), stop[..., rows].unsqueeze(1)
    end = (torch.where(stop > start, stop, 0).amax(-1) + kv_block - 1) // kv_block
    first = torch.minimum(torch.where(stop > start, start, torch.iinfo(start.dtype).max).amin(-1) // kv_block, end)
    first_full = (start.amax(-1) + kv_block - 1) // kv_block
    full = (stop.amin(-1) // kv_block - first_full).clamp(min=0)
    entry = torch.arange(width, device=start.device)
    partial = first[..., None] + entry
    partial = torch.where(partial >= first_full[..., None], partial + full[..., None], partial)
    return (end - first - full).int(), partial.int(), full.int(), (first_full[..., None] + entry).int()
