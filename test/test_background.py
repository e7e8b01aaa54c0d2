"""The order in which NVIDIA's kernels compile, and the guess at a backward's kernels. Nothing here reaches Triton."""

import multiprocessing
import sys
import threading

import pytest
import torch
from torch._inductor import config, ir
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from flexind.fallbacks import background, cuda, runtime
from flexind.lowerings import operands
from flexind.templates.device import Device, Vendor
from flexind.templates.launch import Kernel, Launch


@pytest.fixture
def on_an_h100(monkeypatch):
    """CPU tensors pass for its own, as autograd needs a device that exists."""
    card = Device(Vendor.NVIDIA, "sm_90", 132, 227 << 10, 32, 50 << 20)
    monkeypatch.setattr(operands, "describe_device", lambda _: card)
    monkeypatch.setattr(runtime, "nvidia_arch", lambda _: 90)
    monkeypatch.setattr(ir, "is_unaligned", lambda _: False)


@pytest.fixture
def parsed(monkeypatch, on_an_h100):
    """The names of the kernels that were started. "broken" fails, "homeless" fails once, "slow" outlasts the test."""
    names, over = [], threading.Event()

    def compile_by_name(signature, arch, after_front_end):
        names.append(name := signature.kernel.name)
        if name == "broken":
            raise SyntaxError(name)
        if name == "homeless" and names.count(name) == 1:
            raise FileNotFoundError
        if name == "slow":
            after_front_end()
            over.wait(60)
        return name

    monkeypatch.setattr(background, "_compile", compile_by_name)
    monkeypatch.setattr(background.jit, "function", lambda kernel: None)
    monkeypatch.setattr(background, "threads", threads := type(background.threads)())
    usual_seconds = sys.getswitchinterval()
    yield names
    over.set()
    threads._pool.shutdown()
    background.start.cache_clear()
    assert sys.getswitchinterval() == usual_seconds


def launch(name, language="triton"):
    return Launch(Kernel(name, language, ""), ())


def compiled(name):
    return background.finish(runtime.Signature.of(launch(name)), 90)


@pytest.mark.parametrize(
    ("threads", "first", "order"),
    [(8, "slow", ["slow", "broken", "plan"]), (2, "slow", ["slow", "plan"]), (8, "cached", ["cached", "plan"])],
)
def test_expected_kernels_only_join_others_on_spare_threads(parsed, threads, first, order):
    with config.patch(compile_threads=threads):
        runtime.compile_ahead([launch("plan"), launch(first, "gluon")], None, [launch("broken", "gluon")])
    assert parsed == order


def test_errors_reach_the_caller_unless_a_second_attempt_mends_them(parsed):
    with pytest.raises(SyntaxError, match="broken"):
        compiled("broken")
    with pytest.raises(SyntaxError, match="broken"):
        compiled("broken")
    assert parsed.count("broken") == 2
    assert compiled("homeless") == "homeless"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own():
    def use_a_thread():
        assert background.threads.submit(int).result() == 0

    use_a_thread()
    child = multiprocessing.get_context("fork").Process(target=use_a_thread, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


LATE = """
import threading
from flexind.fallbacks.threads import threads

def serve():
    threading.main_thread().join()
    print(threads.submit(abs, -7).result())

threading.Thread(target=serve).start()
"""


def test_a_thread_that_outlives_the_main_one_can_compile(run_python):
    assert run_python(LATE).strip() == "7"


SCORE_MODS = {
    "none": lambda table: None,
    "softcap": lambda table: lambda score, b, h, q, kv: torch.tanh(score),
    "trained table": lambda table: lambda score, b, h, q, kv: score + table[h, q - kv + 2048],
}


@pytest.mark.parametrize("name", SCORE_MODS)
@config.patch(fx_graph_cache=False)
@torch._functorch.config.patch(enable_autograd_cache=False)
def test_a_forward_expects_the_kernels_of_its_backward(monkeypatch, on_an_h100, name):
    pytest.importorskip("triton")
    started, expected = [], []
    monkeypatch.setattr(background, "start", lambda signature, _: started.append(signature))
    monkeypatch.setattr(background, "start_if_spare", lambda signature, _: expected.append(signature))
    monkeypatch.setattr(cuda, "start", lambda *_: lambda: lambda *values: None)
    inputs = [torch.empty(2, 2048, 16, 64, dtype=torch.bfloat16).transpose(1, 2).requires_grad_() for _ in range(3)]
    mask = create_block_mask(lambda b, h, q, kv: q >= kv, None, None, 2048, 2048, "cpu")
    score_mod = SCORE_MODS[name](torch.zeros(16, 4096, requires_grad=True))
    out = torch.compile(flex_attention, backend="flexind", options={"flexind.strict": True})(*inputs, score_mod, mask)
    started.clear()
    out.backward(torch.empty_like(out))
    assert started == expected and started[0].kernel.name == "flexind_hopper_backward"
