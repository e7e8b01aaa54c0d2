"""One graph with a dynamic number of queries, on prompts and on speculative steps."""

import dataclasses

import pytest
import sympy
import torch
from conftest import TARGETS
from cross_compile import DEVICES
from oracle import check_attention
from raw_calls import RawCall
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import flexind
from flexind.bench.timing import kernel_times
from flexind.templates.query_ranges import ranges

QUERIES = sympy.Symbol("queries", integer=True, positive=True)


@dataclasses.dataclass
class Example:
    queries: int

    def hint(self, size):
        return int(sympy.sympify(size).subs(QUERIES, self.queries))

    def known(self, claim):
        return sympy.sympify(claim) is sympy.true


def described(first, heads=8, keys=5000, **fields):
    query, key = (torch.empty(1, *sizes, 64, device="meta") for sizes in ((8, first), (2, 5000)))
    call = RawCall(DEVICES["sm_90"], query, key, key, **fields).forward()
    query = dataclasses.replace(call.problem.query, sizes=(1, heads, QUERIES, 64))
    key = dataclasses.replace(call.problem.key, sizes=(1, 2, keys, 64))
    problem = dataclasses.replace(call.problem, sizes=Example(first), query=query, key=key)
    return dataclasses.replace(call, problem=problem)


@pytest.mark.parametrize(("first", "supposed"), [(2, [8, 2048]), (64, [64, 2048]), (65, [65, 8])])
def test_one_range_applies_to_any_length(first, supposed):
    parts = ranges(described(first), trains=False)
    assert [part.call.problem.sizes.hint(QUERIES) for part in parts] == supposed
    assert Example(first).hint(parts[0].unless_zero) > 0
    for queries in range(200):
        assert sorted(bool(Example(queries).hint(part.unless_zero)) for part in parts) == [False, True]


@pytest.mark.parametrize(
    ("call", "trains"),
    [
        (described(8, heads=QUERIES), False),
        (described(8, keys=QUERIES), False),
        (described(5000), False),
        (described(300), True),
        (described(8, batch_invariant=True), False),
    ],
    ids=["the heads' symbol", "the keys' symbol", "as many as keys", "training", "batch invariance"],
)
def test_calls_that_are_not_cut(call, trains):
    assert ranges(call, trains=trains) == [(call, 1)]


def test_no_range_expects_a_cache_without_keys():
    parts = ranges(described(5, keys=1024 - QUERIES), trains=False)
    hints = [[part.call.problem.sizes.hint(size) for size in (QUERIES, 1024 - QUERIES)] for part in parts]
    assert hints == [[8, 1016], [2048, 1019]]


def seen(q_len, kv_len):
    return lambda b, h, q, kv: kv <= q + kv_len - q_len


def through_flex(q, k, v):
    mask = flexind.create_block_mask(seen(q.shape[2], k.shape[2]), 1, 1, q.shape[2], k.shape[2], q.device, 1024)
    return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)


def through_sdpa(q, k, v):
    rows, columns = (torch.arange(tensor.shape[2], device=q.device) for tensor in (q, k))
    mask = seen(q.shape[2], k.shape[2])(0, 0, rows[:, None], columns)
    return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@pytest.mark.gpu
@pytest.mark.parametrize("first", [5, 300])
@pytest.mark.parametrize("through", ["compile", "max_autotune", "package"])
@pytest.mark.parametrize("function", [through_flex, through_sdpa])
def test_prompts_and_drafts_take_their_own_kernels_without_recompiling(function, through, first):
    target = TARGETS[-1]

    def inputs(queries):
        return target.qkv(queries, 3000 + queries // 2, batch=3, heads=8, kv_heads=2)

    example = inputs(first)
    if through == "package":
        queries, keys = (torch.export.Dim(name, min=2, max=1 << 16) for name in ("queries", "keys"))
        with flexind.config.patch(strict=True):
            path = flexind.aot_compile(function, tuple(example), dynamic_shapes=({2: queries}, {2: keys}, {2: keys}))
        model = torch._inductor.aoti_load_package(path)
    else:
        for tensor in example:
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
        # The cache's key leaves out the first sizes, so it could answer with another case's graph.
        inductor = {"max_autotune": through == "max_autotune", "fx_graph_cache": False}
        model = target.compile(function, dynamic=None, inductor=inductor)
        model(*example)
    for queries in (2, 16, 17, 64, 65, 1000):
        tensors = inputs(queries)
        with torch.compiler.set_stance("fail_on_recompile"):
            check_attention(model(*tensors), *tensors, mask_mod=seen(queries, tensors[1].shape[2]))
        if through != "max_autotune":
            kernels = kernel_times(lambda: model(*tensors), tensors[0].device)  # noqa: B023
            assert any("flexind_decode" in name for name in kernels) == (queries <= (64 if first <= 64 else 16))


@pytest.mark.gpu
def test_training_that_begins_with_few_queries():
    target = TARGETS[-1]
    compiled = target.compile(flex_attention, dynamic=True)
    for step, queries in enumerate((20, 700, 5)):
        inputs = target.qkv(queries, 900, batch=3, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            check_attention(compiled(*inputs), *inputs)


@pytest.mark.gpu
def test_a_number_of_queries_that_depends_on_data():
    def function(q, k, v, count):
        count = count.item()
        torch._check(count >= 0)
        torch._check(count <= q.shape[2])
        return flex_attention(q[:, :, :count], k, v)

    target = TARGETS[-1]
    compiled, (query, *cache) = target.compile(function), target.qkv(200, 3000)
    assert compiled(query, *cache, torch.tensor(0)).shape[2] == 0
    for count in (1, 16, 17, 200):
        check_attention(compiled(query, *cache, torch.tensor(count)), query[:, :, :count], *cache)
