"""varlen_attn, against dense attention over each sequence."""

import functools
import inspect
import itertools
import math
import re

import pytest
import torch
from conftest import CPU
from oracle import check_function
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import varlen
from torch.nn.attention.varlen import AuxRequest, varlen_attn

needs_caches = pytest.mark.skipif(
    "block_table" not in inspect.signature(varlen_attn).parameters, reason="this torch has no caches in varlen_attn"
)


def offsets(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def one_sequence(q, k, v, window, scale=None):
    """The output and log-sum-exp of (tokens, heads, dim) tensors."""
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5)
    ahead = (torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))).to(q.device)
    left, right = (math.inf if side < 0 else side for side in window)
    scores = scores.masked_fill((ahead < -left) | (ahead > right), -math.inf)
    return torch.einsum("hqk,khd->qhd", torch.ops.aten._safe_softmax(scores, -1), v), scores.logsumexp(-1)


@pytest.mark.slow_interpreted
@pytest.mark.parametrize("window", [(-1, 0), *(pytest.param(w, marks=pytest.mark.slow) for w in [(-1, -1), (140, 3)])])
def test_packed_sequences_train(target, window):
    def attend(q, k, v, cu_q, cu_k):
        return varlen_attn(q, k, v, cu_q, cu_k, 300, 300, window_size=window, scale=0.2)

    def reference(q, k, v, cu_q, cu_k):
        pieces = (t.split(cu.diff().tolist()) for t, cu in ((q, cu_q), (k, cu_k), (v, cu_k)))
        return torch.cat([one_sequence(*piece, window, 0.2)[0] for piece in zip(*pieces, strict=True)])

    compiled = target.compile(attend, dynamic=True)
    batches = ([3, 0, 290, 40], [9, 4, 300, 21]), ([130, 1, 7, 9, 2], [130, 1, 0, 10, 30]), ([9, 30], [20, 50])
    for step, (q_lengths, kv_lengths) in enumerate(batches):
        sizes = [(sum(lengths), 2, target.head_dim) for lengths in (q_lengths, kv_lengths, kv_lengths)]
        inputs = [target.randn(*size, requires_grad=True) for size in sizes]
        layout = (offsets(lengths, target.device) for lengths in (q_lengths, kv_lengths))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            check_function(compiled, reference, *inputs, *layout)


def paged(q, k, v, cu_q, used, table, max_q, window=(-1, 0), **options):
    options |= {"enable_gqa": True, "seqused_k": used, "block_table": table, "window_size": window}
    return varlen_attn(q, k, v, cu_q, None, max_q, 400, return_aux=AuxRequest(lse=True), **options)


def dense_paged(q, k, v, cu_q, used, table, max_q, window=(-1, 0)):
    results = [
        one_sequence(queries, *(pool[pages.clamp(0, len(k) - 1)].flatten(0, 1)[:length] for pool in (k, v)), window)
        for queries, length, pages in zip(q.split(cu_q.diff().tolist()), used.tolist(), table, strict=True)
    ]
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results], 1)


def paged_inputs(target, q_lengths, kv_lengths, pools=None):
    pools = pools or [target.randn(100, 16, 2, target.head_dim) for _ in range(2)]
    table = torch.randperm(100, dtype=torch.int32)[: 20 * len(q_lengths)].view(-1, 20).clone().to(target.device)
    used = torch.tensor(kv_lengths, dtype=torch.int32, device=target.device)
    query = target.randn(sum(q_lengths), 6, target.head_dim)
    return query, *pools, offsets(q_lengths, target.device), used, table, max(q_lengths)


@needs_caches
@pytest.mark.parametrize("layout", ["halves", pytest.param("heads_first", marks=pytest.mark.slow)])
def test_a_window_over_pages_that_lie_apart(target, layout):
    """Two sequences share pages. Entries that nothing sees are stale, or name no page."""
    if layout == "halves":
        pools = target.randn(100, 2, 16, 2, target.head_dim).unbind(1)
    else:
        pools = target.randn(2, 100, 2, 16, target.head_dim).transpose(2, 3).unbind(0)
    *_, table, _ = inputs = paged_inputs(target, [1, 4, 0, 2], [70, 16, 30, 97], pools)
    table[3, 3:5] = table[0, 2:4]
    table[0, :2], table[1, 1:], table[2], table[3, :3] = table[0, 3:5], table[1, 0], -1, 1 << 30
    template = "decode" if target.template == "portable" else "auto"
    compiled = target.compile(functools.partial(paged, window=(37, 0)), template=template)
    _, (code,) = run_and_get_code(compiled, *inputs)
    assert not re.search(r"empty_strided_\w+\(\([^)]*(1600|100, 16)", code), "a pool is copied"
    check_function(compiled, functools.partial(dense_paged, window=(37, 0)), *inputs)


@needs_caches
@pytest.mark.parametrize("first", [[3, 2, 4], pytest.param([70, 2, 4], marks=pytest.mark.slow)], ids=str)
def test_pages_with_any_number_of_queries(native, first):
    compiled = native.compile(paged, dynamic=True)
    for step, q_lengths in enumerate([first, [1, 7, 0, 2], [130, 1, 260]]):
        inputs = paged_inputs(native, q_lengths, [length + 37 for length in q_lengths])
        with torch.compiler.set_stance("fail_on_recompile" if step == 1 else "default"):  # Torch guards on 128.
            check_function(compiled, dense_paged, *inputs)


