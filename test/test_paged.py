"""Decoding from the paged cache of torch's PagedAttention helper."""

import pytest
import torch
from oracle import check_attention
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


@pytest.mark.parametrize("page_size", [16, pytest.param(128, marks=pytest.mark.slow)])
def test_a_growing_cache_of_shuffled_pages(target, page_size):
    batch, longest, device = 3, 256, target.device
    pages = batch * longest // page_size
    paged = PagedAttention(pages, page_size, batch, device=device)
    paged.empty_pages = torch.randperm(pages).tolist()
    _, k, v = target.qkv(1, longest, batch=batch)
    pools = [target.randn(1, 2, pages * page_size, target.head_dim) for _ in range(2)]
    sequences, last = torch.arange(batch, device=device), torch.tensor([3, 100, 200], device=device)
    for sequence in sequences:
        paged.reserve(sequence, torch.tensor(longest, device=device))
    paged.assign(sequences, torch.arange(longest, device=device).expand(batch, -1), k, v, *pools)

    def mask_mod(b, h, q, kv):
        return kv <= last[b]

    def score_mod(score, b, h, q, kv):
        return score + (kv - last[b]) / (16 * h + 16)

    compiled, paged_score_mod = target.compile(flex_attention), paged.get_score_mod(score_mod)
    for step in range(2):
        logical = create_block_mask(mask_mod, batch, None, 1, longest, device, (128, page_size))
        q = target.randn(batch, 6, 1, target.head_dim)
        physical = paged.convert_logical_block_mask(logical)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            out = compiled(q, *pools, paged_score_mod, physical, enable_gqa=True)
        check_attention(out, q, k, v, score_mod=score_mod, mask_mod=mask_mod)
        last += 29
