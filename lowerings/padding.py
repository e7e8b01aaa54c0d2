"""Torch functions that move varlen_attn's packed tokens apart, and together again."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from flexind.lowerings.key_ranges import Q_BLOCK, check, packed_rows


@dataclass(frozen=True)
class Rows:
    """The batch entries of a problem, each with queries of one sequence."""

    shortest: int
    """Sequences of fewer queries are left out."""
    chunked: bool
    """A row is a block of queries. Otherwise it is a sequence, and those that do not fit are left out."""

    def positions(self, offsets: Tensor, count: int, width: int) -> tuple[Tensor, Tensor]:
        """Each row's sequence, and each query's position there or -1.

        A sequence's last block ends in copies of its last query, so that blocks stay full.
        """
        sequence, slot = (torch.arange(size, device=offsets.device, dtype=offsets.dtype) for size in (count, width))
        if self.chunked:
            sequence, block = (each.view(count) for each in packed_rows(block_offsets(offsets.diff()), count))
            slot = block[..., None] * Q_BLOCK + slot
        lengths = offsets.diff()[sequence][..., None]
        # Given `slot // Q_BLOCK`, Inductor's C++ would split the loop and drop its remainder.
        taken = (slot >= 0) & (slot < _blocks(lengths) * Q_BLOCK) & self._takes(lengths, width)
        return sequence[..., None], torch.where(taken, torch.minimum(slot, lengths - 1), -1)

    def pad(self, query: Tensor, offsets: Tensor, count: int, width: int) -> Tensor:
        """As (count, heads, width, dim)."""
        sequence, position = self.positions(offsets, count, width)
        return query[(offsets[sequence] + position).clamp(0, query.shape[0] - 1)].transpose(1, 2)

    def pack(self, out: Tensor, lse: Tensor, offsets: Tensor, tokens: int, *earlier: Tensor) -> tuple[Tensor, Tensor]:
        """Sequences that were left out keep their `earlier` results."""
        count, _, width = lse.shape
        row, slot = packed_rows(offsets, tokens)
        taken = ((slot >= 0) & self._takes(offsets.diff()[row], width)).unsqueeze(1)
        if self.chunked:
            row, slot = block_offsets(offsets.diff())[row] + slot // Q_BLOCK, slot % Q_BLOCK
        row, slot = row.clamp(0, count - 1), slot.clamp(0, width - 1)
        out, lse = (padded.transpose(1, 2)[row, slot].transpose(1, 2) for padded in (out, lse))
        other_out, other_lse = earlier or (0.0, -math.inf)
        return torch.where(taken[..., None], out, other_out), torch.where(taken, lse, other_lse)

    def _takes(self, lengths: Tensor, width: int) -> Tensor:
        return lengths >= self.shortest if self.chunked else (lengths >= self.shortest) & (lengths <= width)


def check_lengths(offsets: Tensor, longest: int) -> tuple[()]:
    check(offsets.diff().long() <= longest, "max_q is less than the queries of a sequence")
    return ()


def _blocks(lengths: Tensor) -> Tensor:
    return (lengths + Q_BLOCK - 1) // Q_BLOCK


def block_offsets(lengths: Tensor) -> Tensor:
    """The first block of each sequence, if none shares a block."""
    return torch.nn.functional.pad(_blocks(lengths).cumsum(0, dtype=lengths.dtype), (1, 0))


def align(key: Tensor, value: Tensor, offsets: Tensor, used: Tensor | None, longest: int) -> tuple[Tensor, Tensor]:
    """Copies of (tokens, heads, dim) in those blocks. Each sequence's last one ends in copies of its last token."""
    lengths = offsets.diff() if used is None else used
    starts, room = block_offsets(lengths) * Q_BLOCK, key.shape[0] + Q_BLOCK * lengths.shape[0]
    check(lengths.long() <= longest, "max_k is less than the keys of a sequence")
    check(starts <= room, "sequences have more keys together than the cache, which batch invariance does not allow")
    sequence, position = packed_rows(starts, room)
    token = (offsets[sequence] + torch.minimum(position, lengths[sequence] - 1)).clamp(0, key.shape[0] - 1)[0]
    return key[token], value[token]
