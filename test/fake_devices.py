"""GPUs that exist only as properties. On their fake tensors the whole backend runs, up to the wrapper's text.

Use them in a process of their own: torch caches what it learns of a device.
"""

import contextlib
import ctypes
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.device_interface import get_interface_for_device
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.codegen.cpp_wrapper_gpu import DeferredTritonCallWrapper
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses import FakeTensorMode


@dataclass(frozen=True)
class Card:
    device: str
    properties: SimpleNamespace
    capability: object
    """As Inductor reports it."""
    hip: str | None = None


def _cuda_properties(name, major, minor, multiprocessors, shared_bytes, wave_size):
    return SimpleNamespace(
        name=name,
        gcnArchName=name,
        major=major,
        minor=minor,
        multi_processor_count=multiprocessors,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=wave_size,
        total_memory=80 << 30,
        shared_memory_per_block=min(shared_bytes, 64 << 10),
        shared_memory_per_block_optin=shared_bytes,
        L2_cache_size=40 << 20,
    )


_PVC = SimpleNamespace(
    name="Intel(R) Data Center GPU Max 1550",
    gpu_subslice_count=64,
    multi_processor_count=64,
    local_mem_size=128 << 10,
    sub_group_sizes=[16, 32],
    max_work_group_size=1024,
    total_memory=64 << 30,
    has_fp64=True,
)

CARDS = {
    "a100": Card("cuda:0", _cuda_properties("NVIDIA A100", 8, 0, 108, 166912, 32), 80),
    "h100": Card("cuda:0", _cuda_properties("NVIDIA H100", 9, 0, 132, 232448, 32), 90),
    "mi300x": Card("cuda:0", _cuda_properties("gfx942:sramecc+:xnack-", 9, 4, 304, 65536, 64), "gfx942", hip="7.0.0"),
    "pvc": Card("xpu:0", _PVC, {"architecture": 13136561920}),
}


def _lend_device_guard(kind):
    """Even fake tensors need a guard for their kind of device. The CPU's does nothing."""
    c10 = ctypes.CDLL(Path(torch.__file__).parent / "lib/libc10.so")
    guards = (ctypes.c_void_p * 16).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[{"cuda": 1, "xpu": 12}[kind]] = guards[0]


@contextlib.contextmanager
def installed(card):
    """The device answers as the card meanwhile. Gives a function that makes fake tensors on it."""
    kind = torch.device(card.device).type
    module, interface = getattr(torch, kind), get_interface_for_device(kind)
    capability = (card.properties.major, card.properties.minor) if kind == "cuda" else card.capability
    answers = [
        (module, "get_device_properties", card.properties),
        (module, "get_device_capability", capability),
        (module, "current_device", 0),
        (module, "is_bf16_supported", True),
        (interface, "is_bf16_supported", True),
        (interface, "get_device_properties", card.properties),
        (interface, "get_compute_capability", card.capability),
        (interface.Worker, "get_device_properties", card.properties),
        (scheduler, "has_triton", True),
        (compile_fx, "has_triton", True),
        (torch.utils._triton, "triton_hash_with_backend", "fake"),
        (PythonWrapperCodegen, "generate_and_run_autotune_block", None),
        (DeferredTritonCallWrapper, "generate", None),
    ]
    DeviceProperties.create.cache_clear()
    _lend_device_guard(kind)
    with contextlib.ExitStack() as stack:
        for owner, name, answer in answers:
            stack.enter_context(mock.patch.object(owner, name, return_value=answer))
        stack.enter_context(mock.patch.object(torch.version, "hip", card.hip))
        stack.enter_context(config.patch(fx_graph_cache=False, compile_threads=1, joint_graph_constant_folding=False))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        mode = FakeTensorMode(allow_non_fake_inputs=True)

        def empty(*sizes, dtype=torch.bfloat16):
            with mode:
                return torch.empty(sizes, dtype=dtype, device=card.device)

        yield empty


class _Generated(BaseException):
    """Carries a wrapper's text past every handler of the compiler."""


def wrapper_of(compile_and_call):
    """The first wrapper that the call generates. Nothing is loaded or run."""
    generate = GraphLowering.codegen

    def stop(graph):
        raise _Generated(generate(graph)[0].value)

    torch.compiler.reset()
    try:
        with mock.patch.object(GraphLowering, "codegen", stop):
            compile_and_call()
    except _Generated as generated:
        return generated.args[0]
    raise AssertionError("no wrapper was generated")
