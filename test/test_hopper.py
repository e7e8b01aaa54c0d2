"""The Hopper template. Without an H100 it is compiled, and the machine code is held to what its speed rests on.

For memory errors: PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer pytest test/test_hopper.py -k odd_lengths
"""

import math
from dataclasses import replace

import pytest
import torch
from conftest import Target
from oracle import check_attention
from raw_calls import RawCall, on_hopper
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from flexind.lowerings.device import describe_device
from flexind.templates import hopper
from flexind.templates.hopper.config import ShortConfig, backward_config, forward_config, short_config

HOPPER = Target("hopper", "cuda", "hopper", torch.bfloat16, 128)

COMPILE = """
import sys, torch
from raw_calls import RawCall
from torch.nn.attention.flex_attention import create_block_mask
from cross_compile import DEVICES
from flexind.fallbacks import cross_compile
from flexind.templates import hopper

for case in sys.argv[1:]:
    key, value = (torch.empty(1, 2, 700, int(dim), dtype=torch.bfloat16, device="meta") for dim in case.split(":"))
    mask = create_block_mask(lambda b, h, q, kv: q >= kv, 1, 1, 700, 700, "cpu")
    call = RawCall(DEVICES["sm_90"], key, key, value, mask)
    for launch in hopper.forward(call.forward()).launches + hopper.backward(call.backward()).launches:
        kernel = cross_compile(launch, DEVICES["sm_90"])
        if launch.kernel.language == "gluon":
            sass = kernel.asm["sass"]
            print(kernel.metadata.shared, sass.count("HGMMA"), sass.count("WARPGROUP.DEPBAR"))
"""


@pytest.mark.parametrize(
    "dims", ["128:128", *(pytest.param(d, marks=pytest.mark.slow) for d in ("64:64", "72:72", "192:128", "256:256"))]
)
def test_kernels_fit_and_keep_their_products_asynchronous(run_python, dims):
    kernels = [tuple(map(int, line.split())) for line in run_python(COMPILE, dims).splitlines()]
    assert len(kernels) == 2
    for shared_bytes, products, waits in kernels:
        assert shared_bytes <= 227 * 1024
        # Short of registers, ptxas waits after every product.
        assert 0 < waits <= products / 4


def raw_call(
    q_len,
    kv_len,
    mask_mod=None,
    *,
    dims=(128, 128),
    heads=(4, 2),
    dtype=torch.bfloat16,
    block=128,
    size=1,
    by_head=True,
):
    shapes = (heads[0], q_len, dims[0]), (heads[1], kv_len, dims[0]), (heads[1], kv_len, dims[1])
    query, key, value = (HOPPER.randn(2, length, h, dim, dtype=dtype).transpose(1, 2) for h, length, dim in shapes)
    mask = mask_mod and create_block_mask(mask_mod, 2, heads[0] if by_head else 1, q_len, kv_len, "cuda", block)
    return RawCall(describe_device(query.device), query * size, key, value, mask)


def run_both(call, forward=None, backward=None):
    """First with the true maximum, which `max_scores` asks for, then with the usual softmax."""
    outputs = call.forward()
    call.run(hopper.forward(outputs, forward))
    call.check()
    call.tensors["out"].fill_(math.nan)
    call.run(hopper.forward(replace(outputs, max_log2=None), forward))
    call.run(hopper.backward(call.backward(), backward))
    call.check()


def window(b, h, q, kv):
    """It differs by batch entry and head, and leaves the first rows and the last keys unused."""
    return (kv <= q - 140 * b) & (q - kv < 300 + 100 * h)


