"""Random problems against the float64 oracle. `--draws N` sets their number, and a failure's id is its seed."""

import random

import pytest
import torch
from oracle import check_attention
from torch.nn.attention.flex_attention import AuxRequest, and_masks, create_block_mask, flex_attention, or_masks


def draw_tensor(rng, sizes, dtype, device):
    """Its dimensions lie in any order, and it may be a slice of a larger tensor."""
    order = rng.choice([(0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 1, 3), (2, 0, 1, 3), rng.sample(range(4), 4)])
    margins = [rng.choice([0, 0, 0, 0, 0, 1, 8]) for _ in sizes]
    whole = torch.empty_permuted(
        [n + m for n, m in zip(sizes, margins, strict=True)], order, dtype=dtype, device=device
    )
    return whole.copy_(torch.randn(whole.shape))[tuple(slice(margin, None) for margin in margins)]


def draw_mask_mod(rng, batch, q_len, kv_len, device):
    window, offset = rng.choice([1, 17, 64, 200]), rng.choice([0, kv_len - q_len, -5])
    documents = (torch.rand(max(q_len, kv_len)) < 0.02).cumsum(0).to(device)
    lengths = torch.randint(0, kv_len + 1, (batch,)).to(device)
    table = (torch.rand(q_len, kv_len) < 0.3).to(device)
    masks = [
        lambda b, h, q, kv: q + offset >= kv,
        lambda b, h, q, kv: (q + offset - kv).abs() < window,
        lambda b, h, q, kv: documents[q] == documents[kv],
        lambda b, h, q, kv: kv < lengths[b],
        lambda b, h, q, kv: (q - kv) % (h + 2) == 0,
        lambda b, h, q, kv: (q // window - kv // window).abs() <= 1,
        lambda b, h, q, kv: table[q, kv],
    ]
    one, other = rng.sample(masks, 2)
    return rng.choice([one, and_masks(one, other), or_masks(one, other)])


def draw_score_mod(rng, heads, q_len, kv_len, dtype, device):
    """A score_mod, and the captures that it trains."""
    dtype = rng.choice([dtype, torch.promote_types(dtype, torch.float32)])
    slopes, relative, dense = (
        torch.randn(sizes).to(device, dtype) for sizes in ((heads,), (heads, q_len + kv_len), (q_len, kv_len))
    )
    return rng.choice(
        [
            (None, []),
            (None, []),
            (lambda s, b, h, q, kv: 5 * torch.tanh(s / 5), []),
            (lambda s, b, h, q, kv: s + slopes[h].float() / 16 * (kv - q), []),
            (lambda s, b, h, q, kv: torch.where(kv % 2 == b % 2, s.abs(), s / 2), []),
            (lambda s, b, h, q, kv: s * slopes[h], [slopes]),
            (lambda s, b, h, q, kv: s + relative[h, q - kv], [relative]),
            (lambda s, b, h, q, kv: s + dense[q, kv], [dense]),
        ]
    )


@pytest.mark.drawn
def test_random_problem(target, seed):
    rng, device = random.Random(f"{target.name} {seed}"), target.device
    torch.manual_seed(seed)
    longest = {"interpreter": 150, "cpu": 400}.get(target.name, 1100)
    q_len, kv_len = (rng.choice([rng.randint(1, 20), 128, *(rng.randint(1, longest) for _ in range(4))]) for _ in "qk")
    batch, kv_heads, group = rng.choice([1, 2, 3]), rng.choice([1, 2]), rng.choice([1, 1, 2, 3])
    heads, qk_dim = kv_heads * group, rng.choice([16, 32, 64, 64, 72, 128, 128, 256, rng.randint(1, 200)])
    v_dim = rng.choice([qk_dim, qk_dim, qk_dim, 64, rng.randint(1, 130)])
    dtype = rng.choice([*[target.dtype] * 4, torch.bfloat16, torch.float16, torch.float32, torch.float64])

    block_mask, kv_batch = None, batch
    if rng.random() < 0.8:
        block = rng.choice([128, 128, 128, 64, 256, (128, 16), (rng.randint(8, 150), rng.randint(8, 150))])
        mask_mod = draw_mask_mod(rng, batch, q_len, kv_len, device)
        block_mask = create_block_mask(mask_mod, batch, rng.choice([heads, None]), q_len, kv_len, device, block)
        kv_batch = rng.choice([batch, batch, 1])
    score_mod, captures = draw_score_mod(rng, heads, q_len, kv_len, dtype, device)
    shapes = (batch, heads, q_len, qk_dim), (kv_batch, kv_heads, kv_len, qk_dim), (kv_batch, kv_heads, kv_len, v_dim)
    inputs = [draw_tensor(rng, shape, dtype, device) for shape in shapes]
    trains = rng.random() < 0.8
    for tensor in (*inputs, *captures):
        tensor.requires_grad_(trains)

    call = {"score_mod": score_mod, "block_mask": block_mask, "scale": rng.choice([None, None, 0.05, -0.1])}
    # The operator's log-sum-exp is fp32 whatever the inputs are, and so is its gradient.
    with_lse = rng.random() < 0.3 and dtype != torch.float64
    compiled = target.compile(flex_attention, dynamic=rng.random() < 0.25)
    out, aux = compiled(*inputs, **call, enable_gqa=True, return_aux=AuxRequest(lse=with_lse))
    check_attention((out, aux.lse) if with_lse else out, *inputs, captures=captures if trains else (), **call)
