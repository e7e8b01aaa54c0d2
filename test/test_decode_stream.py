"""The decoding template's streaming kernel. Without an H100 it is only compiled.

For memory errors: PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer pytest test/test_decode_stream.py -k head_dims
"""

import random
import zipfile

import pytest
import torch
from conftest import Target
from cross_compile import DEVICES
from oracle import check_attention
from raw_calls import RawCall, on_hopper
from torch._inductor.utils import run_and_get_code
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import flexind
from flexind.lowerings.device import describe_device
from flexind.templates import decode
from flexind.templates.decode import choice
from flexind.templates.mods.build import argument, load, where
from flexind.templates.mods.program import Mod
from flexind.templates.tensor import Tensor

FP8 = torch.float8_e4m3fn, torch.float8_e5m2
STREAM = Target("stream", "cuda", "auto", torch.bfloat16, 128)

COMPILE = """
import re, sys, torch
from raw_calls import RawCall
from torch.nn.attention.flex_attention import create_block_mask
from cross_compile import DEVICES
from flexind.fallbacks import cross_compile
from flexind.templates import decode

batch, queries, dim = map(int, sys.argv[1].split(":"))
query = torch.empty(batch, queries, 32, dim, dtype=torch.bfloat16, device="meta").transpose(1, 2)
key = torch.empty(batch, 40000, 8, dim, dtype=getattr(torch, sys.argv[2]), device="meta").transpose(1, 2)
mask = create_block_mask(lambda b, h, q, kv: q + 500 * b >= kv, batch, None, queries, 40000, "cpu")
launches = decode.forward(RawCall(DEVICES["sm_90"], query, key, key, mask).forward()).launches
stream, merge = (cross_compile(launch, DEVICES["sm_90"]) for launch in launches)
assert stream.name == "flexind_decode_stream"
sass = stream.asm["sass"]
# A cache policy is a pair of registers. ptxas names an odd one where it has lost the policy.
assert not re.search(r"desc.UR[0-9]*[13579]]", sass)
ptx, split = stream.asm["ptx"], dim * key.itemsize % 128 != 0
copies, stores = ptx.count("cp.async.cg"), ptx.count("st.global")
hints = [ptx.count(hint) for hint in ("evict_first", "L2::128B", "evict_last")]
assert copies and stores and hints == ([0, copies, stores] if split else [copies, 0, 0]), hints
print(stream.metadata.shared, *map(sass.count, ("HGMMA", "WARPGROUP.DEPBAR")))
"""

