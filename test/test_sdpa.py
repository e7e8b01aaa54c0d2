"""scaled_dot_product_attention, through each of the ways that PyTorch dispatches it."""

import logging
import math

import pytest
import torch
from conftest import CPU, TARGETS
from oracle import check_function
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import flexind
from flexind.lowerings import report

aten = torch.ops.aten


def in_math_backend(function):
    def reference(*args):
        with sdpa_kernel(SDPBackend.MATH):
            return function(*args)

    return reference


def check(target, function, *args, **options):
    check_function(target.compile(function, **options), in_math_backend(function), *args)


@pytest.mark.slow_interpreted
def test_causal_gqa_with_a_scale_at_any_length(target):
    def attend(q, k, v):
        return sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, scale=0.3, enable_gqa=True)

    compiled = target.compile(attend, dynamic=True)
    for length in (70, 131):
        q, k, v = (target.randn(3, length, heads, target.head_dim, requires_grad=True) for heads in (4, 2, 2))
        check_function(compiled, in_math_backend(attend), q, k, v)


@pytest.mark.slow_interpreted
def test_boolean_mask_serves_all_layers_and_is_read_on_every_call(target):
    def layers(q, k, v, mask):
        return sdpa(sdpa(q, k, v, mask), k, v, mask)

    compiled = target.compile(layers, dynamic=True)
    # On a GPU, stock compiles for a mask whose rows are a multiple of 8 long, and then fails on the next length.
    for q_len, kv_len in ((80, 136), (83, 141)):
        mask = torch.rand(3, 1, q_len, kv_len, device=target.device) < 0.5
        mask[0, :, 5] = False
        inputs = target.qkv(q_len, kv_len, batch=3, requires_grad=True)
        check_function(compiled, in_math_backend(layers), *inputs, mask)
    mask[1, :, :, :130] = False
    check_function(compiled, in_math_backend(layers), *inputs, mask)

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        compiled(*inputs, mask)
    assert [tensor.dtype for tensor in saved if tensor.shape[-1] >= kv_len] == [torch.bool]


def test_additive_mask_that_fills_whole_rows(target):
    q, k, v = target.qkv(70, batch=2, requires_grad=True)
    mask = target.randn(2, 1, 70, 70)
    lowest = torch.finfo(mask.dtype).min
    mask[0, :, :, :20] = mask[0, :, :20] = lowest
    mask[1, :, 3] = mask[1, :, 8, 9:] = -math.inf
    check(target, sdpa, q, k, v, mask)


@pytest.mark.slow_interpreted
def test_calls_that_pytorch_decomposes(target):
    def attend(q, k, v, bias, narrow_v):
        strided = k.mT.contiguous().mT
        return sdpa(q, strided, v, bias), sdpa(q[0], k[0, :1], narrow_v[0, :1], is_causal=True).view(-1)

    bias, narrow_v = target.randn(2, 1, 50, requires_grad=True), target.randn(2, 2, 50, 8, requires_grad=True)
    check(target, attend, *target.qkv(40, 50, batch=2, requires_grad=True), bias, narrow_v)


@pytest.mark.slow
@pytest.mark.parametrize(
    "q, k, v, mask",
    [
        ((9, 16), (11, 16), (11, 4), (9, 11)),
        ((2, 3, 2, 9, 16), (1, 3, 2, 11, 16), (2, 1, 2, 11, 16), (3, 1, 1, 11)),
        ((2, 1, 9, 16), (2, 3, 11, 16), (2, 3, 11, 16), (2, 1, 9, 11)),
        ((2, 3, 9, 16), (1, 3, 11, 16), (1, 3, 11, 16), (11,)),
    ],
)
def test_broadcasting(target, q, k, v, mask):
    check(target, sdpa, *(target.randn(*sizes, requires_grad=True) for sizes in (q, k, v, mask)))


