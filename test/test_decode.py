"""The decoding template, on the GPU at hand or in Triton's interpreter."""

import dataclasses

import pytest
import torch
from conftest import TRITON
from raw_calls import RawCall
from torch.nn.attention.flex_attention import create_block_mask

from flexind.lowerings.device import describe_device
from flexind.templates import decode
from flexind.templates.decode import work
from flexind.templates.problem import Unsupported

pytestmark = pytest.mark.any_torch

# Few multiprocessors, so that short sequences are split as long ones are on a real device.
DEVICE = dataclasses.replace(describe_device(torch.device(TRITON.device, 0)), multiprocessors=8)


def ragged(b, h, q, kv):
    """The first sequence is empty."""
    return kv < 410 * b - 5 + q


def skewed(b, h, q, kv):
    return kv < 20 + b + (b + 4) % 7 // 6 * 100 * b


def by_head(b, h, q, kv):
    return kv < 100 + 250 * h


def step(query, key, value, mod=None, block=128, heads=None, device=DEVICE, **fields):
    sizes = (len(query), heads, query.size(2), key.size(2))
    raw = RawCall(device, query, key, value, mod and create_block_mask(mod, *sizes, TRITON.device, block), **fields)
    recipe = raw.run(decode.forward(raw.forward()))
    raw.check()
    names = (launch.kernel.name.removeprefix("flexind_") for launch in recipe.launches)
    return [name for name in names if name != "check"], raw.tensors


@pytest.mark.parametrize(("q_len", "heads", "kv_heads"), [(1, 7, 1), (3, 12, 2), (30, 3, 1), (1, 130, 1)])
def test_groups_and_queries(q_len, heads, kv_heads):
    launches, _ = step(*TRITON.qkv(q_len, 700, heads=heads, kv_heads=kv_heads, head_dim=24, dtype=torch.float16))
    assert launches == ["decode", "decode_merge"]


@pytest.mark.parametrize(("head_dim", "crews"), [(192, {32: 3, 2: 48, 1: 48}), (21, {32: 6, 2: 21, 1: 21})])
@pytest.mark.parametrize("lanes", [32, 2, 1], ids=["at_once", "in_narrow_cells", "in_turns"])
def test_many_jobs_are_merged_by_several_lanes(head_dim, crews, lanes):
    device = dataclasses.replace(DEVICE, multiprocessors=16, wave_size=lanes)
    raw = RawCall(device, *TRITON.qkv(1, 1100, heads=1, head_dim=head_dim))
    merge = raw.run(decode.forward(raw.forward())).launches[-1]
    assert (merge.kernel.name, merge.grid) == ("flexind_decode_merge", (crews[lanes],))
    raw.check()


def test_a_chunk_of_a_prompt_on_a_long_cache():
    launches, _ = step(*TRITON.qkv(70, 2048, heads=1), lambda b, h, q, kv: (kv <= q + 600) & (kv >= q))
    assert launches == ["decode", "decode_merge"]


def test_a_short_cache_takes_one_launch():
    assert step(*TRITON.qkv(1, 100))[0] == ["decode"]


@pytest.mark.parametrize("block", [128, 16, (2, 24)], ids=str)
def test_ragged_batch(block):
    launches, _ = step(*TRITON.qkv(3, 9000, batch=3, heads=2, kv_heads=1, head_dim=64), ragged, block)
    assert launches == ["decode", "decode_merge"]


@pytest.mark.parametrize(
    ("multiprocessors", "slack"), [(4, 0), (8, 0), (8, 2)], ids=["more_lines_than_shares", "fewer", "with_slack"]
)
def test_long_sequences_among_many_short_ones(monkeypatch, multiprocessors, slack):
    """The long ones lie in different runs of the lines that a program measures at once."""
    monkeypatch.setattr(work, "_slack_steps", lambda *_: slack)
    monkeypatch.setattr(work, "_MOST_LINES_AT_ONCE", 4)
    query, key, value = TRITON.qkv(1, 9000, heads=2, kv_heads=1, head_dim=64)
    inputs = TRITON.randn(10, *query.shape[1:]), key, value
    device = dataclasses.replace(DEVICE, multiprocessors=multiprocessors)
    assert step(*inputs, skewed, device=device)[0] == ["decode", "decode_merge"]


def test_heads_that_would_not_fill_the_device_are_dealt_into_several_lines():
    """Six programs for each share would leave four of the sixteen idle."""
    inputs = TRITON.qkv(1, 9000, batch=2, heads=6, head_dim=64)
    raw = RawCall(DEVICE, *inputs, create_block_mask(ragged, 2, None, 1, 9000, TRITON.device))
    assert raw.run(decode.forward(raw.forward())).launches[0].grid == (15,)
    raw.check()


def test_results_repeat_bit_for_bit():
    inputs = TRITON.qkv(1, 9000, batch=2, heads=1, head_dim=64)
    (launches, first), (_, second) = (step(*inputs, ragged) for _ in range(2))
    assert launches == ["decode", "decode_merge"]
    assert torch.equal(first["out"], second["out"])


def test_keys_past_the_end_of_a_sequence_are_not_read():
    query, key, value = TRITON.qkv(2, 128, batch=2, heads=1)
    mask = create_block_mask(lambda b, h, q, kv: kv < 30 + 20 * b + q, 2, None, 2, 128, TRITON.device)
    raw = RawCall(DEVICE, query, key, value, mask)
    raw.tensors["value"] = value.clone()
    raw.tensors["value"][0, :, 31:] = raw.tensors["value"][1, :, 51:] = torch.nan
    raw.run(decode.forward(raw.forward()))
    raw.check()


def test_lists_that_differ_by_head():
    launches, _ = step(*TRITON.qkv(1, 900, batch=2, heads=4, kv_heads=2), by_head, heads=4)
    assert launches[0] == "decode_lists"


def test_fp8_cache():
    query, key, value = TRITON.qkv(1, 600, heads=4, kv_heads=1, dtype=torch.bfloat16)
    step(query, key.to(torch.float8_e4m3fn), value.to(torch.float8_e4m3fn))


@pytest.mark.parametrize("mod", [None, lambda b, h, q, kv: kv < 2300 - 900 * b], ids=["dense", "ragged"])
def test_batch_invariance(mod):
    inputs = TRITON.qkv(1, 2400, batch=3, heads=2, kv_heads=1)
    _, together = step(*inputs, mod, batch_invariant=True)
    _, alone = step(*(tensor[:1] for tensor in inputs), mod, batch_invariant=True)
    assert torch.equal(together["out"][:1], alone["out"])
    assert torch.equal(together["lse"][:1], alone["lse"])


def test_many_queries_are_refused():
    with pytest.raises(Unsupported, match="at most 64 queries"):
        step(*TRITON.qkv(65, 300))


def test_a_mask_without_lists():
    raw = RawCall(DEVICE, *TRITON.qkv(1, 400, batch=2, heads=2, kv_heads=1), mask=lambda b, h, q, kv: kv < 99 * (b + h))
    raw.run(decode.forward(raw.forward()))
    raw.check()
