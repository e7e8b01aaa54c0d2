"""The oracle against attention written out by hand, and the accuracy rule against wrong results."""

import math

import pytest
import torch
from oracle import Call, Reference, Results, check_attention, check_function, dense_flex_attention
from torch.nn.attention.flex_attention import BlockMask

from flexind.bench import oracle
from flexind.bench.oracle import Sample, evaluate

pytestmark = pytest.mark.any_torch


def inputs(dtype=torch.float64, kv_batch=3, q_len=21, kv_len=17):
    torch.manual_seed(0)
    shapes = (3, 6, q_len, 8), (kv_batch, 3, kv_len, 8), (kv_batch, 3, kv_len, 5)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def by_hand(query, key, value, bias=0.0):
    key, value = (tensor.repeat_interleave(2, dim=1) for tensor in (key, value))
    scores = query @ key.mT / math.sqrt(8) + bias
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def causal(b, h, q, kv):
    return q >= kv


@pytest.mark.parametrize("kv_batch", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_mods_and_captured_gradients_across_chunks(monkeypatch, dtype, kv_batch):
    monkeypatch.setattr(oracle, "SCORES_AT_ONCE", 300)
    query, key, value = inputs(dtype, kv_batch)
    table, rows = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(6, 21), (21, 4)])

    def score_mod(score, b, h, q, kv):
        return score + table[h, q - kv] * (b + 1) + (rows[q] * rows[kv, :]).sum()

    distance = torch.arange(21)[:, None] - torch.arange(17)
    bias = table[:, distance] * torch.arange(1, 4).view(3, 1, 1, 1) + rows @ rows[:17].T
    result = by_hand(query, key, value, bias.masked_fill(distance < 0, -math.inf))
    check_attention(result, query, key, value, score_mod=score_mod, mask_mod=causal, captures=[table, rows])


def test_block_lists_are_binding_and_rows_may_have_no_keys():
    query, key, value = inputs(q_len=12, kv_len=12)
    counts, partial, full = (torch.tensor([[lines]]).int() for lines in ([1, 1, 0], [[0], [1], [2]], [[2], [0], [0]]))
    mask = BlockMask.from_kv_blocks(counts, partial, counts, full, 4, causal, compute_q_blocks=False)
    keep = torch.eye(2, 3).kron(torch.ones(4, 4).tril()).bool()
    keep[:4, 8:] = keep[4:, :4] = True
    grad_out = torch.ones(3, 6, 12, 5)
    results = evaluate(Call(query, key, value, block_mask=mask, grad_out=grad_out))
    out, lse = by_hand(query[:, :, :8], key, value, keep.double().log())
    torch.testing.assert_close((results.out[:, :, :8], results.lse[:, :, :8]), (out, lse))
    assert not results.out[:, :, 8:].any() and not results.grad_query[:, :, 8:].any()
    assert results.lse[:, :, 8:].isneginf().all()


def test_masked_scores_never_reach_the_score_mod():
    query, key, value = inputs()
    near = torch.randn(3, dtype=torch.float64)
    call = Call(
        query,
        key,
        value,
        score_mod=lambda score, b, h, q, kv: score * near[q - kv],
        mask_mod=lambda b, h, q, kv: (q >= kv) & (q - kv < 3),
    )
    assert evaluate(call).out.isfinite().all()


def test_a_sample_keeps_global_indices():
    query, key, value = inputs()
    call = Call(query, key, value, lambda score, b, h, q, kv: score * (h + 2 * b), grad_out=torch.randn(3, 6, 21, 5))
    Reference(call, Sample.corners(call)).check(evaluate(call))


def test_the_stand_in_is_differentiable():
    def stand_in(query, key, value):
        return dense_flex_attention(query, key, value, return_lse=True)

    check_function(by_hand, stand_in, *inputs(torch.float32))


@pytest.mark.parametrize("damage", [math.nan, 0.1])
def test_one_wrong_element_fails(damage):
    query, key, value = inputs(torch.bfloat16)
    out = by_hand(query, key, value)[0].detach()
    out[2, 5, 20, 4] += damage
    with pytest.raises(AssertionError, match="out: largest error"):
        Reference(Call(query, key, value)).check(Results(out))


def test_rounding_to_a_narrower_dtype_fails():
    query, key, value = inputs(torch.float32)
    with pytest.raises(AssertionError, match="grad_key"):
        check_attention(by_hand(query, key.half().float(), value), query, key, value)
