"""The CPU kernels, called directly. Sizes and strides are not compiled in, so most cases share their kernels."""

import contextlib
import math
from dataclasses import replace

import pytest
import torch
from oracle import Call
from raw_calls import RawCall
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from flexind.templates import cpu
from flexind.templates.device import Device, Vendor
from flexind.templates.mods.build import apply, argument, load
from flexind.templates.mods.program import INDICES, Mod, Scatter

DEVICE = Device(Vendor.CPU, "cpu")
B, H, Q, KV = map(argument, INDICES)
SCORE, GRAD = (argument(name, torch.float32) for name in ("score", "grad"))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def band(b, h, q, kv):
    return (q + 40 >= kv) & (q - kv < 150)


def qkv(q_len, kv_len, batch=2, heads=4, kv_heads=2, dims=(16, 16), dtype=torch.float32):
    sizes = (q_len, heads, dims[0]), (kv_len, kv_heads, dims[0]), (kv_len, kv_heads, dims[1])
    return [torch.randn(batch, *size).to(dtype).transpose(1, 2) for size in sizes]


def masked(tensors, mask_mod=band, block_size=128, heads=None, **fields):
    query, key, _ = tensors
    block_mask = create_block_mask(mask_mod, None, heads, query.size(2), key.size(2), "cpu", block_size)
    return RawCall(DEVICE, *tensors, block_mask, **fields)


def run(raw, score_grad=None, *, backward=True):
    raw.run(cpu.forward(raw.forward()))
    if backward:
        raw.run(cpu.backward(raw.backward(score_grad)))
    return raw


def describe_for_oracle(raw, **fields):
    raw.call = Call(**vars(raw.call) | fields)


def results(raw):
    return [tensor for name, tensor in raw.tensors.items() if name == "out" or name.startswith("grad_")]


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("q_len", "kv_len"), [(5, 1), (17, 31), (128, 128), (129, 257), (500, 100), (333, 700)])
@pytest.mark.parametrize("block_size", [(5, 7), (48, 16), 128, (512, 320)], ids=str)
def test_lengths_and_block_sizes(q_len, kv_len, block_size):
    run(masked(qkv(q_len, kv_len), block_size=block_size)).check()


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (7, 1), (150, 1)])
@pytest.mark.parametrize("lists_vary", [False, True])
def test_groups(heads, kv_heads, lists_vary):
    tensors = qkv(50, 150, 1, heads, kv_heads)
    run(masked(tensors, heads=heads if lists_vary else None)).check()


@pytest.mark.parametrize("count", [1, 2, 3, 7, 64])
@pytest.mark.parametrize(("q_len", "kv_len", "heads"), [(600, 600, 1), (20, 2000, 1), (900, 77, 3)])
def test_any_number_of_threads_is_right_and_repeats(count, q_len, kv_len, heads):
    tensors = qkv(q_len, kv_len, 1, heads, heads)
    calls = []
    with threads(count):
        for _ in range(2):
            torch.manual_seed(1)
            calls.append(run(RawCall(DEVICE, *tensors)))
    calls[0].check()
    assert all(map(torch.equal, *map(results, calls)))


def test_threads_take_turns_on_the_gradients_of_a_long_head():
    with threads(3):
        raw = run(RawCall(DEVICE, *qkv(70, 70_000, 1, 1, 1)))
    raw.check()


def test_a_batch_invariant_row_ignores_the_rest_of_its_batch():
    tensors = qkv(9, 3000, batch=9)
    outputs = []
    for batch in (1, 9):
        raw = RawCall(DEVICE, *(tensor[:batch] for tensor in tensors), batch_invariant=True)
        outputs.append(run(raw, backward=False).tensors["out"][0])
    assert torch.equal(*outputs)


DTYPES_AND_DIMS = [
    (torch.bfloat16, (72, 41)),
    (torch.float64, (1, 19)),
    slow(torch.float16, (3, 64)),
    slow(torch.float32, (512, 511)),
    *(slow(torch.bfloat16, dims) for dims in [(1, 1), (33, 16), (64, 64), (192, 128), (512, 512)]),
]


@pytest.mark.parametrize(("dtype", "dims"), DTYPES_AND_DIMS, ids=str)
def test_dtypes_and_head_dims(dtype, dims):
    for q_len, kv_len, block_size in [(300, 333, 128), (33, 200, (16, 7))]:
        for scale in (None, -0.2, 0.0):
            run(masked(qkv(q_len, kv_len, dims=dims, dtype=dtype), block_size=block_size, scale=scale)).check()


