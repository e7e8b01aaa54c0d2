"""Compiles that race, die or meet a damaged cache still end in a right result."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import CPU, GPU, TRITON
from oracle import check_attention
from torch.nn.attention.flex_attention import flex_attention

SCRIPT = f"""
import torch
from torch.nn.attention.flex_attention import flex_attention

q, k, v = torch.randn(3, 1, 2, 128, 64, device={GPU or "cpu"!r}, dtype=torch.bfloat16).unbind()
out = torch.compile(flex_attention, backend="flexind", options={{"flexind.strict": True}})(q, k, v)
torch.testing.assert_close(out.double(), (q.double() @ k.double().mT / 8).softmax(-1) @ v.double(), atol=0.02, rtol=0)
"""


def start(cache):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-c", SCRIPT]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True)


def finish(process):
    _, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors


def holds_a_kernel_source(cache):
    sources = (path for pattern in ("*/*.cpp", "*/*.py") for path in cache.glob(pattern))
    return any("flexind_" in path.read_text() for path in sources)


@pytest.mark.slow
def test_a_cache_survives_a_kill_two_writers_and_damage(tmp_path):
    victim = start(tmp_path)
    while victim.poll() is None and not holds_a_kernel_source(tmp_path):
        time.sleep(0.02)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()
    assert victim.returncode == -signal.SIGKILL

    for process in [start(tmp_path), start(tmp_path)]:
        finish(process)

    graphs = [
        path for folder in ("fxgraph", "aotautograd") for path in (tmp_path / folder).rglob("*") if path.is_file()
    ]
    binaries = [
        path for kind in ("*.so", "*.cubin") for path in tmp_path.rglob(kind) if b"flexind" in path.read_bytes()
    ]
    assert graphs and binaries
    for entries in (graphs, binaries):
        for path in entries:
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 8])
        finish(start(tmp_path))


def test_threads_compile_and_train_at_once(native):
    compiled = native.compile(flex_attention)

    def train(inputs):
        check_attention(compiled(*inputs), *inputs)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, [native.qkv(batch=batch, requires_grad=True) for batch in (1, 2, 1)]))


def test_tracing_never_waits_for_the_autograd_thread_of_a_gpu(monkeypatch):
    """That thread may be waiting for the compile lock, to compile another thread's backward."""
    run, waits = torch.autograd._engine_run_backward, []

    def note(*arguments, **named):
        waits.append(torch.autograd.is_multithreading_enabled())
        return run(*arguments, **named)

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", note)
    CPU.compile(flex_attention)(*CPU.qkv(requires_grad=True))
    assert waits and not any(waits)


@pytest.mark.parametrize(
    "version, message",
    [
        ("2.9.1+cpu", "ImportError: flexind needs torch 2.11 or newer, and this is torch 2.9.1+cpu"),
        ("2.17.0.dev1", "UserWarning: flexind supports torch 2.11 to 2.16, and this is torch 2.17.0.dev1. If it fails"),
    ],
)
def test_an_unsupported_torch_gets_one_message_before_any_other_failure(run_python, version, message):
    script = f"""
import sys, warnings, torch
torch.__version__ = {version!r}
sys.modules["torch.nn.attention.flex_attention"] = None
warnings.filterwarnings("error", "flexind")
import flexind
try:
    flexind.create_block_mask
except Exception as error:
    print(type(error).__name__, error, sep=": ")
"""
    assert run_python(script).startswith(message)


def test_an_old_triton_is_named(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.5.1+git0")
    with pytest.raises(Exception, match=r"it needs Triton 3\.6 or newer, and this is Triton 3\.5\.1"):
        TRITON.compile(flex_attention, inductor={"fx_graph_cache": False})(*TRITON.qkv())
