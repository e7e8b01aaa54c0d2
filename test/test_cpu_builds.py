"""The CPU path on other machines: with no Triton, with no compiler, and with other vector units."""

import sys

import pytest
import torch

pytestmark = pytest.mark.any_torch

TRAIN = """
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import flexind
from oracle import check_attention

def train(dtype, length=200):
    def score_mod(score, b, h, q, kv):
        return torch.tanh(score) + table[h, q - kv]

    table = torch.randn(2, length, requires_grad=True)
    tensors = [torch.randn(1, 2, length, 24, dtype=dtype, requires_grad=True) for _ in range(3)]
    mask = create_block_mask(lambda b, h, q, kv: q >= kv, None, None, length, length, "cpu")
    attend = torch.compile(flex_attention, backend="flexind", options={"flexind.strict": True})
    out = attend(*tensors, score_mod, mask)
    check_attention(out, *tensors, score_mod=score_mod, block_mask=mask, captures=[table])
"""


def test_training_needs_no_triton(run_python):
    hide_triton = "import sys\nsys.modules['triton'] = None\n"
    assert "trained" in run_python(f"{hide_triton}{TRAIN}\ntrain(torch.float32)\nprint('trained')")


def test_a_missing_compiler_is_named(run_python, tmp_path):
    script = f"{TRAIN}\ntry:\n    train(torch.float32)\nexcept Exception as error:\n    print(error)"
    printed = run_python(script, CXX=str(tmp_path / "absent"), TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    assert "No working C++ compiler" in printed


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_narrower_vector_units(run_python, capability):
    if capability == "avx2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the other tests already use this machine's only x86 vector unit, if it has one")
    script = f"{TRAIN}\ntrain(torch.bfloat16)\nprint(torch._inductor.cpu_vec_isa.pick_vec_isa().bit_width())"
    assert int(run_python(script, ATEN_CPU_CAPABILITY=capability)) == {"avx2": 256, "default": 0}[capability]


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs two vector units")
@pytest.mark.slow
def test_two_vector_units_share_a_cache_folder(run_python, tmp_path):
    for capability in ("avx512", "avx2"):
        script = f"{TRAIN}\ntrain(torch.float32)\nprint('trained')"
        variables = {"ATEN_CPU_CAPABILITY": capability, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
        assert "trained" in run_python(script, **variables)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_is_linear_in_the_length(run_python):
    script = """
from pathlib import Path

import torch
from raw_calls import RawCall
from test_cpu import DEVICE, B, H, KV, Q, band, cpu, qkv, run, Mod

def peak_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

def train(length):
    run(RawCall(DEVICE, *qkv(length, length, 1, 1, 1), mask_mod=Mod(band(B, H, Q, KV).node)))

torch.set_num_threads(32)
train(1000)
before = peak_bytes()
train(2**18)
print(peak_bytes() - before)
"""
    tensor_bytes = 2**18 * 16 * 4
    assert int(run_python(script)) < 32 * tensor_bytes
