"""The whole backend on each vendor's fake GPU: compiled as far as this machine can, and never run."""

import re
from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import flexind

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="a real GPU would answer in the fake's place")


def attention(q, k, v, mask):
    for _ in range(2):
        q = flex_attention(q, k, v, lambda score, b, h, i, j: score + (j - i) / 8, mask)
    return q


def inputs(empty):
    counts, indices = empty(1, 1, 2, dtype=torch.int32), empty(1, 1, 2, 2, dtype=torch.int32)
    mask = BlockMask((256, 256), counts, indices, *[None] * 6, (128, 128), lambda b, h, i, j: i >= j)
    return *(empty(2, 4, 256, 64) for _ in range(3)), mask


def compiled_wrapper(card, **settings):
    from fake_devices import CARDS, installed, wrapper_of

    with installed(CARDS[card]) as empty, flexind.config.patch(strict=True):
        return wrapper_of(lambda: torch.compile(attention, backend="flexind", options=settings)(*inputs(empty)))


def launched(code):
    return re.findall(r"^\s+(?:if \(const char\* error = nullptr; |call_)?flexind_([a-z_]+)_\d+\(", code, re.M)


def check_python_wrappers():
    hopper, ampere, amd, intel = map(compiled_wrapper, ("h100", "a100", "mi300x", "pvc"))
    assert launched(hopper) == ["plan", "hopper_forward", "hopper_forward"] and "arch=90" in hopper
    assert launched(ampere) == launched(amd) == launched(intel) == ["portable_forward"] * 2
    assert "arch=80" in ampere and "waves_per_eu" not in ampere + intel
    # This card reports capability (9, 4).
    assert "('matrix_instr_nonkdim', 16)" in amd and "arch=None" in amd and "gluon" not in amd
    assert "('num_warps', 16)" in intel and "arch=None" in intel


def check_cpp_wrappers():
    from fake_devices import CARDS, installed
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime import triton_helpers

    from flexind.fallbacks import inductor_triton

    nvidia = compiled_wrapper("a100", cpp_wrapper=True)
    assert launched(nvidia) == ["portable_forward"] * 2 and '"\\177\\105\\114\\106' in nvidia, "the cubin is embedded"

    definitions, define = [], inductor_triton._definition
    inductor_triton._definition = lambda *arguments: definitions.append(define(*arguments)) or definitions[-1]
    for card in ("pvc", "mi300x"):
        assert launched(compiled_wrapper(card, cpp_wrapper=True)) == ["portable_forward"] * 2
    with installed(CARDS["mi300x"]), mock.patch.object(triton_helpers, "set_driver_to_gpu"):
        tuner = PyCodeCache.load(definitions[-1].split("'''")[1]).flexind_portable_forward
        tuner.precompile(warm_cache_only=True)
    kernel = tuner.compile_results[0].kernel
    assert "v_mfma" in kernel.asm["amdgcn"] and kernel.metadata.matrix_instr_nonkdim == 16 and kernel.metadata.debug


def test_each_vendor_gets_its_own_kernel_and_config(run_python):
    run_python("import test_fake_devices as tests; tests.check_python_wrappers(); tests.check_cpp_wrappers()")


def check_only_unaligned_views_are_copied():
    from fake_devices import CARDS, installed, wrapper_of

    def wrapper(offset):
        query, cache = empty(4, 8, 1, 96), empty(3, 4, 8, 9000, 96)
        with cache.fake_mode:
            key = cache.as_strided((4, 8, 8193, 96), cache.stride()[1:], offset)
        return wrapper_of(lambda: torch.compile(flex_attention, backend="flexind", dynamic=True)(query, key, key))

    with installed(CARDS["h100"]) as empty, flexind.config.patch(strict=True):
        aligned, unaligned = wrapper(4 * 8 * 9000 * 96), wrapper(4)
    assert launched(aligned) == launched(unaligned) == ["decode_stream", "decode_merge"]
    assert "triton_poi_fused" not in aligned and "triton_poi_fused" in unaligned


def check_a_cache_that_starts_short():
    from fake_devices import CARDS, installed, wrapper_of

    def launches(longest):
        query, key, mask = empty(8, 8, 1, 128), empty(8, 8, 100, 128), empty(8, 1, 1, 100, dtype=torch.bool)
        for tensor, axis in ((key, 2), (mask, 3)):
            torch._dynamo.mark_dynamic(tensor, axis, min=2, max=longest)
        step = torch.compile(lambda q, k, mask: scaled_dot_product_attention(q, k, k, mask), backend="flexind")
        return launched(wrapper_of(lambda: step(query, key, mask)))

    with installed(CARDS["h100"]) as empty, flexind.config.patch(strict=True):
        assert launches(1 << 20) == ["mask_classify", "mask_list_blocks", "decode_stream", "decode_merge"]
        assert launches(200) == ["decode", "decode_merge"]


def check_dynamic_queries():
    from fake_devices import CARDS, installed, wrapper_of

    with installed(CARDS["h100"]) as empty, flexind.config.patch(strict=True):
        query, key = empty(2, 8, 20, 128), empty(2, 8, 4000, 128)
        torch._dynamo.mark_dynamic(query, 2)
        code = wrapper_of(lambda: torch.compile(flex_attention, backend="flexind")(query, key, key))
    guarded = re.findall(r"if \(max\(0, \(?(-?\d+).*?: flexind_([a-z_]+)_\d+\(", code)
    assert guarded == [("65", "decode"), ("65", "decode_merge"), ("-64", "plan"), ("-64", "hopper_forward")], guarded


@pytest.mark.any_torch
def test_decoding_with_dynamic_sizes(run_python):
    """One process, since starting it takes most of the time."""
    checks = check_only_unaligned_views_are_copied, check_a_cache_that_starts_short, check_dynamic_queries
    run_python("import test_fake_devices as tests" + "".join(f"; tests.{check.__name__}()" for check in checks))
