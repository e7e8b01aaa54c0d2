"""flexind.create_block_mask returns what torch's does."""

import inspect

import pytest
import torch
from conftest import CPU, GPU, TRITON
from oracle import check_attention
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

import flexind


def assert_same(ours, theirs):
    assert (ours.seq_lengths, ours.BLOCK_SIZE) == (theirs.seq_lengths, theirs.BLOCK_SIZE)
    for name in BlockMask._TENSOR_ATTRS:
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), rtol=0, atol=0, check_stride=False)


def causal(b, h, q, kv):
    return q >= kv


def documents(batch, length, device, mean=20):
    return (torch.rand(batch, length) < 1 / mean).cumsum(1).to(device)


def within(ids, holes):
    """Has a part for each way of deciding a block: arithmetic, summaries, and looking at every score."""

    def same_document(b, h, q, kv):
        return (ids[b, q] == ids[b, kv]) | (kv < 9 * h)

    return and_masks(causal, same_document, lambda b, h, q, kv: (q < 64) | (holes[(q - kv) % 100] > 0.05))


def test_the_signature_extends_that_of_torch():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (flexind.create_block_mask, create_block_mask))
    assert [(p.name, p.default) for p in ours][: len(theirs)] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize(
    ("shape", "block"),
    [((2, 3, 300, 200), 16), ((None, None, 1, 1), 128), ((2, 2, 1500, 1100), (96, 7)), ((1, 1, 2000, 70), 2048)],
)
def test_eager(native, shape, block):
    mask = within(documents(2, 2000, native.device), torch.rand(100, device=native.device))
    arguments = (mask, *shape, native.device, block)
    assert_same(flexind.create_block_mask(*arguments), create_block_mask(*arguments))


def test_a_few_queries_in_a_larger_block():
    mask = within(documents(2, 100, TRITON.device), torch.rand(100, device=TRITON.device))

    def build(create):
        return create(mask, 2, 3, 41, 70, TRITON.device, (128, 8))

    assert_same(TRITON.compile(build)(flexind.create_block_mask), build(create_block_mask))


@pytest.mark.any_torch
def test_compiled_once_for_all_lengths(target):
    def build(create, ids, holes, q_len):
        return create(within(ids, holes), ids.shape[0], 2, q_len, ids.shape[1], ids.device, (24, 16))

    compiled, holes = target.compile(build, dynamic=True), torch.rand(100, device=target.device)
    for run, (batch, q_len, kv_len) in enumerate([(2, 50, 70), (3, 25, 27), (2, 96, 96), (2, 27, 600)]):
        arguments = (documents(batch, kv_len, target.device, 40), holes, q_len)
        with torch.compiler.set_stance("fail_on_recompile" if run else "default"):
            assert_same(compiled(flexind.create_block_mask, *arguments), build(create_block_mask, *arguments))


def test_bounds_of_a_negated_load():
    def build(create, times):
        return create(lambda b, h, q, kv: -times[q] <= times[kv], None, None, 600, 600, times.device)

    times = (torch.arange(-300, 300) + torch.randint(-40, 40, (600,))).to(TRITON.device, torch.int32)
    assert_same(TRITON.compile(build)(flexind.create_block_mask, times), build(create_block_mask, times))


def test_an_index_out_of_range_is_an_error():
    def build(ids):
        return flexind.create_block_mask(lambda b, h, q, kv: ids[q] == ids[kv], None, None, 300, 300, "cpu")

    with pytest.raises(RuntimeError, match="out of bounds"):
        CPU.compile(build)(torch.zeros(299, dtype=torch.int64))


def test_a_long_sequence_takes_no_quadratic_time(native):
    length, ids = 2**17, documents(1, 2**17, native.device, 150)[0]

    def mask(b, h, q, kv):
        return (ids[q] == ids[kv]) & (q >= kv)

    with flexind.config.patch(strict=True):
        ours = flexind.create_block_mask(mask, None, None, length, length, native.device)
    start = length - 256
    last_rows = create_block_mask(lambda b, h, q, kv: mask(b, h, q + start, kv), 1, 1, 256, length, native.device)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(ours, name)[:, :, -2:], getattr(last_rows, name))


