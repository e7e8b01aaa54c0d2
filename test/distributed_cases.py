"""One of the four processes of test_distributed.py: python distributed_cases.py RANK STORE PREFIX_OF_CASES..."""

import datetime
import functools
import math
import runpy
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from manual import snippets
from oracle import check_attention, check_function, dense_flex_attention
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import local_map
from torch.distributed.tensor.experimental._attention import _context_parallel_shard, _ContextParallel
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import flexind
from flexind.distributed import split_mesh, to_dtensors
from flexind.distributed.flex import sharded_flex_attention
from flexind.distributed.sdpa import sharded_sdpa
from flexind.distributed.shards import redistributed

RANKS = 4
BATCH, HEADS, SEQUENCE, REPLICATE = Shard(0), Shard(1), Shard(2), Replicate()
STATISTICS = {"OUTPUT_LOGSUMEXP": True, "OUTPUT_MAX": True}
compiled = functools.partial(torch.compile, backend="flexind", fullgraph=True, options={"flexind.strict": True})


@functools.cache
def world():
    return init_device_mesh("cpu", (RANKS,), mesh_dim_names=("world",))


@functools.cache
def square():
    return split_mesh(world(), outer=2, inner=-1, backends={"inner": "gloo"})


def qkv(batch, heads, kv_heads, q_len, kv_len=None, kv_batch=None):
    sizes = [(batch, heads, q_len, 16), *[(kv_batch or batch, kv_heads, kv_len or q_len, 16)] * 2]
    return [torch.randn(size, requires_grad=True) for size in sizes]


def spread(tensor, mesh, placements):
    """The gradient comes back to the plain tensor."""
    start = [placement if placement.is_partial() else REPLICATE for placement in placements]
    terms = math.prod(mesh.size(dim) for dim, placement in enumerate(start) if placement.is_partial())
    term = tensor - tensor.detach() * (1 - 1 / terms) if terms > 1 else tensor
    return redistributed(DTensor.from_local(term, mesh, start), placements)


def whole(tensor):
    return redistributed(tensor, [REPLICATE] * tensor.device_mesh.ndim).to_local()


def causal(b, h, q, kv):
    return q >= kv


def staircase(b, h, q, kv):
    return (kv <= q + 9 * b) & (q - kv < 40 + 30 * h) & (q != 5)


def biased(score, b, h, q, kv, table):
    return score * (1 + q / 256 + b / 8) + table[h, (q - kv) % 7]


def quick_example():
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "distributed_block.py"))["compare"](world())


def slow_the_manual():
    sharding, converting = snippets("docs/distributed.md", "cpu")
    inputs = dict(zip("qkv", (tensor.detach() for tensor in qkv(2, 4, 2, 70)), strict=True))
    given = {"same_document": causal, "alibi": lambda score, b, h, q, kv: score + (kv - q) / 2**h}
    given |= {"create_block_mask": functools.partial(create_block_mask, device="cpu"), "batch": 2, "length": 70}
    names = globals() | given | inputs
    exec(sharding, names)
    check_attention(whole(names["out"]), *inputs.values(), score_mod=given["alibi"], mask_mod=causal)
    names |= {"model": flex_attention, "args": tuple(inputs.values()), "kwargs": {"enable_gqa": True}}
    exec(converting, names)
    check_attention(whole(names["out"]), *inputs.values())


def check_placements(attend, mesh, placements, kv_placements, sizes, table_placements=None):
    query, key, value = qkv(*sizes)
    table = torch.randn(query.size(1), 7, requires_grad=True)
    mask = create_block_mask(staircase, *query.shape[:3], key.size(2), "cpu", 32)
    inputs = spread(query, mesh, placements), *(spread(t, mesh, kv_placements or placements) for t in (key, value))
    results = attend(*inputs, spread(table, mesh, table_placements) if table_placements else table, mask)
    mod = functools.partial(biased, table=table)
    results = [whole(result) for result in results]
    check_attention(results, query, key, value, score_mod=mod, block_mask=mask, captures=[table])


def attend_directly(query, key, value, table, mask):
    """Without a compiler, so quick. Torch's eager operator ignores the lists, which the compiled cases cover."""

    out, lse, _ = sharded_flex_attention(query, key, value, biased, mask.as_tuple(), 0.25, STATISTICS, (table,))
    return out, lse * math.log(2)


def attend_by_flex(query, key, value, table, mask):
    def score_mod(score, b, h, q, kv):
        return biased(score, b, h, q, kv, table)

    return flex_attention(query, key, value, score_mod, mask, enable_gqa=True, return_lse=True)


def layouts():
    """Mesh, placements of the query and of key and value, and the arguments of `qkv`."""
    return [
        (square(), [BATCH, HEADS], None, (3, 6, 3, 70)),
        (square(), [SEQUENCE, SEQUENCE], None, (1, 1, 1, 149, 90)),
        (square(), [SEQUENCE, BATCH], [REPLICATE, REPLICATE], (3, 2, 2, 70, 70, 1)),
        (square(), [Partial(), Shard(3)], [HEADS, SEQUENCE], (1, 4, 2, 40)),
        (square()["outer"], [HEADS], None, (1, 4, 2, 40)),
        (square()._flatten("flat"), [HEADS], [REPLICATE], (1, 8, 2, 40)),
        (world(), [HEADS], None, (1, 10, 2, 40)),
        (world(), [SEQUENCE], None, (2, 2, 1, 3, 50)),
    ]