@pytest.mark.slow
def test_autocast_and_checkpointing(native):
    def attend(q, k, v, bias):
        with torch.autocast(native.device, torch.bfloat16):
            return checkpoint(sdpa, q, k, v, bias.detach(), use_reentrant=False) + sdpa(q, k, v, bias)

    inputs = [*native.qkv(70, dtype=torch.float32, requires_grad=True), native.randn(70, 70, dtype=torch.float32)]
    inputs[3].requires_grad_()
    ours, theirs = native.compile(attend)(*inputs), attend(*inputs)
    assert ours.dtype == torch.bfloat16
    grads = [torch.autograd.grad(out.square().sum(), inputs) for out in (ours, theirs)]
    torch.testing.assert_close((ours, grads[0]), (theirs, grads[1]), atol=0.25, rtol=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
def test_each_of_a_gpus_operators(backend):
    def attend(q, k, v, keep, bias):
        masks = (
            [] if backend == "FLASH_ATTENTION" else [keep, bias if backend == "EFFICIENT_ATTENTION" else bias.detach()]
        )
        return sdpa(q, k, v, is_causal=True) + sum(sdpa(q, k, v, mask) for mask in masks) + 0 * bias.sum()

    target = TARGETS[-1]
    keep = torch.rand(2, 1, 203, 203, device=target.device) < 0.5
    keep[0, :, 7] = False
    inputs = (*target.qkv(203, batch=2, requires_grad=True), keep, target.randn(1, 2, 203, 203, requires_grad=True))
    with sdpa_kernel(getattr(SDPBackend, backend)):
        check(target, attend, *inputs)


def test_repeated_heads_are_read_once(native):
    def attend(q, k, v, mask):
        k, v = (t[:, :, None].expand(2, 2, 3, 90, -1).reshape(2, 6, 90, -1) for t in (k, v))
        return sdpa(q, k, v, mask)

    inputs = (*native.qkv(1, 90, batch=2, heads=6, kv_heads=2), torch.rand(2, 1, 1, 90, device=native.device) < 0.7)
    check(native, attend, *inputs)
    (call,) = flexind.explain(attend, *inputs).calls
    assert call.site.key[1] == 2


def test_the_operators_own_log_sum_exp():
    def attend(q, k, v, mask):
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)

    inputs = (*CPU.qkv(70, batch=2), CPU.randn(2, 1, 70, 70))
    inputs[3][0, 0, :9] -= 5000
    torch.testing.assert_close(CPU.compile(attend)(*inputs), attend(*inputs), atol=1e-3, rtol=1e-5)


def test_scores_divided_by_a_tensor():
    def by_hand(q, k, v, mask, temperature):
        return torch.softmax(q @ k.transpose(-2, -1) / temperature + mask, dim=-1) @ v

    check(CPU, by_hand, *CPU.qkv(), CPU.randn(1, 1, 128, 128), torch.tensor(1.5))


def test_dropout_is_left_to_pytorch_and_logged(native, caplog):
    def attend(q, k, v):
        return sdpa(q, k, v, dropout_p=0.5)

    q, k, v = native.qkv()
    with pytest.raises(Exception, match=r"flexind.strict is set.*test_sdpa.py.*it has dropout"):
        native.compile(attend)(q, k, v)
    report._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, report.log.name):
        out = native.compile(attend, strict=False, inductor={"fx_graph_cache": False})(q, k, torch.ones_like(v))
    assert caplog.text.count("it has dropout") == 1
    assert out.float().mean().item() == pytest.approx(1, abs=0.05) and out.float().std() > 0.05


def test_dropout_inside_multihead_attention_does_not_escape_strict(native):
    layer, x = (
        torch.nn.MultiheadAttention(32, 2, dropout=0.1).to(native.device),
        torch.ones(9, 1, 32, device=native.device),
    )
    with pytest.raises(Exception, match="it has dropout"):
        native.compile(layer)(x, x, x, need_weights=False)


@pytest.mark.slow
def test_a_trainable_bias_in_multihead_attention():
    layer = torch.nn.MultiheadAttention(32, 2)

    def attend(x, bias):
        return layer.to(x.dtype)(x, x, x, need_weights=False, attn_mask=bias)[0]

    inputs = CPU.randn(9, 2, 32, requires_grad=True), CPU.randn(9, 9, requires_grad=True)
    compiled = CPU.compile(lambda x, bias: layer(x, x, x, need_weights=False, attn_mask=bias)[0])
    _, wrappers = run_and_get_code(check_function, compiled, attend, *inputs)
    assert ["flexind_" in wrapper for wrapper in wrappers] == [True, True]


def test_an_option_forces_the_fallback(native):
    inputs = native.qkv()
    with flexind.config.patch(sdpa="fallback"):
        explanation = flexind.explain(sdpa, *inputs)
    assert [(call.template, call.reason) for call in explanation.calls] == [(None, 'flexind.sdpa is "fallback"')]


def test_a_call_that_no_template_takes_is_still_right():
    def attend(q, k, v, bias):
        return sdpa(q, k, v, bias, enable_gqa=True)

    inputs = (*CPU.qkv(20, heads=4, kv_heads=2, requires_grad=True), CPU.randn(4, 1, 20, requires_grad=True))
    check(CPU, attend, *inputs, strict=False, template="hopper")


def test_a_mask_under_a_transform_or_larger_than_the_scores_is_left_to_pytorch():
    def grad_of_bias(q, k, v, bias):
        return torch.func.grad(lambda bias: sdpa(q, k, v, bias).sum())(bias)

    with pytest.raises(Exception, match=r"under a torch\.func transform"):
        CPU.compile(grad_of_bias)(*CPU.qkv(9), CPU.randn(9, 9))
    with pytest.raises(Exception, match="its mask is larger than its scores"):
        CPU.compile(sdpa)(*CPU.qkv(9), CPU.randn(3, 2, 9, 9))