def test_eager_holds_no_dense_mask():
    class Largest(TorchDispatchMode):
        numel = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.numel = max(self.numel, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Largest() as largest:
        mask = flexind.create_block_mask(causal, None, None, 8192, 8192, "cpu")
    assert mask.full_kv_num_blocks.flatten().tolist() == list(range(64))
    assert largest.numel <= 2**20


def test_built_in_a_graph_that_trains():
    def attend(q, k, v, starts):
        ids = starts.cumsum(0)
        mask = flexind.create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, 200, 200, q.device)
        return flex_attention(q, k, v, block_mask=mask)

    q, k, v = TRITON.qkv(200, heads=1, requires_grad=True)
    starts = (torch.arange(200, device=TRITON.device) % 140 == 0).long()
    ids = starts.cumsum(0)
    check_attention(TRITON.compile(attend)(q, k, v, starts), q, k, v, mask_mod=lambda b, h, i, j: ids[i] == ids[j])


@pytest.mark.slow
def test_one_package_is_right_from_2_to_2048(native, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            mask = flexind.create_block_mask(causal, None, None, q.shape[2], k.shape[2], q.device)
            return flex_attention(q, k, v, block_mask=mask)

    length = {2: torch.export.Dim("L", min=2, max=2048)}
    with flexind.config.patch(strict=True):
        path = flexind.aot_compile(
            Model(), tuple(native.qkv(300)), dynamic_shapes=[length] * 3, package_path=str(tmp_path / "model.pt2")
        )
    package = torch._inductor.aoti_load_package(path)
    for size in (2, 127, 128, 129, 300, 2048):
        q, k, v = native.qkv(size)
        check_attention(package(q, k, v), q, k, v, mask_mod=causal)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_under_other_backends(backend):
    arguments = (within(documents(2, 100, "cpu"), torch.rand(100)), 2, 2, 100, 90, "cpu", (128, 16))
    compiled = torch.compile(flexind.create_block_mask, backend=backend, fullgraph=True, dynamic=True)
    assert_same(compiled(*arguments), create_block_mask(*arguments))


def test_a_mask_that_dynamo_cannot_trace():
    def mask(b, h, q, kv):
        torch._dynamo.graph_break()
        return q >= kv

    assert_same(
        flexind.create_block_mask(mask, 1, 1, 300, 300, "cpu", _compile=True),
        create_block_mask(mask, 1, 1, 300, 300, "cpu"),
    )


@pytest.mark.skipif("dq_kv_order" not in inspect.signature(create_block_mask).parameters, reason="needs a newer torch")
@pytest.mark.parametrize("options", [{"separate_full_blocks": False}, {"compute_dq_write_order": True}])
def test_later_options_of_torch(options):
    arguments = (causal, 1, 1, 400, 400, "cpu")
    assert_same(flexind.create_block_mask(*arguments, **options), create_block_mask(*arguments, **options))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((lambda score, b, h, q, kv: score, 1, 1, 8, 8, "cpu"), TypeError, "given a score_mod"),
        ((lambda b, h, q, kv: q - kv, 1, 1, 8, 8, "cpu"), TypeError, "torch.bool"),
        ((causal, 1, 1, 8, 8, "cpu", 0), ValueError, "BLOCK_SIZE"),
        ((causal, 1, 1, -8, 8, "cpu"), ValueError, "negative"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        flexind.create_block_mask(*arguments)


def test_the_default_device_is_one_that_the_machine_has():
    def counts():
        return flexind.create_block_mask(lambda b, h, q, kv: q >= kv, None, None, 200, 200).kv_num_blocks

    for function in (counts, torch.compile(counts, backend="eager", fullgraph=True)):
        assert function().device.type == (GPU or "cpu")