@pytest.mark.parametrize("q_len", [1, slow(70)])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, slow(torch.float8_e5m2), slow(torch.bfloat16)], ids=str)
def test_strided_head_dim_and_narrow_keys(q_len, dtype):
    query, key, value = qkv(q_len, 300, dims=(40, 40), dtype=torch.bfloat16)
    raw = RawCall(DEVICE, query[..., ::2], key.to(dtype)[..., 1::2], value.to(dtype))
    run(raw, backward=False).check()


@pytest.mark.parametrize(
    ("q_len", "group", "dims", "dtype"),
    [
        (1, 1, (16, 16), torch.float32),
        (1, 7, (128, 72), torch.bfloat16),
        slow(2, 2, (5, 3), torch.float16),
        slow(3, 1, (64, 130), torch.float64),
        slow(1, 2, (512, 512), torch.float32),
    ],
    ids=str,
)
def test_decoding_from_shuffled_pages(q_len, group, dims, dtype):
    pages, page = 90, 16
    query = qkv(q_len, 1, 3, 2 * group, dims=dims, dtype=dtype)[0]
    _, key, value = qkv(1, pages * page, 1, dims=dims, dtype=dtype)
    indices = torch.randperm(pages, dtype=torch.int32).view(3, 1, 1, -1)
    counts = torch.tensor([30, 0, 7], dtype=torch.int32).view(3, 1, 1)
    lists = counts, torch.cat([indices] * 3, dim=3)
    block_mask = BlockMask.from_kv_blocks(
        *lists, BLOCK_SIZE=(128, page), mask_mod=lambda b, h, q, kv: kv % 5 > q, seq_lengths=(q_len, pages * page)
    )
    for count in (1, 8):
        raw = RawCall(DEVICE, query, key.clone(), value.clone(), block_mask)
        describe_for_oracle(raw, key=key, value=value)
        raw.tensors["key"][0, :, ::5] = raw.tensors["value"][0, :, ::5] = math.nan
        with threads(count):
            assert raw.run(cpu.forward(raw.forward())).config.decode_rows == q_len * group
        raw.check()


def with_holes(b, h, q, kv):
    return (kv < 301) & (kv % 7 > 0) & (q < 250)


@pytest.mark.parametrize(
    ("q_len", "kv_len", "mask_mod", "dtype"),
    [
        (60, 400, band, torch.float32),
        (400, 60, band, torch.float32),
        slow(300, 400, with_holes, torch.float32),
        slow(300, 400, with_holes, torch.bfloat16),
    ],
)
def test_nan_in_masked_rows_and_keys_stays_there(q_len, kv_len, mask_mod, dtype):
    clean = qkv(q_len, kv_len, dtype=dtype)
    kept = mask_mod(0, 0, torch.arange(q_len)[:, None], torch.arange(kv_len))
    used = kept.any(1), kept.any(0), kept.any(0)
    dirty = [tensor.where(rows[:, None], math.nan) for tensor, rows in zip(clean, used, strict=True)]
    calls = []
    for tensors in (clean, dirty):
        torch.manual_seed(1)
        calls.append(run(masked(tensors, mask_mod)))
    calls[0].check()
    assert all(map(torch.equal, *map(results, calls)))


def test_nan_in_a_key_reaches_the_rows_that_attend_to_it():
    tensors = qkv(300, 300)
    tensors[1][:, :, 100, 3] = math.nan
    poisoned = run(masked(tensors), backward=False).tensors["out"].isnan()
    assert torch.equal(poisoned, band(0, 0, torch.arange(300), 100)[:, None].expand_as(poisoned))


def test_a_mask_with_no_block_lists():
    """Bounds decide some chunks, and the first head that evaluates one tells the others."""
    q_len, kv_len = 400, 650
    allowed = torch.rand(2, q_len, kv_len) < 0.5
    allowed[0, :200, 128:384], allowed[1, 100:, :256], allowed[:, 7] = True, False, False
    raw = RawCall(DEVICE, *qkv(q_len, kv_len, heads=6, kv_heads=3))
    mask = load(raw.describe("allowed", allowed), [B, Q, KV]) & (KV <= Q + 200)
    raw.problem = replace(raw.problem, mask_mod=Mod(mask.node))
    describe_for_oracle(raw, mask_mod=lambda b, h, q, kv: allowed[b, q, kv] & (kv <= q + 200))
    run(raw).check()