def neighbourhood(b, h, q, kv):
    return (abs(q // 128 - kv // 128) <= 2) & (abs(q % 128 - kv % 128) <= 6)


@on_hopper
@pytest.mark.parametrize("dims", [(64, 64), (128, 128)], ids=str)
def test_odd_lengths(dims):
    for q_len, kv_len in ((1, 1), (65, 127), (333, 1001), (777, 130), (1500, 1411)):
        run_both(raw_call(q_len, kv_len, window, dims=dims))


@on_hopper
@pytest.mark.parametrize(
    "dims", [(8, 8), (32, 32), (40, 40), (72, 72), (96, 96), (192, 128), (192, 192), (256, 256), (64, 256)], ids=str
)
def test_head_dims(dims):
    run_both(raw_call(700, 650, window, dims=dims, dtype=torch.float16))


@on_hopper
@pytest.mark.parametrize("block", [64, 256, (64, 128), (128, 192)], ids=str)
def test_block_sizes(block):
    run_both(raw_call(700, 650, window, block=block))


@on_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_that_outgrow_the_shift(dtype):
    run_both(raw_call(300, 1500, dtype=dtype, size=30))


@on_hopper
@pytest.mark.parametrize("kv_len", [1280, 1281])
def test_shares_of_the_query_gradient_that_cancel(kv_len):
    """Keys with a common offset, at the most tiles that add in 16 bits and at one more."""
    call = raw_call(300, kv_len)
    call.call.key.add_(3)
    run_both(call)


@on_hopper
def test_more_masked_tiles_than_the_plan_stores():
    run_both(raw_call(2300, 2300, lambda b, h, q, kv: (q + kv + b + h) % 5 < 2, heads=(1, 1), dims=(64, 64)))


@on_hopper
def test_three_consumers_and_a_shared_group():
    call = raw_call(1000, 1100, neighbourhood, dims=(64, 64), heads=(1, 1))
    run_both(call, forward_config(call.problem, consumers=3))
    call = raw_call(1000, 1100, dims=(64, 64), heads=(6, 1))
    for heads in (2, 6):
        run_both(call, backward=backward_config(call.problem)._replace(heads_per_job=heads))


@on_hopper
@pytest.mark.parametrize("dims", [(64, 64), (40, 16)], ids=str)
def test_short_lines(dims):
    def narrow(b, h, q, kv):
        """The first line is empty, and a few outgrow a round where the estimate does not look."""
        return (kv <= q - 70) & ((q - kv < 180) | (abs(q - 700) < 60))

    for q_len, kv_len, mask_mod in ((1001, 900, narrow), (333, 130, None), (65, 1, None)):
        call = raw_call(q_len, kv_len, mask_mod, dims=dims, heads=(6, 2), by_head=False)
        assert isinstance(hopper.forward(call.forward()).config, ShortConfig)
        run_both(call)
        run_both(call, short_config(call.problem)._replace(heads_per_job=3, query_stages=2))


@on_hopper
@pytest.mark.parametrize(("height", "width", "dim"), [(16, 128, 64), (15, 200, 128), (12, 256, 256)])
def test_patches_of_a_grid(height, width, dim):
    def near(b, h, q, kv):
        return (abs(q // width - kv // width) <= 3) & (abs(q % width - kv % width) <= 4)

    call = raw_call(height * width, height * width, near, dims=(dim, dim), heads=(2, 1))
    assert forward_config(call.problem).key_patches and backward_config(call.problem).key_patches
    run_both(call)


@on_hopper
def test_a_learned_bias_on_patches():
    def near(b, h, q, kv):
        return (abs(q // 128 - kv // 128) <= 3) & (abs(q % 128 - kv % 128) <= 3)

    def biased(score, b, h, q, kv):
        return score + table[h, (q // 128 - kv // 128 + 3).clamp(0, 6), (q % 128 - kv % 128 + 3).clamp(0, 6)]

    table = torch.randn(2, 7, 7, device="cuda", requires_grad=True)
    call = {"score_mod": biased, "block_mask": create_block_mask(near, None, None, 2048, 2048, "cuda")}
    inputs = HOPPER.qkv(2048, 2048, requires_grad=True)
    check_attention(HOPPER.compile(flex_attention)(*inputs, **call), *inputs, captures=[table], **call)


@on_hopper
def test_unlisted_blocks_may_hold_anything():
    def attend(query, key, value):
        out = HOPPER.compile(flex_attention)(query, key, value, block_mask=mask)
        return out, *torch.autograd.grad(out, (query, key, value), torch.ones_like(out))

    mask = create_block_mask(lambda b, h, q, kv: (kv < 200) & (q >= 128), None, None, 384, 512, "cuda")
    query, key, value = HOPPER.qkv(384, 512, requires_grad=True)
    spoilt = (tensor.index_fill(2, torch.arange(256, 512, device="cuda"), math.nan) for tensor in (key, value))
    torch.testing.assert_close(attend(query, *spoilt), attend(query, key, value), atol=0.02, rtol=0.02)


def score_mods():
    slopes, table, dense = (torch.randn(sizes, device="cuda") for sizes in ((2,), (2, 32), (333, 461)))
    lowest, fill = torch.finfo(torch.float32).min, torch.tensor(-1e9, device="cuda")
    buckets = torch.randint(0, 32, (461,), device="cuda")
    return {
        "linear": (lambda s, b, h, q, kv: s + slopes[h].abs() * (kv - q), []),
        "capped": (lambda s, b, h, q, kv: 3 * torch.tanh(s / 3), []),
        "relative": (lambda s, b, h, q, kv: 2 * s + table[h, (q - kv).clamp(-16, 15) + 16], [table]),
        "huge": (lambda s, b, h, q, kv: s + torch.where((kv > 300) | (q == 200), -1e30, dense[q, kv]), [dense]),
        "hidden": (lambda s, b, h, q, kv: s + torch.where(q - kv < 150, lowest / 64, table[h, 0]), []),
        "lowest": (lambda s, b, h, q, kv: s + torch.where(q % 7 == 0, lowest, 0.0), []),
        "lowest_relative": (lambda s, b, h, q, kv: s + torch.where(q - kv < 150, lowest, 0.0), []),
        "captured_fill": (lambda s, b, h, q, kv: torch.where(q % 7 == 0, fill, s), []),
        "checked": (lambda s, b, h, q, kv: s * slopes[h] + table[h, buckets[kv]], [slopes, table]),
    }


@on_hopper
@pytest.mark.parametrize(
    "name", ["linear", "capped", "relative", "huge", "hidden", "lowest", "lowest_relative", "captured_fill", "checked"]
)
def test_each_form_of_score_mod(name):
    score_mod, captures = score_mods()[name]
    for capture in captures:
        capture.requires_grad_()
    call = {"score_mod": score_mod, "block_mask": create_block_mask(window, 2, 2, 333, 461, "cuda")}
    inputs = HOPPER.qkv(333, 461, batch=2, requires_grad=True)
    # Beside a fill value, an fp32 log-sum-exp keeps nothing of the scores.
    with_lse = name not in ("huge", "hidden", "lowest", "lowest_relative", "captured_fill")
    out, aux = HOPPER.compile(flex_attention)(*inputs, **call, return_aux=AuxRequest(lse=with_lse))
    check_attention((out, aux.lse) if with_lse else out, *inputs, captures=captures, **call)
