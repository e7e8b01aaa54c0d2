"""Mods in the portable template: faults, masked lanes and the gradients of captures."""

import pytest
import torch
from conftest import GPU, TRITON
from oracle import check_attention
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

on_cpu = pytest.mark.skipif(GPU is not None, reason="a device assertion ends the process")


def causal_mask(length):
    return create_block_mask(lambda b, h, q, kv: q >= kv, None, None, length, length, TRITON.device, 32)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_masked_lanes_neither_fault_nor_leak():
    """Above the diagonal the index leaves the table, and the logarithm is NaN."""
    table, mask = TRITON.randn(50, requires_grad=True), causal_mask(50)

    def score_mod(score, b, h, q, kv):
        return score * torch.log(q - kv + 1.5) + table[49 + kv - q]

    inputs = TRITON.qkv(50, heads=1, requires_grad=True)
    out = TRITON.compile(flex_attention)(*inputs, score_mod, mask)
    check_attention(out, *inputs, score_mod=score_mod, block_mask=mask, captures=[table])


@on_cpu
@pytest.mark.parametrize("template", ["portable", "decode"])
def test_an_index_out_of_bounds_is_an_error(template):
    table, index = torch.full((4,), -torch.inf), torch.zeros(40, dtype=torch.int64)
    attend = TRITON.compile(flex_attention, template=template)
    arguments = (*TRITON.qkv(40, heads=1), lambda score, b, h, q, kv: score + table[index[kv]])
    assert not attend(*arguments).any()
    index[39] = 4
    with pytest.raises(Exception, match="indexes a captured tensor out of bounds"):
        attend(*arguments)


def test_rows_that_a_bias_hides_altogether():
    bias = TRITON.randn(40, 1).index_fill_(0, torch.arange(3, device=TRITON.device), -1e30)
    bias[5] = torch.finfo(torch.float32).min

    def score_mod(score, b, h, q, kv):
        return score + bias[q, 0]

    inputs = TRITON.qkv(40, heads=1, requires_grad=True)
    check_attention(TRITON.compile(flex_attention)(*inputs, score_mod), *inputs, score_mod=score_mod)


@pytest.mark.usefixtures("deterministic")
def test_gradients_of_captures_do_not_depend_on_the_order_of_their_terms():
    """Swapping batch entries changes the order in which a floating-point sum would meet its terms."""
    table, gain = TRITON.randn(2, 140, requires_grad=True), TRITON.randn(2, requires_grad=True)

    def score_mod(score, b, h, q, kv):
        return score * gain[h] + table[h, q - kv + 70] + table[h, kv]

    def gradients(order):
        out = attend(*(tensor[order] for tensor in inputs), score_mod)
        return torch.autograd.grad(out.square().sum(), (table, gain))

    attend, inputs = TRITON.compile(flex_attention), TRITON.qkv(70, batch=2)
    assert all(map(torch.equal, gradients([0, 1]), gradients([1, 0])))
    check_attention(attend(*inputs, score_mod), *inputs, score_mod=score_mod, captures=[table, gain])


@pytest.mark.parametrize(("template", "q_len"), [("portable", None), ("decode", 1)])
def test_new_sizes_compile_nothing(template, q_len):
    attend, offset = (
        TRITON.compile(flex_attention, dynamic=True, template=template),
        torch.tensor(0, device=TRITON.device),
    )

    def mask_mod(b, h, q, kv):
        return q + offset - 9 * b >= kv

    for call, (batch, length) in enumerate([(2, 290), (3, 513)] if q_len else [(3, 70), (2, 65)]):
        offset.fill_(length - (q_len or length))
        inputs = TRITON.qkv(q_len or length, length, batch=batch, heads=1, requires_grad=q_len is None)
        mask = create_block_mask(mask_mod, batch, None, q_len or length, length, TRITON.device, 64)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            check_attention(attend(*inputs, block_mask=mask), *inputs, block_mask=mask)


def test_relative_bias_in_bf16():
    """With 16-bit inputs the scale is folded into the mod and its gradient."""
    table = TRITON.randn(2, 140, requires_grad=True)

    def score_mod(score, b, h, q, kv):
        return score + table[h, q - kv + 70]

    inputs = TRITON.qkv(70, dtype=torch.bfloat16, requires_grad=True)
    out = TRITON.compile(flex_attention)(*inputs, score_mod)
    check_attention(out, *inputs, score_mod=score_mod, captures=[table])