def quick_layouts():
    for layout in layouts():
        check_placements(attend_directly, *layout)


def slow_compiled_uneven():
    sizes = 2, 6, 3, 149, 170
    check_placements(compiled(attend_by_flex), square(), [HEADS, SEQUENCE], None, sizes, [BATCH, REPLICATE])


def quick_shared_cache():
    """Ranks compile one after another, so that each finds the entries of those before it."""
    query, key, value = (tensor.detach() for tensor in qkv(1, 4, 4, 40))
    slopes, mask = torch.rand(4), create_block_mask(causal, None, None, 40, 40, "cpu")

    def alibi(score, b, h, q, kv):
        return score + slopes[h] * (kv - q)

    def attend(query, key, value, *, block_mask):
        return checkpoint(flex_attention, query, key, value, alibi, block_mask=block_mask, use_reentrant=False)

    local = [tensor.chunk(RANKS, 1)[dist.get_rank()] for tensor in (query, key, value)]
    args, kwargs = to_dtensors((local, {"block_mask": mask}), world(), [HEADS])
    assert kwargs["block_mask"] is mask
    for turn in range(RANKS):
        # A collective for q, k or v would never be answered here.
        if turn == dist.get_rank():
            out = torch.compile(attend, fullgraph=True, options=flexind.inductor_config(strict=True))(*args, **kwargs)
        dist.barrier()
    assert out.placements == (HEADS,)
    check_attention(out.full_tensor(), query, key, value, score_mod=alibi, block_mask=mask)


def quick_no_collectives():
    mask = create_block_mask(causal, None, None, 40, 40, "cpu")
    for kv_heads, kv_placements in [(2, [BATCH, HEADS]), (1, [BATCH, REPLICATE])]:
        query, key, value = (tensor.detach() for tensor in qkv(3, 4, kv_heads, 40))
        inputs = [distribute_tensor(query, square(), [BATCH, HEADS]).requires_grad_()]
        inputs += [distribute_tensor(tensor, square(), kv_placements).requires_grad_() for tensor in (key, value)]
        groups = square().get_all_groups()
        before = [group._get_sequence_number_for_group() for group in groups]
        flex = sharded_flex_attention(*inputs, lambda score, *_: score * 2, mask.as_tuple(), 0.25, STATISTICS)[0]
        out = flex + sharded_sdpa(*inputs, is_causal=True, enable_gqa=True)
        torch.autograd.grad(out, inputs, torch.ones_like(out))
        assert [group._get_sequence_number_for_group() for group in groups] == before


def quick_balance():
    """With zero scores, exp(lse) counts a row's keys. A score_mod adds the log of who computed it."""
    document = torch.repeat_interleave(torch.tensor([700, 20, 150, 4, 90, 60]))
    zeros = distribute_tensor(torch.zeros(1, 1, 1024, 16), world(), [SEQUENCE])
    rank = float(dist.get_rank())
    for mask_mod in (causal, lambda b, h, q, kv: (q >= kv) & (document[q] == document[kv])):
        mask = create_block_mask(mask_mod, None, None, 1024, 1024, "cpu")
        results = sharded_flex_attention(
            zeros, zeros, zeros, lambda score, *_: score + rank, mask.as_tuple(), 1.0, STATISTICS
        )
        lse_log2, max_log2 = (result.full_tensor().flatten() for result in results[1:])
        scores = torch.bincount((max_log2 * math.log(2)).round().long(), torch.exp2(lse_log2 - max_log2), RANKS)
        assert scores.max() <= 1.1 * scores.mean(), scores


def check_sdpa(attend, mesh, placements, sizes, *mask, mask_placements=None, **settings):
    def sharded(*tensors):
        inputs = [spread(tensor, mesh, placements) for tensor in tensors[:3]]
        masks = [spread(tensor, mesh, mask_placements) if mask_placements else tensor for tensor in tensors[3:]]
        return attend(*inputs, *masks, **settings).full_tensor()

    check_function(sharded, functools.partial(scaled_dot_product_attention, **settings), *qkv(*sizes), *mask)


def sdpa_layouts(attend):
    keep = (torch.rand(2, 1, 70, 70) < 0.5) | torch.eye(70, dtype=torch.bool)
    bias = torch.randn(3, 70, 70, requires_grad=True)
    check_sdpa(attend, square(), [SEQUENCE, HEADS], (1, 6, 3, 300, 150), is_causal=True, enable_gqa=True)
    check_sdpa(attend, square(), [BATCH, SEQUENCE], (2, 2, 2, 70), keep)
    check_sdpa(attend, square(), [BATCH, SEQUENCE], (2, 2, 2, 70), keep, mask_placements=[BATCH, SEQUENCE])
    check_sdpa(attend, square(), [HEADS, SEQUENCE], (2, 3, 3, 70), bias, scale=0.3)
    check_sdpa(attend, square(), [BATCH, HEADS], (2, 3, 3, 70), bias)


