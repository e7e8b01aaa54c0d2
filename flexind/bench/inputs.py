"""Turns a workload into tensors, mods and a block mask."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask, noop_mask

from flexind.bench.oracle import Call
from flexind.bench.patterns import Pattern, Shape
from flexind.bench.workloads import Workload

type Mod = Callable[..., Tensor]
_DEFAULT_BLOCK = 128
_MASK_ELEMENTS_AT_ONCE = 1 << 26


def make_pattern(workload: Workload, device: torch.device) -> Pattern:
    """All the workload's terms together: masks intersect, and mods apply in turn."""
    torch.manual_seed(0)
    with device:
        parts = [term.pattern(workload.shape) for term in workload.terms]
    masks = [part.mask_mod for part in parts if part.mask_mod]
    mods = [part.score_mod for part in parts if part.score_mod]
    return Pattern(
        functools.reduce(_intersect, masks) if masks else None,
        any(part.per_batch for part in parts),
        functools.reduce(_chain, mods) if mods else None,
        tuple(tensor for part in parts for tensor in part.trainable),
        next((part.page_size for part in parts if part.page_size), None),
        next((part.cache_dtype for part in parts if part.cache_dtype), None),
    )


def make_call(workload: Workload, device: torch.device, training: bool) -> Call:
    shape, pattern = workload.shape, make_pattern(workload, device)

    def activations(batch: int, heads: int, length: int, dim: int) -> Tensor:
        return torch.randn(batch, length, heads, dim, device=device, dtype=workload.dtype).transpose(1, 2)

    kv_batch, kv_len, score_mod = shape.batch, shape.kv_len, pattern.score_mod
    block_mask = make_block_mask(shape, pattern, device) if pattern.mask_mod or pattern.page_size else None
    if block_mask is not None and pattern.page_size:
        pages = _shuffled_pages(shape, pattern.page_size, device)
        block_mask = pages.convert_logical_block_mask(block_mask, kv_len=torch.full_like(pages.capacity, kv_len))
        score_mod = pages.get_score_mod(score_mod) if score_mod else None
        kv_batch, kv_len = 1, pages.n_pages * pages.page_size
    cache_dtype = pattern.cache_dtype or workload.dtype
    return Call(
        activations(shape.batch, shape.heads, shape.q_len, shape.qk_dim).requires_grad_(training),
        activations(kv_batch, shape.kv_heads, kv_len, shape.qk_dim).to(cache_dtype).requires_grad_(training),
        activations(kv_batch, shape.kv_heads, kv_len, shape.v_dim).to(cache_dtype).requires_grad_(training),
        score_mod,
        block_mask,
        grad_out=activations(shape.batch, shape.heads, shape.q_len, shape.v_dim) if training else None,
        captures=tuple(tensor.requires_grad_() for tensor in pattern.trainable if training),
    )


def dense_mask(block_mask: BlockMask) -> Tensor:
    """The boolean `attn_mask` that says the same to SDPA."""
    batch, heads, q_len, kv_len = block_mask.shape
    bands = _bands(block_mask.mask_mod, batch, q_len, kv_len)
    device = block_mask.kv_indices.device
    return torch.cat([create_mask(mod, batch, heads, rows, kv_len, device) for mod, rows in bands], dim=2)


def make_block_mask(shape: Shape, pattern: Pattern, device: torch.device) -> BlockMask:
    """The result of torch's `create_block_mask`, which would hold several length x length tensors if called once."""
    mask_mod, batch = pattern.mask_mod or noop_mask, shape.batch if pattern.per_batch else 1
    block_size = _DEFAULT_BLOCK, pattern.page_size or _DEFAULT_BLOCK
    bands = [
        create_block_mask(mod, batch, 1, rows, shape.kv_len, device, block_size)
        for mod, rows in _bands(mask_mod, batch, shape.q_len, shape.kv_len)
    ]
    names = "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"
    lists: dict[str, Any] = {name: torch.cat([getattr(band, name) for band in bands], dim=2) for name in names}
    lengths = shape.q_len, shape.kv_len
    return BlockMask.from_kv_blocks(**lists, BLOCK_SIZE=block_size, mask_mod=mask_mod, seq_lengths=lengths)


def _bands(mask_mod: Mod, batch: int, q_len: int, kv_len: int) -> list[tuple[Mod, int]]:
    def starting_at(first: int) -> Mod:
        return lambda b, h, q, kv: mask_mod(b, h, q + first, kv)

    step = _DEFAULT_BLOCK * math.ceil(_MASK_ELEMENTS_AT_ONCE / (_DEFAULT_BLOCK * batch * kv_len))
    return [(starting_at(first), min(step, q_len - first)) for first in range(0, q_len, step)]


def _shuffled_pages(shape: Shape, page_size: int, device: torch.device) -> PagedAttention:
    pages = PagedAttention(shape.batch * math.ceil(shape.kv_len / page_size), page_size, shape.batch, str(device))
    random.Random(0).shuffle(pages.empty_pages)
    for entry in torch.arange(shape.batch, device=device):
        pages.reserve(entry, torch.tensor(shape.kv_len, device=device))
    return pages


def _intersect(first: Mod, second: Mod) -> Mod:
    return lambda b, h, q, kv: first(b, h, q, kv) & second(b, h, q, kv)


def _chain(first: Mod, second: Mod) -> Mod:
    return lambda score, b, h, q, kv: second(first(score, b, h, q, kv), b, h, q, kv)
