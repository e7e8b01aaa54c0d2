"""The order in which NVIDIA's kernels compile, and the guess at a backward's kernels. Nothing here reaches Triton."""

import threading

import pytest
import torch
from torch._inductor import config, ir
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from flexind.fallbacks import background, cuda, runtime
from flexind.lowerings import operands
from flexind.templates.device import Device, Vendor


@pytest.fixture
def compiler(monkeypatch):
    """A kernel is its name. "slow" ends when "next" has been parsed, or after a second, and "broken" fails."""
    parsed, released = [], threading.Event()

    def compile_named(name, arch, after_front_end):
        parsed.append(name)
        if name == "broken":
            raise SyntaxError(name)
        if name == "next":
            released.set()
        after_front_end()
        return name != "slow" or released.wait(1)

    monkeypatch.setattr(background, "_compile", compile_named)
    monkeypatch.setattr(background.jit, "function", lambda kernel: None)
    background._expected.clear()
    background._forget_threads()
    yield parsed
    background._expected.clear()
    background._forget_threads()


class Named(str):
    kernel = None


@pytest.mark.parametrize(("threads", "order"), [(1, ["slow"]), (4, ["slow", "broken", "next"])])
def test_expected_kernels_take_only_idle_time_and_free_threads(compiler, threads, order):
    with config.patch(compile_threads=threads):
        for name in ("broken", "next"):
            background.expect(Named(name), 90)
        assert not compiler
        assert background.finish(Named("slow"), 90) == (threads > 1) and compiler == order
        with pytest.raises(SyntaxError, match="broken"):
            background.finish(Named("broken"), 90)


SCORE_MODS = {
    "none": lambda table: None,
    "softcap": lambda table: lambda score, b, h, q, kv: torch.tanh(score),
    "trained table": lambda table: lambda score, b, h, q, kv: score + table[h, q - kv + 2048],
}


@pytest.mark.parametrize("name", SCORE_MODS)
@config.patch(fx_graph_cache=False)
@torch._functorch.config.patch(enable_autograd_cache=False)
def test_a_forward_expects_the_kernels_of_its_backward(monkeypatch, name):
    """CPU tensors pass for an H100's, as autograd needs a device that exists."""
    pytest.importorskip("triton")
    started, expected = [], []
    monkeypatch.setattr(
        operands, "describe_device", lambda _: Device(Vendor.NVIDIA, "sm_90", 132, 227 << 10, 32, 50 << 20)
    )
    monkeypatch.setattr(runtime, "nvidia_arch", lambda _: 90)
    monkeypatch.setattr(ir, "is_unaligned", lambda _: False)
    monkeypatch.setattr(background, "start", lambda signature, _: started.append(signature))
    monkeypatch.setattr(background, "expect", lambda signature, _: expected.append(signature))
    monkeypatch.setattr(cuda, "start", lambda *_: lambda: lambda *values: None)
    inputs = [torch.empty(2, 2048, 16, 64, dtype=torch.bfloat16).transpose(1, 2).requires_grad_() for _ in range(3)]
    mask = create_block_mask(lambda b, h, q, kv: q >= kv, None, None, 2048, 2048, "cpu")
    score_mod = SCORE_MODS[name](torch.zeros(16, 4096, requires_grad=True))
    out = torch.compile(flex_attention, backend="flexind", options={"flexind.strict": True})(*inputs, score_mod, mask)
    started.clear()
    out.backward(torch.empty_like(out))
    assert started == expected and started[0].kernel.name == "flexind_hopper_backward"
