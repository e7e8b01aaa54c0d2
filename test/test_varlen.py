"""varlen_attn, against dense attention over each sequence."""

import inspect
import itertools
import math

import pytest
import torch
from oracle import check_function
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


@needs_caches
@pytest.mark.parametrize("window", [(-1, 0), pytest.param((37, 0), marks=pytest.mark.slow)])
def test_paged_cache(target, window):
    q_lengths, kv_lengths = [1, 4, 0, 2], [70, 16, 30, 97]

    def attend(q, k, v, cu_q, used, table):
        options = {"enable_gqa": True, "seqused_k": used, "block_table": table, "window_size": window}
        return varlen_attn(q, k, v, cu_q, None, 4, 112, return_aux=AuxRequest(lse=True), **options)

    def reference(q, k, v, cu_q, used, table):
        results = [
            one_sequence(queries, *(pool[pages].flatten(0, 1)[:length] for pool in (k, v)), window)
            for queries, length, pages in zip(q.split(q_lengths), kv_lengths, table, strict=True)
        ]
        return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results], 1)

    table = torch.randperm(40, dtype=torch.int32)[:28].view(4, 7)
    table[3, :2] = table[0, :2]
    table[1, 1:] = table[1, 0]
    pools = [target.randn(40, 16, 2, target.head_dim) for _ in range(2)]
    layout = (
        offsets(q_lengths, target.device),
        torch.tensor(kv_lengths).int().to(target.device),
        table.to(target.device),
    )
    check_function(target.compile(attend), reference, target.randn(7, 6, target.head_dim), *pools, *layout)


@needs_caches
@pytest.mark.slow_interpreted
def test_cache_slots_and_a_given_output(target):
    def attend(q, k, v, cu_q, cu_k, used):
        return varlen.varlen_attn_out(torch.empty_like(q), q, k, v, cu_q, cu_k, 2, 200, seqused_k=used)

    def reference(q, k, v, cu_q, cu_k, used):
        pieces = zip(q.split(2), k.split(200), v.split(200), used, strict=True)
        return torch.cat([one_sequence(q, k[:length], v[:length], (-1, -1))[0] for q, k, v, length in pieces])

    inputs = [target.randn(tokens, 2, target.head_dim) for tokens in (6, 600, 600)]
    layout = [offsets([length] * 3, target.device) for length in (2, 200)]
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