@needs_caches
def test_bad_tables_and_lengths_are_named():
    compiled = CPU.compile(paged, inductor={"cpp.threads": 2, "cpp.min_chunk_size": 1})
    for message, argument, place, value in [
        ("block_table names a page outside the pool", 5, (0, 1), -1),
        ("block_table names a page outside the pool", 5, (1, 0), 100),
        ("block_table names a page twice", 5, 0, 7),
        ("seqused_k counts more keys than a row of block_table", 4, 1, 321),
        ("seqused_k counts more keys than a row of block_table", 4, 1, 5000),
        ("max_q is less than the queries of a sequence", 3, 1, 0),
    ]:
        inputs = paged_inputs(CPU, [1, 4], [70, 16])
        inputs[argument][place] = value
        with pytest.raises(RuntimeError, match=message):
            compiled(*inputs)


@pytest.mark.any_torch
@pytest.mark.slow_interpreted
@pytest.mark.parametrize("own", [1, *(pytest.param(own, marks=pytest.mark.slow) for own in (5, 150))])
def test_a_sequence_is_the_same_in_any_batch(target, own):
    def attend(q, k, v, cu_q, cu_k, max_q):
        return varlen_attn(q, k, v, cu_q, cu_k, max_q, 400, window_size=(-1, 0))

    compiled = target.compile(attend, dynamic=True, batch_invariant=True)
    sequence, results = [target.randn(length, 2, target.head_dim) for length in (own, 333, 333)], []
    for queries, keys in [(140, 200), (3, 37), (1, 2)]:
        other = [target.randn(length, 2, target.head_dim) for length in (queries, keys, keys)]
        layout = offsets([queries, own], target.device), offsets([keys, 333], target.device)
        out = compiled(*map(torch.cat, zip(other, sequence, strict=True)), *layout, max(queries, own, 2))
        check_function(lambda *_, out=out[:queries]: out, lambda *qkv: one_sequence(*qkv, (-1, 0))[0], *other)
        results.append(out[queries:])
    check_function(lambda *_: results[0], lambda *qkv: one_sequence(*qkv, (-1, 0))[0], *sequence)
    assert all(torch.equal(result, results[0]) for result in results)


@needs_caches
@pytest.mark.slow
def test_num_splits_of_one_ignores_neighbours_and_the_places_of_pages(target):
    compiled = target.compile(functools.partial(paged, num_splits=1))
    q, k, v, _, used, table, _ = paged_inputs(target, [1, 5, 150], [300, 290, 200])
    together = compiled(q, k, v, offsets([1, 5, 150], target.device), used, table, 150)[0].split([1, 5, 150])
    for b, queries in enumerate(q.split([1, 5, 150])):
        in_order = torch.arange(20, dtype=torch.int32, device=target.device)[None]
        own = k[table[b]], v[table[b]], offsets([len(queries)], target.device), used[b : b + 1], in_order
        assert torch.equal(compiled(queries, *own, len(queries))[0], together[b])


@needs_caches
@pytest.mark.slow_interpreted
@pytest.mark.parametrize("splits", [None, pytest.param(1, marks=pytest.mark.slow)])
def test_cache_slots_and_a_given_output(target, splits):
    """The slots are out of order, so cu_seq_k gives only their starts."""

    def attend(q, k, v, cu_q, cu_k, used):
        out = torch.empty_like(q)
        return varlen.varlen_attn_out(out, q, k, v, cu_q, cu_k, 2, 200, seqused_k=used, num_splits=splits)

    def reference(q, k, v, cu_q, cu_k, used):
        pieces = zip(q.split(2), map(slice, cu_k, cu_k[:-1] + used), strict=True)
        return torch.cat([one_sequence(q, k[slot], v[slot], (-1, -1))[0] for q, slot in pieces])

    inputs = [target.randn(tokens, 2, target.head_dim) for tokens in (6, 600, 600)]
    layout = offsets([2] * 3, target.device), offsets([400, -400, 200, 400], target.device)[1:].clone()
    used = torch.tensor([5, 200, 77], dtype=torch.int32, device=target.device)
    check_function(target.compile(attend), reference, *inputs, *layout, used)


def test_a_key_of_another_head_dim_is_refused(native):
    q, k, v = (native.randn(9, 2, size) for size in (16, 8, 16))
    cu_seq = offsets([4, 5], native.device)
    with pytest.raises(Exception, match="the query has a head dim of 16, but the key has a head dim of 8"):
        native.compile(varlen_attn)(q, k, v, cu_seq, cu_seq, 5, 5)


def test_a_key_of_another_dtype_is_refused(native):
    x, cu = native.randn(9, 2, 16), offsets([4, 5], native.device)
    with pytest.raises(Exception, match=f"key must be {x.dtype} as its query is, or fp8, not torch.float16"):
        native.compile(varlen_attn)(x, x.half(), x, cu, cu, 5, 5)


def test_offsets_that_are_no_integers_are_refused(native):
    x, cu = native.randn(9, 2, 16), offsets([4, 5], native.device).float()
    with pytest.raises(Exception, match="cu_seq_q must hold int32 or int64"):
        native.compile(lambda x, cu: varlen_attn(x, x, x, cu, cu, 5, 5))(x, cu)
