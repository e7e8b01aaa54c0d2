"""Moves rows between the ranks that share a sequence, in an order that only the device knows.

Sending each row straight to its new owner would need the message sizes on the host. Two all-to-alls of fixed sizes
do without: the first gives every rank a slice of the features of all rows, which it reorders, and the second
puts the features of each row together again.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from flexind.distributed.balance import Deal
from flexind.distributed.shards import SEQUENCE, Shards


def hand_out(shards: Shards, deal: Deal, local: Tensor) -> Tensor:
    """From this rank's stretch of the sequence to the rows that it was dealt."""
    return _gather_rows(shards, local, deal.q_len, deal.rows())


def collect(shards: Shards, deal: Deal, dealt: Tensor) -> Tensor:
    return _gather_rows(shards, dealt, deal.runs.numel() * deal.run_rows, deal.places())


def _gather_rows(shards: Shards, local: Tensor, length: int, rows: Tensor) -> Tensor:
    """This rank's shard of `whole[:, :, rows]`, where `local` is its shard of the `length` rows of `whole`."""
    features = local.movedim(2, 0)
    width = math.prod(features.shape[1:])
    table = _padded(features.reshape(local.size(2), width), 1, shards.ranks(SEQUENCE))
    dims = shards.mesh_dims(SEQUENCE)
    for dim, span in reversed(list(zip(dims, shards.spans(SEQUENCE, length), strict=False))):
        ranks = shards.mesh.size(dim)
        height, slice_width = (span.size + ranks - 1) // ranks, table.size(1) // ranks
        slices = pad(table, (0, 0, 0, height - table.size(0))).view(height, ranks, slice_width).transpose(0, 1)
        table = _all_to_all(shards, dim, slices).flatten(0, 1)[: span.size]
    table = table.index_select(0, rows)
    for dim, span in zip(dims, shards.spans(SEQUENCE, rows.size(0))[1:], strict=True):
        ranks = shards.mesh.size(dim)
        table = _padded(table, 0, ranks)
        slices = table.view(ranks, table.size(0) // ranks, table.size(1))
        table = _all_to_all(shards, dim, slices).transpose(0, 1).flatten(1)[: span.size]
    return table[:, :width].reshape(table.size(0), *features.shape[1:]).movedim(0, 2)


def _all_to_all(shards: Shards, dim: int, slices: Tensor) -> Tensor:
    collectives, ones = torch.ops._c10d_functional, [1] * shards.mesh.size(dim)
    group = shards.mesh.get_group(dim).group_name
    return collectives.wait_tensor(collectives.all_to_all_single(slices.contiguous(), ones, ones, group))


def _padded(table: Tensor, axis: int, multiple: int) -> Tensor:
    missing = -table.size(axis) % multiple
    return pad(table, (0, missing, 0, 0) if axis else (0, 0, 0, missing))