@pytest.mark.slow
def test_bounds_cover_every_head_of_a_tile():
    def mask_mod(b, h, q, kv):
        return kv <= q + 150 * h

    raw = RawCall(DEVICE, *qkv(200, 700, heads=6), mask_mod=Mod(mask_mod(B, H, Q, KV).node))
    describe_for_oracle(raw, mask_mod=mask_mod)
    run(raw, backward=False).check()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("kv_indices", 3, "block index out of bounds"),
        ("kv_indices", -1, "block index out of bounds"),
        ("kv_counts", 4, "block count"),
        ("full_kv_counts", -1, "block count"),
    ],
)
def test_bad_block_lists_are_errors(name, value, message):
    raw = run(masked(qkv(300, 300)))
    raw.tensors[name][0, 0, 1] = value
    for template, call in [(cpu.backward, raw.backward), (cpu.forward, raw.forward)]:
        with pytest.raises(RuntimeError, match=message):
            raw.run(template(call()))


def with_bias(raw, bias, indices, **fields):
    """Adds `bias[indices]` to the scores, and returns the gradient of that mod."""
    score_mod = Mod((SCORE + load(raw.describe("bias", bias), indices)).node)
    raw.problem = replace(raw.problem, score_mod=score_mod, **fields)
    target = raw.describe("grad_bias", torch.zeros_like(bias))
    return Mod(GRAD.node, scatters=(Scatter(target, tuple(index.node for index in indices), GRAD.node),))


@pytest.mark.parametrize(
    ("batch", "length", "deterministic"),
    [(2, 60, True), (1, 400, True), (2, 400, True), slow(2, 400, False)],
    ids=["summed by each thread", "exclusive", "one thread", "atomic"],
)
def test_gradient_of_a_bias(batch, length, deterministic):
    tensors, bias = qkv(length, length, batch), torch.randn(4, length, length)
    calls = []
    for _ in range(2):
        torch.manual_seed(1)
        raw = masked(tensors)
        with threads(5):
            calls.append(run(raw, with_bias(raw, bias, [H, Q, KV], deterministic=deterministic)))
    assert not deterministic or all(map(torch.equal, *map(results, calls)))

    query, key, value, exact = (tensor.double().requires_grad_() for tensor in (*tensors, bias))
    scores = query @ key.repeat_interleave(2, 1).mT / 4 + exact
    scores = scores.masked_fill(~band(0, 0, torch.arange(length)[:, None], torch.arange(length)), -math.inf)
    outputs = scores.softmax(-1) @ value.repeat_interleave(2, 1), scores.logsumexp(-1) / math.log(2)
    torch.autograd.backward(outputs, [raw.tensors[name].double() for name in ("grad_out", "grad_lse")])
    torch.testing.assert_close(raw.tensors["grad_bias"], exact.grad.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("filler", [-1e9, torch.finfo(torch.float32).min])
def test_rows_that_an_additive_mask_fills_attend_evenly(filler):
    raw, bias = masked(qkv(40, 41, heads=2)), torch.zeros(2, 40, 41)
    bias[:, :9] = filler
    score_grad = with_bias(raw, bias, [H, Q, KV], deterministic=True)
    call = run(raw, backward=False).backward(score_grad)
    got = raw.tensors
    got["grad_out"][:, :, 9:] = 0
    raw.run(cpu.backward(call))
    torch.testing.assert_close(got["out"][:, :, :9], got["value"].mean(2, keepdim=True).expand(-1, -1, 9, -1))
    torch.testing.assert_close(got["grad_value"], (got["grad_out"].sum(2, keepdim=True) / 41).expand(-1, -1, 41, -1))


@pytest.mark.parametrize("q_len", [slow(1), 40])
def test_only_faults_that_count_are_errors(q_len):
    """A score_mod's count on unmasked scores, and a mask_mod's on all keys but the padding."""

    def attend(score_faults_from, mask_faults_from):
        raw = masked(qkv(q_len, 77), lambda b, h, q, kv: kv < 50)
        limits = raw.describe("limits", torch.tensor([score_faults_from, mask_faults_from], dtype=torch.int32))
        in_score, in_mask = ((load(limits, [B * 0 + place]) <= KV).node for place in range(2))
        mods = {"score_mod": Mod(SCORE.node, in_score), "mask_mod": replace(raw.problem.mask_mod, fault=in_mask)}
        raw.problem = replace(raw.problem, **mods)
        return run(raw, backward=False)

    attend(50, 77).check()
    with pytest.raises(RuntimeError, match="score_mod indexes a captured tensor"):
        attend(49, 77)
    with pytest.raises(RuntimeError, match="mask_mod indexes a captured tensor"):
        attend(50, 76)


def test_a_mod_that_is_singular_at_zero_leaks_nothing_from_padding_rows():
    root = apply("sqrt", abs(SCORE))
    raw = RawCall(DEVICE, *qkv(5, 21), score_mod=Mod((root + 0 / root).node))
    describe_for_oracle(raw, score_mod=lambda score, b, h, q, kv: score.abs().sqrt())
    run(raw, Mod((GRAD * root / (2 * SCORE)).node)).check()
