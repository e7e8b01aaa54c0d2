"""The machine and the software at hand: the `info` command, and the heading of every measurement."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import platform
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch

import flexind

_VARIABLE_PREFIXES = "FLEXIND_", "TORCHINDUCTOR_", "TRITON_", "ATEN_", "OMP_"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    facts = environment()
    lines = (f"{name + ':':<16}{value}" for name, value in facts.items())
    print(json.dumps(facts, indent=1) if arguments.json else "\n".join(lines))
    return 0


def environment() -> dict[str, str]:
    # Read first, because Inductor sets some of them as it starts.
    variables = " ".join(f"{key}={text}" for key, text in os.environ.items() if key.startswith(_VARIABLE_PREFIXES))
    probes: dict[str, Callable[[], object]] = {
        "flexind": lambda: f"{importlib.metadata.version('flexind')} in {Path(flexind.__file__).parent}",
        "torch": lambda: f"{torch.__version__} (CUDA {torch.version.cuda}, ROCm {torch.version.hip})",
        "Triton": lambda: importlib.import_module("triton").__version__,
        "Python": platform.python_version,
        "system": platform.platform,
        "CPU": lambda: _device_name(torch.device("cpu")),
        "C++ compiler": _cpp_compiler,
        "GPUs": _gpus,
        "options": lambda: flexind.config,
        "cache": lambda: importlib.import_module("torch._inductor.runtime.cache_dir_utils").cache_dir(),
        "variables": lambda: variables,
    }
    return {name: _answer(probe) for name, probe in probes.items()}


def headline(device: torch.device) -> str:
    return f"{_device_name(device)}, torch {torch.__version__}"


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "xpu" if torch.xpu.is_available() else "cpu"
    parser.add_argument("--device", type=_device, default=default, help="cpu, cuda, cuda:1, xpu (default: %(default)s)")


def _device(text: str) -> torch.device:
    if not re.fullmatch(r"(cpu|cuda|xpu)(:(0|[1-9]\d?))?", text.lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is none of cpu, cuda, cuda:N, xpu and xpu:N")
    device = torch.device(text.lower())
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        raise argparse.ArgumentTypeError(f"torch finds no device {device}")
    return device


def _answer(probe: Callable[[], object]) -> str:
    try:
        return str(probe()) or "none"
    except Exception as error:
        return f"unavailable ({type(error).__name__}: {error})"


def _device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def _cpp_compiler() -> str:
    from torch._inductor.cpp_builder import get_cpp_compiler

    compiler = get_cpp_compiler()
    answer = subprocess.run([compiler, "--version"], capture_output=True, text=True, errors="replace")
    return (answer.stdout or answer.stderr or compiler).splitlines()[0]


def _gpus() -> str:
    from flexind.lowerings.device import describe_device

    counts = {kind: torch.get_device_module(kind).device_count() for kind in ("cuda", "xpu")}
    devices = [torch.device(kind, index) for kind, count in counts.items() for index in range(count)]
    return "; ".join(f"{_device_name(device)}, {describe_device(device)}" for device in devices)
