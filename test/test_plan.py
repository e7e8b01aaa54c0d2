"""The device planner's steps and bits, against the dense mask that they stand for."""

import pytest
import torch
from conftest import TRITON
from raw_calls import RawCall
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from flexind.fallbacks import BoundRecipe
from flexind.lowerings.device import describe_device
from flexind.templates.launch import Recipe
from flexind.templates.plan import Tiling, plan
from flexind.templates.plan.estimate import Line

Q_LEN, KV_LEN = 300, 333


def window(b, h, q, kv):
    return (kv <= q + 140 * h) & (q - kv < 200) & (q > 5)


def stripes(b, h, q, kv):
    return (q + kv) % 3 < 1


def hand_built():
    """Out of order, with a full block that the mask_mod would mask and a line with no block."""
    lists = ([2, 0, 1], [[2, 0], [0, 0], [1, 0]], [1, 0, 0], [[1, 0], [0, 0], [0, 0]])
    counts, indices, full_counts, full_indices = (torch.tensor(x, dtype=torch.int32)[None, None] for x in lists)
    indices, full_indices = (torch.nn.functional.pad(x, (0, 1)) for x in (indices, full_indices))
    lengths = (Q_LEN, KV_LEN)
    return BlockMask.from_kv_blocks(counts, indices, full_counts, full_indices, mask_mod=stripes, seq_lengths=lengths)


def from_mod(block_size=128):
    return create_block_mask(window, 1, 2, Q_LEN, KV_LEN, "cpu", block_size)


def dense(mask, h):
    q, kv = torch.arange(Q_LEN)[:, None], torch.arange(KV_LEN)
    keep = torch.zeros(Q_LEN, KV_LEN, dtype=torch.bool)
    lists = [(mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices)]
    for (counts, indices), kept in zip(lists, (mask.mask_mod(0, h, q, kv), True), strict=True):
        for line, count in enumerate(counts[0, h]):
            listed = torch.isin(kv // mask.BLOCK_SIZE[1], indices[0, h, line, :count])
            keep |= (q // mask.BLOCK_SIZE[0] == line) & listed & kept
    return keep


def decode(tensors, tiling, plan_line, masked, count):
    """The mask of one line, and the masked tiles in it."""
    steps, words = tensors["plan_steps"][plan_line].cpu(), tensors["plan_words"][plan_line].cpu()
    keep = torch.zeros(tiling.held, steps.size(1), tiling.stepped, dtype=torch.bool)
    keep[:, steps[1, : count - masked]] = True
    column = torch.arange(tiling.stepped)
    tiles = (words[:masked, :, column // 2 % 4] >> (column // 8 * 2 + column % 2) & 1).bool()
    keep[:, steps[0, :masked]] = tiles.transpose(0, 1)
    return keep.flatten(1), tiles


@pytest.mark.parametrize(
    ("make_mask", "tiling", "undecided"),
    [
        (from_mod, Tiling(128, 128, holds_keys=False), 2),
        (from_mod, Tiling(128, 64, holds_keys=True), 9),
        (lambda: from_mod((32, 64)), Tiling(192, 64, holds_keys=False), 2),
        (hand_built, Tiling(192, 128, holds_keys=False), 2),
        (hand_built, Tiling(128, 128, holds_keys=True), 9),
    ],
)
def test_a_plan_holds_exactly_the_mask(make_mask, tiling, undecided, monkeypatch):
    mask = make_mask()
    query, key, value = TRITON.qkv(Q_LEN, KV_LEN)
    call = RawCall(describe_device(query.device), query, key, value, mask.to(query.device))
    monkeypatch.setattr("flexind.templates.plan.middle_line", lambda _: Line(0, undecided))
    planned = plan(call.problem, tiling)
    run = BoundRecipe(Recipe("plan", tiling, planned.launches, planned.scratch), call.tensors)
    run()

    records = run.tensors["plan_records"].view(-1, int(planned.lines), 4)
    assert len(records) == mask.shape[1]
    for h, ranked in enumerate(records.tolist()):
        expected = dense(mask, h).T if tiling.holds_keys else dense(mask, h)
        assert sorted(record[0] for record in ranked) == list(range(planned.lines))
        for line, masked, count, _ in ranked:
            keep, tiles = decode(run.tensors, tiling, h * len(ranked) + line, masked, count)
            rows = expected[line * tiling.held :][: tiling.held]
            assert torch.equal(keep[: len(rows), : rows.size(1)], rows)
            assert not keep[:, rows.size(1) :].any()
            assert not (tiling.holds_keys and keep[len(rows) :].any())
            assert all(tile.any() and not tile.all() for tile in tiles)
