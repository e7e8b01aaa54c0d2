"""The device planner's steps and bits, against the dense mask that they stand for."""

import pytest
import torch
from conftest import TRITON
from raw_calls import RawCall
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from flexind.fallbacks import BoundRecipe
from flexind.lowerings.device import describe_device
from flexind.templates.plan import Tiling, patches, plan
from flexind.templates.plan.estimate import Line, has_undecided_edge, short_span
from flexind.templates.plan.order import order_of

pytestmark = pytest.mark.any_torch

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


def opaque():
    """Only evaluation tells its tiles apart, and empty and full ones lie among the masked ones."""

    def keep(b, h, q, kv):
        return ((q ^ kv) & 128 > 0) & (((q + kv) & 256 > 0) | stripes(b, h, q, kv)) | ((q | kv) < 64)

    return create_block_mask(keep, 1, 1, Q_LEN, KV_LEN, "cpu", 256)


def dense(mask, h):
    q, kv = torch.arange(mask.shape[2])[:, None], torch.arange(mask.shape[3])
    keep = torch.zeros(mask.shape[2:], dtype=torch.bool)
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
        (opaque, Tiling(128, 64, holds_keys=True), 9),
        (opaque, Tiling(128, 128, holds_keys=False), 9),
        (opaque, Tiling(64, 64, holds_keys=False), 2),
        (hand_built, Tiling(192, 128, holds_keys=False), 2),
        (hand_built, Tiling(128, 128, holds_keys=True), 9),
    ],
)
def test_a_plan_holds_exactly_the_mask(make_mask, tiling, undecided, monkeypatch):
    mask = make_mask()
    query, key, value = TRITON.qkv(Q_LEN, KV_LEN)
    call = RawCall(describe_device(query.device), query, key, value, mask.to(query.device))
    monkeypatch.setattr("flexind.templates.plan.middle_line", lambda _: Line(0, undecided))
    check_plan(call, tiling, [dense(mask, h) for h in range(mask.shape[1])])


def in_patch_order(keep, cut):
    """The first axis, with rows of False beyond the grid."""
    y, x, inside = patches.cell.fn(cut, torch.arange(cut.length))
    return keep[torch.where(inside, y * cut.width + x, 0)] & inside[:, None]


def neighbourhood(width, reach):
    return lambda b, h, q, kv: (abs(q // width - kv // width) <= reach) & (abs(q % width - kv % width) <= reach)


@pytest.mark.parametrize(("holds_keys", "width", "edited"), [(False, 32, True), (True, 40, False)])
def test_patches_hold_exactly_the_mask(holds_keys, width, edited):
    length, tiling = 7 * width, Tiling(128, 64, holds_keys)
    mask = create_block_mask(neighbourhood(width, 2), 1, 1, length, length, "cpu")
    if edited:
        mask.kv_num_blocks[0, 0] = 1
        mask.full_kv_num_blocks[0, 0, 0], mask.full_kv_indices[0, 0, 0, 0] = 1, 1
    query, key, value = TRITON.qkv(length, length)
    call = RawCall(describe_device(query.device), query, key, value, mask.to(query.device))
    cuts = (patches.cut(7, width, 8, 16), patches.cut(7, width, 4, 16, 2, 2))[:: -1 if holds_keys else 1]
    expected = in_patch_order(in_patch_order(dense(mask, 0), cuts[0]).T, cuts[1]).T
    check_plan(call, tiling, [expected], cuts)


def problem_of(mask, length):
    tensor = torch.empty(1, 1, length, 64, device="meta")
    return RawCall(describe_device(torch.device("cpu")), tensor, tensor, tensor, mask=mask).problem


def test_patches_are_chosen_where_they_save_work():
    def chosen(mask):
        return patches.choose(problem_of(mask, 192 * 192), Tiling(128, 128, holds_keys=False))[1]

    assert chosen(neighbourhood(192, 4)) == patches.cut(192, 192, 8, 16, up=4, left=4)
    assert chosen(neighbourhood(192, 100)) is None
    assert chosen(lambda b, h, q, kv: neighbourhood(192, 4)(b, h, q, kv) | (q < 128)) is None
    assert chosen(lambda b, h, q, kv: neighbourhood(192, 4)(b, h, q, kv) & (kv < 30000)) is None
    assert chosen(lambda b, h, q, kv: (q // 192).eq(kv // 192)) is None


def test_long_masked_lines_at_the_edges_are_found():
    sinks = problem_of(lambda b, h, q, kv: (q >= kv) & ((q - kv < 1024) | (kv < 4)), 4096)
    assert has_undecided_edge(sinks, holds_keys=True) and not has_undecided_edge(sinks, holds_keys=False)
    assert has_undecided_edge(problem_of(None, 4000), holds_keys=True)
    assert not has_undecided_edge(problem_of(lambda b, h, q, kv: q >= kv, 4000), holds_keys=True)


def test_padding_does_not_reorder_a_batch_invariant_line(monkeypatch):
    def steps(kv_len):
        query, key, value = TRITON.qkv(128, kv_len)
        mask = lambda b, h, q, kv: ((kv ^ 1) < 300) & ((kv ^ q) % 7 > 0)  # noqa: E731
        call = RawCall(describe_device(query.device), query, key, value, mask=mask, batch_invariant=True)
        planned = plan(call.problem, Tiling(128, 128, holds_keys=False))
        run = BoundRecipe(planned.steps.recipe("plan", None), call.tensors)
        run()
        return run.tensors["plan_steps"][0, 0, :3].tolist()

    monkeypatch.setattr("flexind.templates.plan.middle_line", lambda _: Line(0, 9))
    assert steps(384) == steps(640) == [2, 1, 0]


def test_short_lines_are_short_throughout():
    assert short_span(problem_of(lambda b, h, q, kv: abs(q - kv) <= 64, 4000), 64, 3) == 3
    assert not short_span(problem_of(lambda b, h, q, kv: abs(q - kv) <= 65, 4000), 64, 3)
    assert not short_span(problem_of(lambda b, h, q, kv: (abs(q - kv) <= 9) | (q < 1), 4000), 64, 3)
    assert short_span(problem_of(None, 100), 64, 3) == 2


def check_plan(call, tiling, by_head, cuts=(None, None)):
    order = order_of(call.problem, *cuts, holds_keys=tiling.holds_keys)
    planned = plan(order.problem, tiling)
    run = BoundRecipe((order.steps + planned.steps).recipe("plan", tiling), call.tensors)
    run()

    records = run.tensors["plan_records"].view(-1, int(planned.lines), 4)
    for h, (ranked, expected) in enumerate(zip(records.tolist(), by_head, strict=True)):
        expected = expected.T if tiling.holds_keys else expected
        assert sorted(record[0] for record in ranked) == list(range(planned.lines))
        for line, masked, count, _ in ranked:
            keep, tiles = decode(run.tensors, tiling, h * len(ranked) + line, masked, count)
            rows = expected[line * tiling.held :][: tiling.held]
            assert torch.equal(keep[: len(rows), : rows.size(1)], rows)
            assert not keep[:, rows.size(1) :].any()
            assert not (tiling.holds_keys and keep[len(rows) :].any())
            assert all(tile.any() and not tile.all() for tile in tiles)
