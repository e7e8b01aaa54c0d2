"""The portable template's kernels, on the GPU at hand or in Triton's interpreter."""

import dataclasses

import pytest
import torch
from conftest import GPU, TRITON
from raw_calls import RawCall
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from flexind.lowerings.device import describe_device
from flexind.templates import portable
from flexind.templates.device import Device, Vendor
from flexind.templates.portable.config import BackwardConfig, Shape, Tiling, defers_loads, forward_config

DEVICE = describe_device(torch.device(TRITON.device, 0))


def causal(b, h, q, kv):
    return q >= kv


def band_by_head(b, h, q, kv):
    """Leaves the first rows of later heads with no keys."""
    return (q - 7 * h >= kv) & (q - kv < 60 + 9 * b)


def mask_of(mod, q_len, kv_len, block=64, batch=None, heads=None):
    return create_block_mask(mod, batch, heads, q_len, kv_len, TRITON.device, block)


def train(query, key, value, block_mask=None, tiling=None, **fields):
    raw = RawCall(DEVICE, query, key, value, block_mask, **fields)
    raw.run(portable.forward(raw.forward(), tiling))
    recipe = raw.run(portable.backward(raw.backward(), tiling and BackwardConfig(tiling, tiling, None)))
    raw.check()
    return recipe


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_dtypes(dtype):
    train(*TRITON.qkv(100, 130, heads=2, kv_heads=1, dtype=dtype), mask_of(causal, 100, 130))


@pytest.mark.parametrize(("qk_dim", "v_dim"), [(1, 3), (72, 40), (192, 128), (512, 300)])
def test_head_dims(qk_dim, v_dim):
    query, key, _ = TRITON.qkv(70, heads=1, head_dim=qk_dim, dtype=torch.float16)
    recipe = train(query, key, TRITON.randn(1, 1, 70, v_dim, dtype=torch.float16))
    if qk_dim + v_dim != 320:  # Only sm_90 holds both gradients of these.
        assert (recipe.config.value is not None) == (qk_dim + v_dim > 256)


@pytest.mark.parametrize("block", [(16, 16), (40, 1), (128, 32), (50, 27), (3, 100), (2048, 1500)], ids=str)
def test_block_sizes(block):
    length = 20 if min(block) <= 3 else 130
    train(*TRITON.qkv(length, 110, heads=1), mask_of(causal, length, 110, block))


def test_lists_that_differ_by_batch_and_head():
    train(*TRITON.qkv(90, batch=2, heads=3, kv_heads=1), mask_of(band_by_head, 90, 90, 32, batch=2, heads=3))


def hand_built(partial, full, dtype=torch.int32):
    """For 96 positions in blocks of 32. A line is its count, and then its entries."""
    lists = (torch.tensor(lines, device=TRITON.device, dtype=dtype)[None, None] for lines in (partial, full))
    (counts, indices), (full_counts, full_indices) = ((lines[..., 0], lines[..., 1:]) for lines in lists)
    return counts, indices, full_counts, full_indices


def test_unordered_lists_are_binding():
    lists = hand_built([[1, 0, 2, 1], [0, 0, 1, 2], [2, 2, 0, 1]], [[1, 2, 0, 1], [0, 0, 1, 2], [1, 1, 0, 2]])
    train(*TRITON.qkv(90), BlockMask.from_kv_blocks(*lists, 32, causal, seq_lengths=(90, 90)))


@pytest.mark.skipif(GPU is not None, reason="a device assertion ends the process")
@pytest.mark.parametrize("line", [[1, 3], [1, -1], [1, 2**32], [2, 0], [-1, 0]], ids=str)
def test_bad_lists_are_errors(line):
    mask = mask_of(causal, 96, 96, 32)
    lists = hand_built([[1, 0], line, [1, 2]], [[0, 9]] * 3, torch.int64)
    mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices = lists
    raw = RawCall(DEVICE, *TRITON.qkv(96, heads=1), mask)
    with pytest.raises(Exception, match="block index or count"):
        raw.run(portable.forward(raw.forward()))


@pytest.mark.parametrize("scale", [-0.3, 0.0])
def test_scales_that_cannot_be_folded(scale):
    train(*TRITON.qkv(40, heads=1), mask_of(causal, 40, 40), scale=scale)


def test_strided_and_unaligned_inputs():
    query = TRITON.randn(1, 70, 2, 17)[..., 1:].transpose(1, 2)
    key = TRITON.randn(1, 2, 16, 50).mT
    train(query, key, TRITON.randn(1, 1, 50, 32)[..., ::2].expand(1, 2, 50, 16))


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
)
def test_every_fp8_value_is_read_exactly(dtype):
    value = torch.arange(256, device=TRITON.device).to(torch.uint8).view(dtype).view(1, 1, 1, 256)
    raw = RawCall(DEVICE, TRITON.randn(1, 1, 1, 16), TRITON.randn(1, 1, 1, 16, dtype=dtype), value, scale=0.0)
    raw.run(portable.forward(raw.forward()))
    torch.testing.assert_close(raw.tensors["out"], value.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("access", ["descriptors", "tensor_maps"])
def test_descriptors(access):
    if GPU is not None and access != forward_config(DEVICE, Shape(64, 64, 2, True)).access:
        pytest.skip("this GPU has no such descriptors")
    inputs = TRITON.qkv(100, batch=2, heads=2, kv_heads=1, head_dim=72, dtype=torch.float16)
    train(*inputs, mask_of(causal, 100, 100), Tiling(64, 64, 4, 2, access))


def test_offsets_past_32_bits():
    """The pages between the rows are never touched, so on a CPU they take no memory."""
    storage = torch.empty(2**31 + 2**28, dtype=torch.float16, device=TRITON.device)
    key = storage.as_strided((1, 1, 18, 16), (0, 0, 2**27, 1)).copy_(TRITON.randn(18, 16))
    train(TRITON.randn(1, 1, 20, 16, dtype=torch.float16), key, key)


def test_rows_too_wide_for_shared_memory():
    device = dataclasses.replace(DEVICE, shared_bytes=16 << 10)
    raw = RawCall(device, *TRITON.qkv(20, heads=1, head_dim=150))
    assert defers_loads(device, Shape.of(raw.problem))
    raw.run(portable.forward(raw.forward()))
    raw.run(portable.backward(raw.backward()))
    raw.check()


def test_a_mask_without_lists_skips_its_empty_tiles():
    """A tile that was computed and masked would multiply the NaN by zero."""
    query, key, value = TRITON.qkv(100, 300, heads=1)
    raw = RawCall(DEVICE, query, key, value, mask=causal)
    raw.tensors["value"] = value.index_fill(2, torch.arange(128, 300, device=TRITON.device), torch.nan)
    raw.run(portable.forward(raw.forward()))
    raw.run(portable.backward(raw.backward()))
    raw.check()


@pytest.mark.skipif(GPU not in (None, "xpu"), reason="only Intel's GPUs and the interpreter run these kernels")
@pytest.mark.parametrize("strided", [False, True])
def test_intel_uses_descriptors_unless_rows_are_strided(strided):
    query, key, value = TRITON.qkv(40, heads=1, dtype=torch.float16)
    intel = Device(Vendor.INTEL, "pvc", 64, 128 << 10, 16)
    raw = RawCall(intel, query, key.mT.contiguous().mT if strided else key, value, mask_of(causal, 40, 40))
    launches = raw.run(portable.forward(raw.forward())).launches + raw.run(portable.backward(raw.backward())).launches
    assert {"'descriptors'" in launch.kernel.source for launch in launches} == {not strided}
    raw.check()