def quick_sdpa_layouts():
    sdpa_layouts(sharded_sdpa)


def call_sdpa(*args, **kwargs):
    return scaled_dot_product_attention(*args, **kwargs)


def quick_compiled_sdpa():
    check_sdpa(compiled(call_sdpa), world(), [HEADS], (1, 4, 4, 40), is_causal=True)


def slow_compiled_layouts():
    for layout in layouts():
        torch.compiler.reset()
        check_placements(compiled(attend_by_flex), *layout)


def slow_compiled_sdpa_layouts():
    sdpa_layouts(compiled(call_sdpa, dynamic=False))


def slow_ranks_with_nothing():
    for placements, sizes in [([HEADS, SEQUENCE], (1, 1, 1, 70)), ([BATCH, BATCH], (3, 2, 1, 40))]:
        torch.compiler.reset()
        check_placements(compiled(attend_by_flex), square(), placements, None, sizes)
        check_sdpa(compiled(call_sdpa), square(), placements, sizes, is_causal=True, enable_gqa=True)


def slow_changing_lengths():
    attend = compiled(attend_by_flex)
    for length in (70, 149, 153):
        check_placements(attend, square(), [HEADS, SEQUENCE], None, (2, 4, 2, length))


def slow_no_block_mask():
    def attend(query, key, value, function=flex_attention):
        return function(query, key, value, lambda score, b, h, q, kv: score * (1 + q / 64))

    def sharded(*tensors):
        return compiled(attend)(*(spread(tensor, world(), [SEQUENCE]) for tensor in tensors)).full_tensor()

    check_function(sharded, functools.partial(attend, function=dense_flex_attention), *qkv(1, 2, 2, 50))


def slow_local_map():
    query, key, value = qkv(1, 4, 4, 40)
    mask = create_block_mask(causal, None, None, 40, 40, "cpu")
    mapped = local_map(flex_attention, [HEADS], ([HEADS],) * 3, device_mesh=world())
    attend = compiled(lambda *inputs: mapped(*inputs, block_mask=mask))
    out = attend(*(spread(tensor, world(), [HEADS]) for tensor in (query, key, value)))
    check_attention(out.full_tensor(), query, key, value, block_mask=mask)


def slow_torch_context_parallel():
    class Attention(torch.nn.Module):
        def forward(self, query, key, value, *, block_mask):
            return compiled(flex_attention)(query, key, value, block_mask=block_mask)

    query, key, value = qkv(1, 2, 2, 512)
    mask = create_block_mask(causal, None, None, 512, 512, "cpu")
    plan = _ContextParallel(seq_dim=2, attention_type=_ContextParallel.AttentionType.FLEX)
    local = [spread(tensor, world(), [SEQUENCE]).to_local() for tensor in (query, key, value)]
    (local_mask,) = _context_parallel_shard(world(), [mask], [2])
    out = parallelize_module(Attention(), world(), plan)(*local, block_mask=local_mask)
    check_attention(DTensor.from_local(out, world(), [SEQUENCE]).full_tensor(), query, key, value, block_mask=mask)


def quick_errors():
    with pytest.raises(ValueError, match="data=3, tensor=2 cannot split 4 ranks"):
        split_mesh(world(), data=3, tensor=2)
    with pytest.raises(ValueError, match="one may be -1"):
        split_mesh(world(), data=-1, tensor=-1)
    with pytest.raises(ValueError, match=r"backends names \['tp'\]"):
        split_mesh(world(), data=2, tensor=2, backends={"tp": "gloo"})
    inputs = [spread(tensor, world(), [BATCH]) for tensor in qkv(4, 1, 1, 40)]
    with pytest.raises(ValueError, match="built for a batch size of 2, but the query has a batch size of 4"):
        attend_directly(*inputs, torch.zeros(1, 7), create_block_mask(causal, 2, 1, 40, 40, "cpu"))
    query = spread(torch.zeros(1, 1, 40, 16), world(), [SEQUENCE])
    with pytest.raises(ValueError, match="must have one dtype"):
        sharded_sdpa(query, query.bfloat16(), query, is_causal=True)
    with pytest.raises(ValueError, match="one device mesh"):
        sharded_sdpa(*inputs[:2], spread(torch.zeros(4, 1, 40, 16), square(), [BATCH, BATCH]))


if __name__ == "__main__":
    rank, store, *patterns = sys.argv[1:]
    timeout = datetime.timedelta(minutes=15)
    dist.init_process_group(
        "gloo", store=dist.FileStore(store, RANKS), rank=int(rank), world_size=RANKS, timeout=timeout
    )
    for name, case in list(globals().items()):
        if any(name.startswith(pattern) for pattern in patterns):
            torch.manual_seed(0)
            torch.compiler.reset()
            start = time.monotonic()
            case()
            print(f"{name} passed in {time.monotonic() - start:.0f} s", flush=True)
    dist.barrier()
    dist.destroy_process_group()
