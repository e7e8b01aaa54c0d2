"""flex_attention's operator on DTensors, as a call of the same operator on local tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention

from flexind.distributed.balance import deal_block_mask
from flexind.distributed.exchange import collect, hand_out
from flexind.distributed.masks import Mask, Mod
from flexind.distributed.shards import BATCH, HEADS, SEQUENCE, Shards


def sharded_flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: Any,
    score_captures: tuple[Any, ...] = (),
    mask_captures: tuple[Any, ...] = (),
    *,
    cache_key: str = "",
) -> tuple[Tensor, ...]:
    """Runs above autograd, which therefore derives the backward's collectives."""
    shards = Shards.of(query, key, value)
    score = Mod(score_mod, tuple(map(shards.local_capture, score_captures)))
    mask = Mask.from_tuple(
        tuple(map(shards.local_capture, block_mask)), tuple(map(shards.local_capture, mask_captures))
    )
    query, key, value = shards.local(query), shards.local_keys(key), shards.local_keys(value)
    for axis in filter(shards.mesh_dims, (BATCH, HEADS)):
        span = shards.span(axis)
        score, mask = score.translated(axis, span.indices(mask.device)), mask.narrowed(axis, span, shards.sizes[axis])

    def attend(query: Tensor, rows: Tensor | None, mask: Mask) -> tuple[Tensor, ...]:
        mods = [mod if rows is None else mod.translated(SEQUENCE, rows) for mod in (score, mask.mod)]
        entries = dataclasses.replace(mask, mod=mods[1]).as_tuple(len(block_mask))
        captures = (mod.captures for mod in mods)
        return flex_attention(query, key, value, mods[0].function, entries, scale, kernel_options, *captures)

    if not shards.mesh_dims(SEQUENCE):
        results = attend(query, None, mask)
    elif not mask.has_blocks:
        results = attend(query, shards.span(SEQUENCE).indices(mask.device), mask)
    else:
        deal = deal_block_mask(mask, shards.ranks(SEQUENCE))
        hand = deal.of_rank(shards.position(SEQUENCE))
        dealt = attend(hand_out(shards, deal, query), hand.rows().int(), mask.of_runs(hand.runs[0], deal.run_rows))
        # A graph never drops a collective, so a statistic that the caller cannot read is not sent.
        wanted = True, kernel_options["OUTPUT_LOGSUMEXP"], kernel_options["OUTPUT_MAX"]
        results = tuple(
            collect(shards, deal, result) if is_wanted else result.new_zeros(query.shape[:3])
            for result, is_wanted in zip(dealt, wanted, strict=True)
        )
    return tuple(map(shards.result, results))