BAD_INPUT = """
import sys, torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

query, key = (torch.randn(2, 8, length, 128, dtype=torch.bfloat16, device="cuda") for length in (1, 9000))
table, index = torch.ones(4, device="cuda"), torch.zeros(2, 2, dtype=torch.int64, device="cuda")
mask = create_block_mask(lambda b, h, q, kv: table[index[0, b]] > 0, 2, None, 1, 9000, "cuda")
attend = torch.compile(flex_attention, backend="flexind")
attend(query, key, key, lambda score, b, h, q, kv: score * table[index[1, b]], mask).cpu()
print("sound", flush=True)
{"block": mask.kv_indices[1, 0, 0], "mask": index[0], "score": index[1]}[sys.argv[1]][1] = 1 << 20
try:
    attend(query, key, key, lambda score, b, h, q, kv: score * table[index[1, b]], mask).cpu()
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        ("32:1:96", "bfloat16"),
        ("32:1:128", "float8_e4m3fn"),
        *(pytest.param(case, "float8_e4m3fn", marks=pytest.mark.slow) for case in ("2:4:80", "2:8:144")),
        *(
            pytest.param(case, "bfloat16", marks=pytest.mark.slow)
            for case in ("2:1:64", "2:8:64", "2:4:128", "2:8:256")
        ),
        *(pytest.param(case, "float8_e5m2", marks=pytest.mark.slow) for case in ("2:1:64", "2:4:64", "2:8:256")),
    ],
)
def test_the_kernel_fits_and_keeps_its_products_asynchronous(run_python, case, dtype):
    shared_bytes, products, waits = map(int, run_python(COMPILE, case, dtype).split())
    assert shared_bytes <= 227 * 1024
    assert 0 < waits <= products / 4


@pytest.mark.parametrize(("divisor", "streams"), [("constant", True), ("loaded", False)])
def test_a_mask_that_needs_a_subroutine_is_left_to_the_general_kernel(divisor, streams):
    query, key = (torch.empty(4, 8, length, 128, dtype=torch.bfloat16, device="meta") for length in (1, 40000))
    numbers = load(Tensor.contiguous("numbers", torch.int64, (40000,)), (argument("kv"),))
    mask_mod = Mod((argument("b") // (numbers if divisor == "loaded" else 3) < numbers // 3).node)
    mask = create_block_mask(lambda b, h, q, kv: kv < 500 * b, 4, None, 1, 40000, "cpu")
    raw = RawCall(DEVICES["sm_90"], query, key, key, mask, mask_mod=mask_mod)
    assert decode.forward(raw.forward()).config.streams == streams


@pytest.mark.parametrize("compared", [False, True])
def test_a_score_mod_needs_a_subroutine_to_divide_exactly(compared):
    query, key = (torch.empty(4, 8, length, 96, dtype=torch.bfloat16, device="meta") for length in (1, 40000))
    score = argument("score", torch.float32)
    quotient = score / (score * score + 1.0)
    score_mod = Mod((where(quotient > 0.25, score, 0.0) if compared else quotient).node)
    raw = RawCall(DEVICES["sm_90"], query, key, key, score_mod=score_mod)
    assert decode.forward(raw.forward()).config.streams != compared


@pytest.fixture
def attend(monkeypatch):
    """flex_attention on the streaming kernel, however small the cache."""
    monkeypatch.setattr(choice, "_LEAST_STREAMED_BYTES", 0)

    def attend(*arguments, dynamic=False, **keywords):
        compiled = STREAM.compile(flex_attention, dynamic=dynamic, inductor={"fx_graph_cache": False})
        result, (code,) = run_and_get_code(compiled, *arguments, **keywords, enable_gqa=True)
        assert "flexind_decode_stream" in code
        return result

    return attend


def tokens_first(batch, heads, length, dim, dtype=None):
    return STREAM.randn(batch, length, heads, dim, dtype=dtype).transpose(1, 2)


@on_hopper
@pytest.mark.parametrize(
    ("dims", "dtypes"),
    [
        *(
            (dims, (torch.bfloat16,) * 2)
            for dims in [(64, 64), (80, 80), (112, 72), (160, 160), (192, 128), (224, 256)]
        ),
        ((64, 64), FP8),
        ((80, 192), FP8[::-1]),
        ((112, 96), FP8),
        ((176, 256), FP8),
        ((80, 112), FP8),
        ((144, 208), FP8[::-1]),
        ((96, 80), (torch.bfloat16, FP8[0])),
        ((256, 128), (FP8[0], torch.bfloat16)),
    ],
    ids=str,
)
def test_head_dims_and_keys_that_nothing_sees(dims, dtypes):
    """The first sequence is empty. The keys past the end of each are NaN."""
    query = tokens_first(3, 24, 1, dims[0])
    key, value = (tokens_first(3, 8, 6001, dim).to(dtype) for dim, dtype in zip(dims, dtypes, strict=True))
    mask = create_block_mask(lambda b, h, q, kv: kv < 2999 * b, 3, None, 1, 6001, "cuda")
    raw = RawCall(describe_device(query.device), query, key, value, mask)
    for name, b in ((name, b) for name in ("key", "value") for b in range(3)):
        raw.tensors[name] = raw.tensors[name].clone()
        raw.tensors[name][b, :, 2999 * b :] = torch.nan
    recipe = raw.run(decode.forward(raw.forward()))
    assert recipe.launches[0].kernel.name == "flexind_decode_stream"
    raw.check()
    first = raw.tensors["out"].clone()
    raw.run(recipe)
    assert torch.equal(raw.tensors["out"], first)


@on_hopper
@pytest.mark.parametrize(
    ("queries", "dim", "dtype"), [(8, 64, torch.bfloat16), (4, 64, FP8[0]), (3, 96, torch.bfloat16), (7, 256, FP8[1])]
)
def test_several_queries(attend, queries, dim, dtype):
    def mask_mod(b, h, q, kv):
        return kv <= 1100 * b + q

    inputs = tokens_first(5, 8, queries, dim), *(tokens_first(5, 2, 4500, dim).to(dtype) for _ in range(2))
    mask = create_block_mask(mask_mod, 5, None, queries, 4500, "cuda")
    check_attention(attend(*inputs, block_mask=mask), *inputs, block_mask=mask)


@on_hopper
def test_queries_far_outside_fp16_on_fp8_keys(attend):
    """Heads of one tile differ by more than fp16's whole range, and a score_mod brings their scores back."""
    sizes = torch.tensor([2.0**-100, 2.0**90, 1, 0, 2.0**17, 2.0**-25, 1, 1], device="cuda")
    query, (key, value) = tokens_first(3, 8, 1, 96), (tokens_first(3, 2, 3000, 96).to(FP8[0]) for _ in range(2))
    inverses = torch.where(sizes == 0, 0, 1 / sizes)
    out = attend((query * sizes[:, None, None]).bfloat16(), key, value, lambda score, b, h, q, kv: score * inverses[h])
    check_attention(out, query * (sizes != 0)[:, None, None], key, value)


