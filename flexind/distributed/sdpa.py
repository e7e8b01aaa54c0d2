"""scaled_dot_product_attention on DTensors, as a call on local tensors."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.nn.attention.flex_attention import BlockMask, _apply_kernel_options
from torch.nn.functional import scaled_dot_product_attention

from flexind.distributed.balance import deal_dense_mask
from flexind.distributed.exchange import collect, hand_out
from flexind.distributed.flex import sharded_flex_attention
from flexind.distributed.shards import BATCH, HEADS, SEQUENCE, Shards
from flexind.lowerings import compat
from flexind.lowerings.graph_pass import AttentionPass
from flexind.lowerings.sdpa_calls import autocast

_BLOCK = 128


def is_ours(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """torch keeps the calls that broadcast in unusual ways, and those under its own context parallelism."""
    # That wrapper has reordered the sequence, in a way that only its own handlers know.
    if torch.ops.aten._scaled_dot_product_flash_attention.default in DTensor._op_dispatcher._custom_op_handlers:
        return False
    return (
        query.dim() == key.dim() == value.dim() == 4
        and all(tensor.size(0) in (1, query.size(0)) for tensor in (key, value))
        and key.size(1) == value.size(1) <= query.size(1)
    )


def sharded_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    cache_key: str = "",
) -> Tensor:
    heads, kv_heads = query.size(1), key.size(1)
    if heads % kv_heads or not (enable_gqa or kv_heads in (1, heads)):
        raise ValueError(f"{heads} query heads cannot share {kv_heads} KV heads with enable_gqa={enable_gqa}")
    query, key, value = map(autocast, (query, key, value))
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError(f"query, key and value must have one dtype, not {query.dtype}, {key.dtype} and {value.dtype}")
    shards = Shards.of(query, key, value)
    by_sequence = bool(shards.mesh_dims(SEQUENCE))
    if by_sequence and is_causal and attn_mask is None and not dropout_p:
        return _causal_flex(query, key, value, scale)
    query, key, value = shards.local(query), shards.local_keys(key), shards.local_keys(value)
    # A mask that is already divided by rows stays so: gathering it would cost more than the imbalance.
    movable = attn_mask is not None and Shard(attn_mask.dim() - 2) not in getattr(attn_mask, "placements", ())
    mask = None if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.dim())]
    deal, rows = None, shards.span(SEQUENCE).indices(query.device)
    if mask is not None:
        split = _split_axes(shards, mask)
        if by_sequence and movable and SEQUENCE in split and mask.dtype == torch.bool:
            mask = shards.local(mask, split - {SEQUENCE})
            deal = deal_dense_mask(mask, _BLOCK, shards.ranks(SEQUENCE))
            query, rows = hand_out(shards, deal, query), deal.of_rank(shards.position(SEQUENCE)).rows()
            mask = mask[:, :, rows]
        else:
            mask = shards.local(mask, split)
    if by_sequence and is_causal:
        mask, is_causal = _with_causal(mask, rows, key.size(2)), False
    grouped = query.size(1) != key.size(1)
    out = _local_sdpa(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=bool(grouped))
    return shards.result(out if deal is None else collect(shards, deal, out))


def _split_axes(shards: Shards, mask: Tensor) -> set[int]:
    if any(size not in (1, whole) for size, whole in zip(mask.shape, shards.sizes, strict=False)):
        raise ValueError(f"an attn_mask of shape {tuple(mask.shape)} does not fit the global queries, {shards.sizes}")
    return {axis for axis in (BATCH, HEADS, SEQUENCE) if mask.size(axis) == shards.sizes[axis]}


def _with_causal(mask: Tensor | None, rows: Tensor, kv_len: int) -> Tensor:
    causal = rows[:, None] >= torch.arange(kv_len, device=rows.device)
    if mask is None:
        return causal
    return mask & causal if mask.dtype == torch.bool else torch.where(causal, mask, -math.inf)


def _causal_flex(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """A rank's queries are no longer the first ones, which is_causal cannot say and a block mask can."""
    lengths = query.size(2), key.size(2)
    lines, columns = (torch.arange((n + _BLOCK - 1) // _BLOCK, dtype=torch.int32, device=query.device) for n in lengths)
    diagonal = lines.clamp(max=columns.size(0) - 1)[None, None]
    edge, inside = (tensor.contiguous() for tensor in torch.broadcast_tensors(diagonal[..., None], columns))
    mask = BlockMask.from_kv_blocks(
        torch.ones_like(diagonal), edge, diagonal, inside, _BLOCK, _causal, lengths, compute_q_blocks=False
    )
    scale = query.size(3) ** -0.5 if scale is None else scale
    options = _apply_kernel_options(query, key, value, False, None)
    return sharded_flex_attention(query, key, value, lambda score, *_: score, mask.as_tuple(), scale, options)[0]


def _causal(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return q_idx >= kv_idx


def _local_sdpa(*arguments: Any, **keywords: Any) -> Tensor:
    for one in compat.custom_passes(torch._inductor.config.post_grad_custom_post_pass):
        if isinstance(one, AttentionPass):
            return torch.ops.flexind.dispatch_sdpa(one.options.strict, one.options.sdpa, *arguments, **keywords)
    # Dynamo runs the call for its shapes, before Inductor's settings are in force.
    return scaled_dot_product_attention(*arguments, **keywords)
