"""Runs each test on the kernels that this machine can run."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

GPU = "cuda" if torch.cuda.is_available() else "xpu" if torch.xpu.is_available() else None

# Triton reads this once, when it is imported. A test that cross-compiles does so through `run_python`.
if GPU is None:
    os.environ["TRITON_INTERPRET"] = "1"


@dataclass(frozen=True)
class Target:
    name: str
    device: str
    template: str
    dtype: torch.dtype = torch.float32
    """A dtype and a head dim that reach the target's fastest kernels."""
    head_dim: int = 16

    def options(self, **options):
        options = {"strict": True, "template": self.template} | options
        return {f"flexind.{name}": value for name, value in options.items()}

    def compile(self, function, *, dynamic=False, fullgraph=True, inductor=None, **options):
        """Compiles with flexind.strict, so that a fallback fails the test."""
        options = self.options(**options) | (inductor or {})
        return torch.compile(function, backend="flexind", dynamic=dynamic, fullgraph=fullgraph, options=options)

    def randn(self, *sizes, dtype=None, requires_grad=False):
        return torch.randn(sizes).to(self.device, dtype or self.dtype).requires_grad_(requires_grad)

    def qkv(self, q_len=128, kv_len=None, *, batch=1, heads=2, kv_heads=None, head_dim=None, **kwargs):
        head_dim = head_dim or self.head_dim
        kv_sizes = (batch, kv_heads or heads, q_len if kv_len is None else kv_len, head_dim)
        return [self.randn(*sizes, **kwargs) for sizes in ((batch, heads, q_len, head_dim), kv_sizes, kv_sizes)]


CPU = Target("cpu", "cpu", "auto")
if GPU is None:
    TRITON = Target("interpreter", "cpu", "portable")
    TARGETS = [CPU, TRITON]
else:
    TRITON = Target("portable", GPU, "portable")
    TARGETS = [CPU, TRITON, Target("gpu", GPU, "auto", torch.bfloat16, 64)]


@pytest.fixture(params=TARGETS, ids=lambda target: target.name)
def target(request):
    return request.param


@pytest.fixture(params=[target for target in TARGETS if target.template == "auto"], ids=lambda target: target.name)
def native(request):
    """The targets that users run, for tests of what lies above the kernels."""
    return request.param


@pytest.fixture
def run_python(tmp_path):
    """Runs a script in a fresh process, outside Triton's interpreter, and returns what it printed."""

    def run(source, *arguments, python=sys.executable, **variables):
        script = tmp_path / "script.py"
        script.write_text(source)
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path} | variables
        done = subprocess.run([python, script, *map(str, arguments)], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the exhaustive sweeps")
    parser.addoption("--draws", type=int, default=3, help="how many problems the property test draws for each target")
    parser.addoption("--layers", type=int, default=2, help="how many layers of a pretrained model to keep; 0 keeps all")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: an exhaustive sweep, run with --slow")
    config.addinivalue_line("markers", "slow_interpreted: slow in Triton's interpreter only")
    config.addinivalue_line("markers", "drawn: runs for each `seed` below --draws")
    config.addinivalue_line(
        "markers", "any_torch: depends little on torch's version, so CI runs it on the newest alone"
    )
    config.addinivalue_line("markers", "gpu: needs a GPU")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("drawn"):
        metafunc.parametrize("seed", range(metafunc.config.getoption("--draws")))


def pytest_runtest_setup(item):
    interpreted = GPU is None and hasattr(item, "callspec") and item.callspec.params.get("target") is TRITON
    slow = item.get_closest_marker("slow") or (interpreted and item.get_closest_marker("slow_interpreted"))
    if slow and not item.config.getoption("--slow"):
        pytest.skip("run with --slow")
    if item.get_closest_marker("gpu") and GPU is None:
        pytest.skip("needs a GPU")