@on_hopper
@pytest.mark.parametrize("page_size", [16, 256])
def test_one_long_sequence_among_hundreds_in_shuffled_pages(attend, page_size):
    batch, longest = 300, 2048
    lengths = torch.randint(1, 90, (batch,), device="cuda").index_fill_(0, torch.tensor(280, device="cuda"), longest)
    paged = PagedAttention(batch * longest // page_size, page_size, batch, device="cuda")
    random.Random(0).shuffle(paged.empty_pages)
    sequences = torch.arange(batch, device="cuda")
    for sequence in sequences:
        paged.reserve(sequence, torch.tensor(longest, device="cuda"))
    query, key, value = STREAM.qkv(1, longest, batch=batch, heads=4, kv_heads=1, head_dim=64)
    pools = [STREAM.randn(1, 1, batch * longest, 64) for _ in range(2)]
    paged.assign(sequences, torch.arange(longest, device="cuda").expand(batch, -1), key, value, *pools)

    def mask_mod(b, h, q, kv):
        return kv < lengths[b]

    def score_mod(score, b, h, q, kv):
        return score + (kv - lengths[b]) / (16 * h + 16)

    mask = paged.convert_logical_block_mask(
        create_block_mask(mask_mod, batch, None, 1, longest, "cuda", (128, page_size))
    )
    out = attend(query, *pools, paged.get_score_mod(score_mod), mask)
    check_attention(out, query, key, value, score_mod=score_mod, mask_mod=mask_mod)


@on_hopper
@pytest.mark.parametrize("through", ["package", "cuda_graphs"])
def test_a_step_whose_lengths_change(through):
    def up_to(last):
        return lambda b, h, q, kv: kv <= last[b]

    def step(q, k, v, last):
        mask = flexind.create_block_mask(up_to(last), 4, None, 1, k.shape[2], device=q.device)
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)

    def inputs(length):
        tensors = tokens_first(4, 16, 1, 96), tokens_first(4, 8, length, 96), tokens_first(4, 8, length, 96)
        return *tensors, torch.randint(length, (4,), device="cuda")

    if through == "package":
        cache = {2: torch.export.Dim("length", min=2, max=1 << 20)}
        with flexind.config.patch(strict=True):
            path = flexind.aot_compile(step, inputs(9000), dynamic_shapes=(None, cache, cache, None))
        with zipfile.ZipFile(path) as archive:
            assert any(b"decode_stream" in archive.read(name) for name in archive.namelist() if name.endswith(".cpp"))
        model, lengths = torch._inductor.aoti_load_package(path), (3, 9000, 20001)
    else:
        model, lengths = STREAM.compile(step, inductor={"triton.cudagraphs": True}), (9000,) * 4
        assert "flexind_decode_stream" in run_and_get_code(model, *inputs(9000))[1][0]
    for *tensors, last in map(inputs, lengths):
        out = model(*tensors, last).clone()
        check_attention(out, *tensors, mask_mod=up_to(last))


