"""The global block mask, and the part of it that one rank's queries need."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flexind.distributed.shards import Span
from flexind.lowerings.block_lists import built_for_fewer, transpose_list
from flexind.lowerings.flex_nodes import NO_MASK_BLOCK

type Lists = tuple[tuple[Tensor, ...], ...]
"""Counts (batch, heads, lines) and indices of the partial blocks, then those of the full ones if there are any."""


@dataclass(frozen=True)
class Mod:
    """A score_mod or mask_mod as flex_attention's operator has it: the captures are its last arguments."""

    function: Callable[..., Tensor]
    captures: tuple[Any, ...] = ()

    def __call__(self, *arguments: Tensor) -> Tensor:
        return self.function(*arguments, *self.captures)

    def translated(self, axis: int, global_indices: Tensor) -> Mod:
        """For a part of the call. The table is a capture, so that all ranks compile the same kernel."""
        place = axis - 4 - len(self.captures)

        def function(*arguments: Tensor) -> Tensor:
            *inner, table = arguments
            inner[place] = torch.ops.aten.index(table, [inner[place]])
            return self.function(*inner)

        return Mod(function, (*self.captures, global_indices))


@dataclass(frozen=True)
class Mask:
    q_len: int
    kv_len: int
    q_block: int
    kv_block: int
    by_query: Lists
    by_key: Lists
    mod: Mod

    @classmethod
    def from_tuple(cls, entries: Sequence[Any], captures: tuple[Any, ...]) -> Mask:
        """Reads `BlockMask.as_tuple()`. Torch versions agree on its first ten entries and its last three."""
        pairs = [_with_batch_and_heads(*entries[i : i + 2]) if entries[i] is not None else None for i in (2, 4, 6, 8)]
        by_query, by_key = (tuple(filter(None, half)) for half in (pairs[:2], pairs[2:]))
        return cls(entries[0], entries[1], entries[-3], entries[-2], by_query, by_key, Mod(entries[-1], captures))

    def as_tuple(self, length: int) -> tuple[Any, ...]:
        lists = [entry for pairs in (self.by_query, self.by_key) for entry in [*sum(pairs, ()), *[None] * 4][:4]]
        return self.q_len, self.kv_len, *lists, *[None] * (length - 13), self.q_block, self.kv_block, self.mod.function

    @property
    def device(self) -> torch.device:
        return self.by_query[0][0].device

    @property
    def has_blocks(self) -> bool:
        return self.q_block != NO_MASK_BLOCK

    def narrowed(self, axis: int, span: Span, whole: int) -> Mask:
        """For some of the `whole` batch entries or heads."""
        built = self.by_query[0][0].size(axis)
        if 1 < built < whole:
            raise ValueError(built_for_fewer(axis).format(built, whole))

        def part(tensor: Tensor) -> Tensor:
            return tensor.narrow(axis, *((0, min(span.size, 1)) if built == 1 else (span.start, span.size)))

        by_query, by_key = (tuple((part(a), part(b)) for a, b in pairs) for pairs in (self.by_query, self.by_key))
        mod = self.mod.translated(axis, span.indices(self.device))
        return dataclasses.replace(self, by_query=by_query, by_key=by_key, mod=mod)

    def of_runs(self, runs: Tensor, run_rows: int) -> Mask:
        """The lists of runs of queries that each lie within one line of blocks, or past the last query."""
        starts = runs * run_rows
        lines, real = starts.clamp(max=self.q_len - 1) // self.q_block, starts < self.q_len
        by_query = tuple((counts[:, :, lines] * real, indices[:, :, lines]) for counts, indices in self.by_query)
        columns = (self.kv_len + self.kv_block - 1) // self.kv_block
        by_key = tuple(transpose_list(counts, indices, runs.size(0), columns) for counts, indices in by_query)
        return dataclasses.replace(
            self, q_len=runs.size(0) * run_rows, q_block=run_rows, by_query=by_query, by_key=by_key
        )


def _with_batch_and_heads(counts: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    missing = (None,) * (3 - counts.dim())
    return counts[missing], indices[missing]
