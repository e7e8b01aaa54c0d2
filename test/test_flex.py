"""flex_attention through the whole backend, on inputs that stock refuses or gets wrong."""

import math

import pytest
import torch
from conftest import CPU, TARGETS
from oracle import check_attention, check_function, dense_flex_attention
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:return_lse is deprecated")
slow = pytest.mark.slow
on_gpus = pytest.mark.parametrize("target", TARGETS[1:], ids=lambda target: target.name)


def causal(b, h, q, kv):
    return q >= kv


def check(target, q, k, v, *, captures=(), dynamic=False, **call):
    compiled = target.compile(flex_attention, dynamic=dynamic)
    check_attention(compiled(q, k, v, **call, enable_gqa=True), q, k, v, captures=captures, **call)


def check_around(target, function, *args, **options):
    """`function` takes the implementation of flex_attention first."""
    compiled = target.compile(lambda *args: function(flex_attention, *args), **options)
    check_function(compiled, lambda *args: function(dense_flex_attention, *args), *args)


def lists(target, counts, indices):
    return (torch.tensor([[values]], dtype=torch.int32, device=target.device) for values in (counts, indices))


@pytest.mark.slow_interpreted
def test_attention_inside_a_larger_graph(target):
    """Its captures are computed by the graph, and its log-sum-exp feeds a sink, a residual and a ReLU."""

    def layer(attend, q, k, v, flat_bias, sinks, starts):
        bias, documents = (flat_bias * 0.5).reshape(2, 128), starts.cumsum(0)
        mask = create_block_mask(lambda b, h, i, j: documents[i] == documents[j], None, None, 128, 128, q.device)
        out, lse = attend(q, k, v, lambda s, b, h, i, j: s + bias[h, j], mask, return_lse=True)
        return (out * torch.sigmoid(lse - sinks[:, None])[..., None].to(out.dtype) + q).relu()

    parameters = (target.randn(256, requires_grad=True), target.randn(2, requires_grad=True))
    starts = (torch.rand(128) < 0.05).to(target.device)
    check_around(target, layer, *target.qkv(requires_grad=True), *parameters, starts)


def test_only_captures_require_gradients_and_one_is_indexed_twice(target):
    weight, table = target.randn(2, requires_grad=True), target.randn(128, dtype=torch.float32, requires_grad=True)

    def score_mod(score, b, h, q, kv):
        return score * weight[h] + table[q] * table[kv] / 4

    check(target, *target.qkv(), score_mod=score_mod, captures=[weight, table])


@slow
def test_only_the_log_sum_exp_is_differentiated(target):
    def lse(attend, q, k, v):
        return attend(q, k, v, return_lse=True)[1]

    q, k, v = target.qkv(requires_grad=True)
    check_around(target, lse, q, k, v.detach())


def test_a_call_without_a_mask_builds_no_block_lists(native):
    out = native.compile(flex_attention)(*native.qkv(requires_grad=True))
    assert {tensor.is_floating_point() for tensor in out.grad_fn.saved_tensors} == {True}


def test_a_mod_closes_over_a_difference_of_dynamic_lengths(target):
    def attend(q, k, v):
        offset = k.shape[2] - q.shape[2]
        return flex_attention(q, k, v, lambda s, b, h, i, j: torch.where(i + offset >= j, s, -math.inf))

    compiled = target.compile(attend, dynamic=True)
    for step, (q_len, kv_len) in enumerate([(70, 100), (90, 141)]):
        inputs = target.qkv(q_len, kv_len)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            check_attention(compiled(*inputs), *inputs, mask_mod=lambda b, h, i, j, d=kv_len - q_len: i + d >= j)


@slow
def test_a_scale_computed_from_the_length(native):
    def attend(flex, q, k, v):
        return flex(q, k, v, scale=1 / k.shape[2])

    compiled = native.compile(lambda *qkv: attend(flex_attention, *qkv), dynamic=True)
    for length in (70, 90):
        check_function(compiled, lambda *qkv: attend(dense_flex_attention, *qkv), *native.qkv(length))


@pytest.mark.slow_interpreted
def test_a_dot_product_inside_a_mod(target):
    left, right = target.randn(128, 64, requires_grad=True), target.randn(128, 64, requires_grad=True)

    def score_mod(score, b, h, q, kv):
        return score + (left[q] * right[kv]).sum() / 8

    check(target, *target.qkv(requires_grad=True), score_mod=score_mod, captures=[left, right])


@pytest.mark.slow_interpreted
def test_compact_lists_with_a_shared_kv_batch(target):
    counts, indices = lists(target, [1, 0, 1], [[1], [0], [0]])
    block_mask = BlockMask.from_kv_blocks(counts.repeat(2, 1, 1), indices.repeat(2, 1, 1, 1), seq_lengths=(384, 384))
    q, k, v = (target.randn(batch, 2, 384, target.head_dim, requires_grad=True) for batch in (2, 1, 1))
    check(target, q, k, v, block_mask=block_mask)