@on_hopper
def test_dynamic_views_into_one_buffer_for_all_layers():
    """The last view is unaligned, and compiles anew."""
    compiled, query = STREAM.compile(flex_attention, dynamic=True), STREAM.randn(4, 8, 1, 96)
    cache = STREAM.randn(4, 4, 8, 9000, 96)
    unaligned = cache.flatten()[4 : 4 + cache[:2].numel()].view_as(cache[:2])
    for layers, length in [(cache[1:3], 8193), (cache[2:], 77), (unaligned, 8193)]:
        key, value = layers[:, :, :, :length]
        check_attention(compiled(query, key, value), query, key, value)


@on_hopper
@pytest.mark.parametrize("fault", ["block", "mask", "score"])
def test_bad_input_is_a_device_assertion(run_python, fault):
    printed = run_python(BAD_INPUT, fault)
    assert printed.startswith("sound")
    assert "device-side assert" in printed


@on_hopper
@pytest.mark.drawn
def test_random_problem(attend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, by_head = rng.choice([1, 2, 5, 40]), rng.choice([1, 2, 8, 8, 48]), rng.random() < 0.25
    group = rng.randint(1, 8)
    q_len = rng.choice([1, rng.randint(1, min(8, (8 if by_head else 32) // group))])
    kv_len, heads = rng.choice([rng.randint(9, 200), rng.randint(200, 5000)]), kv_heads * group
    qk_dim = rng.choice([64, 128, 256, 8 * rng.randint(8, 32)])
    v_dim, dtype = rng.choice([qk_dim, qk_dim, 8 * rng.randint(8, 32)]), rng.choice([torch.bfloat16, torch.float16])
    lengths, table = torch.randint(0, kv_len + 1, (batch,)).cuda(), (torch.rand(q_len, kv_len) < 0.3).cuda()
    slopes, stripe = torch.randn(heads).cuda(), rng.choice([3, 200])
    mask_mod = rng.choice(
        [
            lambda b, h, q, kv: kv < lengths[b],
            lambda b, h, q, kv: (kv < lengths[b] + q) & (kv >= lengths[b] - 700),
            lambda b, h, q, kv: table[q, kv],
            lambda b, h, q, kv: (kv // stripe + b) % 3 == 0,
        ]
    )
    if by_head:
        mask_mod = lambda b, h, q, kv: (kv + q) // stripe % (h + 2) == 0  # noqa: E731
    block = rng.choice([128, (128, 16), (q_len, 256), (rng.randint(1, 9), rng.randint(8, 150)), (128, 2048)])
    call = {
        "block_mask": create_block_mask(mask_mod, batch, heads if by_head else None, q_len, kv_len, "cuda", block),
        "score_mod": rng.choice(
            [
                None,
                None,
                lambda s, b, h, q, kv: 5 * torch.tanh(s / 5),
                lambda s, b, h, q, kv: s + slopes[h] * (kv - q) / 64,
            ]
        ),
        "scale": rng.choice([None, None, -0.1]),
    }
    make = rng.choice([tokens_first, lambda *sizes, dtype: STREAM.randn(*sizes, dtype=dtype)])
    kv_sizes = rng.choice([batch, batch, 1]), kv_heads, kv_len
    shapes = (batch, heads, q_len, qk_dim), (*kv_sizes, qk_dim), (*kv_sizes, v_dim)
    inputs = [make(*shape, dtype=dtype) for shape in shapes]
    if qk_dim % 16 == v_dim % 16 == 0 and rng.random() < 0.4:
        inputs[1:] = (tensor.to(FP8[seed % 2]) for tensor in inputs[1:])
    out, aux = attend(*inputs, **call, return_aux=AuxRequest(lse=True), dynamic=rng.random() < 0.25)
    check_attention((out, aux.lse), *inputs, **call)
