"""Deals runs of queries to ranks so that all get about as many unmasked scores.

It is integer arithmetic on the device, in tensors of fixed sizes: every rank reaches the same deal on its own,
with no host synchronisation, and another mask needs no new compilation.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

from flexind.distributed.masks import Mask
from flexind.distributed.shards import quotients

_FEWEST_RUNS = 32
_FEWEST_UNPAIRED_RUNS_A_RANK = 4
_SHORTEST_RUN = 16
_SAMPLED_BLOCKS = 4
_SAMPLES_A_SIDE = 8


@dataclass(frozen=True)
class Deal:
    """Runs of `run_rows` consecutive queries, as many for each rank. Those past the last query are padding."""

    q_len: int
    run_rows: int
    runs: Tensor
    """(ranks, runs a rank)"""

    @classmethod
    def by_cost(cls, costs: Tensor, q_len: int, run_rows: int, ranks: int) -> Deal:
        """From the dearest run to the cheapest, to the ranks in turn and back again."""
        rounds = _ceil_div(costs.size(0), ranks)
        padded = torch.cat([costs, costs.new_zeros(rounds * ranks - costs.size(0))])
        forwards = padded.argsort(descending=True, stable=True).view(rounds, ranks)
        odd = torch.arange(rounds, device=costs.device)[:, None] % 2 == 1
        return cls(q_len, run_rows, torch.where(odd, forwards.flip(1), forwards).T)

    def of_rank(self, position: int) -> Deal:
        return Deal(self.q_len, self.run_rows, self.runs[position : position + 1])

    def rows(self) -> Tensor:
        """The query at each place, rank after rank. Padding repeats the last one, so that mods may index by it."""
        offsets = torch.arange(self.run_rows, device=self.runs.device)
        return (self.runs[..., None] * self.run_rows + offsets).flatten().clamp(max=self.q_len - 1)

    def places(self) -> Tensor:
        """The place of each query in `rows`."""
        runs = self.runs.flatten()
        place_of_run = torch.empty_like(runs).scatter(0, runs, torch.arange(runs.size(0), device=runs.device))
        queries = torch.arange(self.q_len, device=runs.device)
        return place_of_run[queries // self.run_rows] * self.run_rows + queries % self.run_rows


def choose_run_rows(q_len: int, q_block: int, ranks: int) -> int:
    """A block's queries stay together, as kernels like it, unless that leaves too few runs to even out."""
    rows = q_block
    while rows % 2 == 0 and rows > _SHORTEST_RUN:
        runs = _ceil_div(q_len, rows)
        if runs >= _FEWEST_RUNS and (runs >= _FEWEST_UNPAIRED_RUNS_A_RANK * ranks or runs == 2 * ranks):
            break
        rows //= 2
    return rows


def deal_block_mask(mask: Mask, ranks: int) -> Deal:
    run_rows = choose_run_rows(mask.q_len, mask.q_block, ranks)
    lines = quotients(torch.arange(_ceil_div(mask.q_len, run_rows), device=mask.device), mask.q_block // run_rows)
    counts, indices = (tensor[:, :, lines] for tensor in mask.by_query[0])
    costs = counts * _kept_samples(mask, counts, indices, run_rows)
    for full_counts, _ in mask.by_query[1:]:
        costs = costs + full_counts[:, :, lines] * (_SAMPLED_BLOCKS * _SAMPLES_A_SIDE**2)
    return Deal.by_cost(costs.sum((0, 1)), mask.q_len, run_rows, ranks)


def deal_dense_mask(mask: Tensor, q_block: int, ranks: int) -> Deal:
    q_len = mask.size(2)
    run_rows = choose_run_rows(q_len, q_block, ranks)
    kept = torch.nn.functional.pad(mask.sum((0, 1, 3)), (0, -q_len % run_rows))
    return Deal.by_cost(kept.view(-1, run_rows).sum(1), q_len, run_rows, ranks)


def _kept_samples(mask: Mask, counts: Tensor, indices: Tensor, run_rows: int) -> Tensor:
    """For each run, how many points of a lattice in a few of its partial blocks the mask_mod keeps."""
    if 0 in indices.shape:
        return counts.long()
    _, heads, runs = counts.shape
    listed = counts.flatten()
    # A mask_mod need not be defined outside the listed blocks, so a run that has none borrows another's.
    line = torch.where(listed > 0, torch.arange(listed.size(0), device=mask.device), listed.argmax())[
        :, None, None, None
    ]
    entry = torch.arange(_SAMPLED_BLOCKS, device=mask.device)[:, None, None] * listed[line] // _SAMPLED_BLOCKS
    lattice = 2 * torch.arange(_SAMPLES_A_SIDE, device=mask.device) + 1
    queries = line % runs * run_rows + lattice[:, None] * run_rows // (2 * _SAMPLES_A_SIDE)
    keys = indices.flatten(0, 2)[line, entry] * mask.kv_block + lattice * mask.kv_block // (2 * _SAMPLES_A_SIDE)
    queries, keys = queries.clamp(max=mask.q_len - 1), keys.clamp(0, mask.kv_len - 1)
    points = torch.broadcast_tensors(line // (heads * runs), line // runs % heads, queries, keys)
    with TransformGetItemToIndex():
        kept = torch.vmap(mask.mod)(*(axis.flatten().int() for axis in points))
    return kept.reshape(*counts.shape, -1).sum(-1)


def _ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step