@slow
def test_hand_built_lists_are_binding(target):
    partial, full = lists(target, [2, 1], [[2, 0, 0], [1, 0, 0]]), lists(target, [1, 0], [[1, 0, 0], [0, 0, 0]])
    block_mask = BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=(40, 24), mask_mod=causal, seq_lengths=(75, 70))
    check(target, *target.qkv(75, 70, requires_grad=True), block_mask=block_mask)


@slow
def test_a_sliced_block_mask(target):
    block_mask = create_block_mask(causal, None, None, 384, 384, target.device)[:, :, 2]
    block_mask.mask_mod, block_mask.seq_lengths = (lambda b, h, q, kv: q + 300 >= kv), (1, 384)
    check(target, *target.qkv(1, 384), block_mask=block_mask)


@pytest.mark.parametrize(
    "built, message",
    [
        ((2, 1), "built for a batch size of 2, but the query has a batch size of 4"),
        ((1, 3), "built for a head count of 3, but the query has a head count of 6"),
    ],
)
def test_a_mask_built_for_fewer_sequences_or_heads_is_an_error(native, built, message):
    block_mask = create_block_mask(lambda b, h, q, kv: q + b + h >= kv, *built, 128, 128, native.device)
    with pytest.raises(Exception, match=message):
        native.compile(flex_attention, strict=False)(*native.qkv(batch=4, heads=6), block_mask=block_mask)


def test_keys_and_values_of_different_lengths_are_an_error(native):
    q, k, v = native.qkv()
    with pytest.raises(Exception, match="the key has a length of 128, but the value has a length of 100"):
        native.compile(flex_attention)(q, k, v[:, :, :100])


@pytest.mark.slow_interpreted
def test_float64(target):
    check(target, *target.qkv(dtype=torch.float64, requires_grad=True))


@pytest.mark.slow_interpreted
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, pytest.param(torch.float8_e5m2, marks=slow)])
def test_fp8_keys_and_values(target, dtype):
    q, k, v = target.qkv(dtype=torch.bfloat16)
    check(target, q, k.to(dtype), v.to(dtype))


@pytest.mark.parametrize("sizes", [(0, 5, 7), pytest.param((2, 0, 7), marks=slow), pytest.param((2, 5, 0), marks=slow)])
def test_empty_inputs(native, sizes):
    q, k, v = native.qkv(*sizes[1:], batch=sizes[0], requires_grad=True)
    out, aux = native.compile(flex_attention)(q, k, v, return_aux=AuxRequest(lse=True))
    assert out.shape == q.shape and not out.any() and (aux.lse is None or aux.lse.isneginf().all())
    for tensor, grad in zip((q, k, v), torch.autograd.grad(out.sum(), (q, k, v)), strict=True):
        assert grad.shape == tensor.shape and not grad.any()


@slow
def test_a_length_that_depends_on_data(target):
    def attend(flex, q, k, v, keep):
        kept = keep.nonzero()[:, 0]
        return flex(q, k[:, :, kept], v[:, :, kept])

    compiled = target.compile(lambda *args: attend(flex_attention, *args))
    for share in (0.9, 0.3):
        keep = torch.rand(200, device=target.device) < share
        inputs = target.qkv(70, 200, requires_grad=True)
        check_function(compiled, lambda *args: attend(dense_flex_attention, *args), *inputs, keep)
    out = compiled(*inputs, torch.zeros_like(keep))
    assert not any(tensor.any() for tensor in (out, *torch.autograd.grad(out.sum(), inputs)))


@slow
def test_autocast_and_checkpointing(native):
    def layer(q, k, v):
        with torch.autocast(native.device, torch.bfloat16):
            return checkpoint(flex_attention, q, k, v, use_reentrant=False)

    inputs = native.qkv(dtype=torch.float32, requires_grad=True)
    rounded = [tensor.detach().bfloat16().requires_grad_() for tensor in inputs]
    out, plain = native.compile(layer)(*inputs), native.compile(flex_attention)(*rounded)
    assert out.dtype == torch.bfloat16 and out.equal(plain)
    grads = (
        torch.autograd.grad(result, leaves, plain.detach()) for result, leaves in ((out, inputs), (plain, rounded))
    )
    torch.testing.assert_close(*grads, check_dtype=False, rtol=0.02, atol=1e-3)


def test_tuning_hints_are_accepted(native):
    inputs, hints = native.qkv(), {"BLOCK_M": 32, "bwd_BLOCK_N1": 16, "num_warps": 2, "PRESCALE_QK": True}
    check_attention(native.compile(flex_attention)(*inputs, kernel_options=hints), *inputs)


