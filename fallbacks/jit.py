"""Triton and Gluon kernels: from text to a jit function, a binary for any target, or an ordinary launch."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._inductor.codecache import PyCodeCache, write
from torch._inductor.utils import _type_of

from flexind.fallbacks.l2_policy import with_policy
from flexind.fallbacks.signature import Signature, Slot
from flexind.templates.device import Device, Vendor
from flexind.templates.launch import Kernel, Launch


class Target(NamedTuple):
    """The fields of Triton's GPUTarget."""

    backend: str
    arch: int | str
    warp_size: int


def function(kernel: Kernel) -> Any:
    # A module holds either interpreted or compiled functions, and Inductor keeps it for the process.
    module = PyCodeCache.load(kernel.source, extra=os.environ.get("TRITON_INTERPRET", ""))
    return getattr(module, kernel.name)


def options(kernel: Kernel) -> dict[str, Any]:
    # Inductor changes Triton's default for fusion through the environment. The checks for overflow are
    # dropped again unless `debug` is set, but building them takes a tenth of the front end's time.
    return {"enable_fp_fusion": True, "sanitize_overflow": False, **dict(kernel.options)}


def types(signature: Signature) -> dict[str, str]:
    """Triton's type for each parameter, by name."""
    names = function(signature.kernel).arg_names
    return {name: _type(slot, signature.kernel) for name, slot in zip(names, signature.slots, strict=True)}


def _type(slot: Slot, kernel: Kernel) -> str:
    element = _type_of(slot.dtype).removeprefix("*")
    if slot.kind != "descriptor":
        return f"*{element}" if slot.kind == "pointer" else element
    if kernel.language == "triton":
        return f"tensordesc<{element}{list(slot.box)}>"
    from triton.experimental.gluon import language as gl
    from triton.language import str_to_ty

    layout = gl.NVMMASharedLayout.get_default_for(list(slot.box), str_to_ty(element, None))
    return f"tensordesc<{element}{list(slot.box)},{layout!r}>"


def alignments(signature: Signature) -> dict[tuple[int], list[list[Any]]]:
    slots = enumerate(signature.slots)
    return {(index,): [["tt.divisibility", 16]] for index, slot in slots if slot.kind == "pointer" and slot.aligned}


def compile_for(signature: Signature, target: Target, after_front_end: Callable[[], None] = lambda: None) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    if signature.kernel.language == "gluon":
        from triton.experimental.gluon._runtime import GluonASTSource as Source
    else:
        from triton.compiler import ASTSource as Source

    def compile_with(report: Callable[[], None], **more: Any) -> Any:
        class Reporting(Source):
            def make_ir(self, *arguments: Any) -> Any:
                module = super().make_ir(*arguments)
                report()
                return module

        source = Reporting(function(signature.kernel), types(signature), {}, alignments(signature))
        return triton.compile(source, target=GPUTarget(*target), options=options(signature.kernel) | more)

    if signature.kernel.l2_policy is None or triton.knobs.compilation.store_binary_only:
        return compile_with(after_front_end)
    # Triton takes a kernel's PTX from a file.
    ptx = compile_with(lambda: None).asm["ptx"]
    _, path = write(with_policy(ptx, signature.kernel.l2_policy), "ptx")
    return compile_with(after_front_end, ir_override=path)


def cross_compile(launch: Launch, device: Device) -> Any:
    """Triton's CompiledKernel for an NVIDIA or AMD device. It needs neither that device nor tensors."""
    if device.vendor is Vendor.NVIDIA:
        target = Target("cuda", int(device.arch.removeprefix("sm_")), device.wave_size)
    elif device.vendor is Vendor.AMD:
        target = Target("hip", device.arch, device.wave_size)
    else:
        raise ValueError(f"only NVIDIA and AMD devices can be compiled for from afar, not {device.vendor.value}")
    return compile_for(Signature.of(launch), target)


def launcher(signature: Signature) -> Callable[..., None]:
    """A function of the grid, tensors and numbers, which goes through Triton's own launch or its interpreter."""
    entry, settings = function(signature.kernel), options(signature.kernel)

    def call(x: int, y: int, z: int, *values: torch.Tensor | float) -> None:
        if x and y and z:
            remaining = iter(values)
            entry[x, y, z](*(_take(slot, remaining) for slot in signature.slots), **settings)

    return call


def _wide(value: int) -> Any:
    """Triton's interpreter ignores a parameter's annotation, so offsets from a small stride would wrap at 2**31."""
    import triton

    if not triton.knobs.runtime.interpret:
        return value
    from triton.runtime.interpreter import TensorHandle, np, tl

    return tl.tensor(TensorHandle(np.array([value], np.int64), tl.int64), tl.int64)


def _take(slot: Slot, values: Iterator[Any]) -> Any:
    value = next(values)
    if slot.kind == "scalar":
        return _wide(value) if slot.dtype == torch.int64 else value
    tensor = value if value.dtype == slot.dtype else value.view(slot.dtype)
    if slot.kind == "pointer":
        return tensor
    from triton.tools.tensor_descriptor import TensorDescriptor

    sizes, strides = ([next(values) for _ in slot.box] for _ in range(2))
    # A dimension of size 1 may have any stride, and Triton checks it all the same.
    outer = [16 if size == 1 else stride for size, stride in zip(sizes[:-1], strides, strict=False)]
    return TensorDescriptor(tensor, sizes, [*outer, 1], list(slot.box))