@slow
def test_deterministic_gradients_repeat_bit_for_bit(target):
    length = 200 if target.device == "cpu" else 2048
    table = target.randn(2 * length, dtype=torch.float32, requires_grad=True)
    inputs = target.qkv(length, heads=4, kv_heads=2, requires_grad=True)
    compiled = target.compile(flex_attention)

    def run():
        out = compiled(*inputs, lambda s, b, h, q, kv: s + table[q - kv + length], enable_gqa=True)
        return out, *torch.autograd.grad(out, [*inputs, table], inputs[0].detach())

    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (run() for _ in range(3))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)


@slow
def test_remainder_of_a_negative_difference(target):
    block_mask = create_block_mask(lambda b, h, q, kv: (q - kv) % 3 == 1, None, None, 200, 200, target.device)
    check(target, *target.qkv(200, requires_grad=True), block_mask=block_mask)


@slow
def test_second_call_with_the_last_keys_sliced_off(target):
    compiled = target.compile(flex_attention, dynamic=None)
    q, k, v = target.qkv(128, 384, requires_grad=True)
    for length in (384, 256):
        inputs = (q, k[:, :, :length], v[:, :, :length])
        check_attention(compiled(*inputs), *inputs)


def test_an_index_that_is_cast_to_int32_wraps(native):
    def score_mod(score, b, h, q, kv):
        return torch.where((kv * 2**27).int() < 0, score - 5, score)

    def mask_mod(b, h, q, kv):
        return (q - kv).int() * 2**26 >= 0

    mask = create_block_mask(mask_mod, None, None, 128, 128, native.device)
    check(native, *native.qkv(), score_mod=score_mod, block_mask=mask)


@slow
def test_unaligned_expanded_and_strided_inputs(target):
    dim = target.head_dim
    q = target.randn(2 * 2 * 100 * dim + 1, requires_grad=True)[1:].view(2, 2, 100, dim)
    k = target.randn(2, 2, 100, 2 * dim, requires_grad=True)[..., ::2]
    v = target.randn(1, 1, 100, dim + 1, requires_grad=True)[..., :dim].expand(2, 2, -1, -1)
    check(target, q, k, v)


@slow
@pytest.mark.parametrize("q_len, group, head_dim", [(100, 2, 64), (1, 6, 64), (128, 1, 8), (128, 1, 1), (70, 1, 512)])
def test_odd_groups_and_head_dims(target, q_len, group, head_dim):
    check(target, *target.qkv(q_len, 200, heads=2 * group, kv_heads=2, head_dim=head_dim, requires_grad=True))


@pytest.mark.slow_interpreted
def test_max_scores(target):
    q, k, v = target.qkv(200)
    block_mask = create_block_mask(lambda b, h, q, kv: q > kv, None, None, 200, 200, target.device)
    _, aux = target.compile(flex_attention)(q, k, v, block_mask=block_mask, return_aux=AuxRequest(max_scores=True))
    scores = q.double() @ k.double().mT / math.sqrt(target.head_dim)
    expected = scores.masked_fill(torch.ones_like(scores).triu().bool(), -math.inf).amax(-1)
    torch.testing.assert_close(aux.max_scores, expected.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@on_gpus
def test_a_trainable_relative_bias_at_length_2048(target):
    table = target.randn(2, 4096, dtype=torch.float32, requires_grad=True)
    inputs = target.qkv(2048, head_dim=64, requires_grad=True)
    check(target, *inputs, score_mod=lambda s, b, h, q, kv: s + table[h, q - kv + 2048], captures=[table])


@slow
def test_offsets_past_two_to_the_31(target):
    """Only the pages that the views touch are ever committed on the CPU."""
    step = 2**31 + 1024
    pool = torch.empty(step + 2**16, dtype=torch.bfloat16, device=target.device)
    k, v = (pool.as_strided((2, 1, 128, 64), (step, 0, 64, 1), offset).normal_() for offset in (0, 2**15))
    table = torch.empty(step + 128, dtype=torch.bool, device=target.device).as_strided((2, 128), (step, 1))
    table.copy_(torch.rand(2, 128) < 0.5)
    block_mask = create_block_mask(lambda b, h, q, kv: table[b, kv], 2, None, 128, 128, target.device)
    check(target, target.randn(2, 1, 128, 64, dtype=torch.bfloat16), k, v, block_mask=block_mask)


def test_an_index_outside_a_capture_is_an_error():
    table = CPU.randn(100)
    with pytest.raises(RuntimeError, match="out of bounds"):
        CPU.compile(flex_attention)(*CPU.qkv(), lambda s, b, h, q, kv: s + table[kv])
