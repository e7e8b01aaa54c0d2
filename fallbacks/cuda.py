"""NVIDIA kernels: a cubin with the facts that launcher.h needs, and its call from Python."""

from __future__ import annotations

import ctypes
import functools
import os
import shlex
import struct
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._inductor import codecache

from flexind.fallbacks import background, elf
from flexind.fallbacks.signature import Signature, Slot
from flexind.templates.problem import Unsupported

LAUNCHER = Path(__file__).with_name("launcher.h")
_BINDING = LAUNCHER.with_name("launcher_binding.h")

# These mirror launcher.h.
_WORD, _INT32, _FLOAT32, _ALIGNED_POINTER, _TENSOR_MAP = range(5)
_MAX_DEVICES, _MAX_VALUES, _MAX_MAPS, _MAX_RANK = 64, 512, 32, 5
_PARAMETER_FIELDS = 5 + _MAX_RANK

# Triton's metadata numbers element types as the device does. The driver's CUtensorMapDataType differs in three.
_DRIVER_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}


@dataclass(frozen=True)
class Binary:
    """The fields of a flexind_kernel."""

    name: str
    cubin: bytes
    parameters: tuple[tuple[int, ...], ...]
    numbers: tuple[int, ...]
    """From parameter_count to dependent."""


class _Kernel(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("cubin", ctypes.c_char_p),
        ("parameters", ctypes.c_char_p),
        ("numbers", ctypes.c_int32 * 7),
        ("functions", ctypes.c_void_p * _MAX_DEVICES),
    )


def _parameter(slot: Slot, maps: list[dict[str, Any]]) -> tuple[int, ...]:
    if slot.kind == "descriptor":
        meta = maps.pop(0)
        element_type = _DRIVER_ELEMENT_TYPES.get(meta["elem_type"], meta["elem_type"])
        fields = [_TENSOR_MAP, element_type, meta["elem_size"], meta["swizzle"], len(slot.box), *meta["block_size"]]
    elif slot.kind == "pointer":
        fields = [_ALIGNED_POINTER if slot.aligned else _WORD]
    else:
        fields = [{torch.int32: _INT32, torch.float32: _FLOAT32}.get(slot.dtype, _WORD)]
    return (*fields, *[0] * (_PARAMETER_FIELDS - len(fields)))


def binary(signature: Signature, arch: int) -> Binary:
    name = signature.kernel.name
    if len(signature.words) > _MAX_VALUES or sum(slot.kind == "descriptor" for slot in signature.slots) > _MAX_MAPS:
        raise Unsupported(f"{name} takes more than {_MAX_VALUES} values or {_MAX_MAPS} tensor maps")
    meta, cubin = background.finish(signature, arch)
    if meta.global_scratch_size or meta.profile_scratch_size:
        raise Unsupported(f"{name} needs Triton's own scratch memory, as it does under a profiler or sanitizer")
    maps = list(meta.tensordesc_meta or ())
    parameters = tuple(_parameter(slot, maps) for slot in signature.slots)
    launch = (32 * meta.num_warps, meta.shared, meta.num_ctas, meta.launch_cooperative_grid, meta.launch_pdl)
    return Binary(meta.name, cubin, parameters, (len(parameters), arch, *map(int, launch)))


@functools.cache
def binder() -> Callable[[tuple[Any, ...]], Callable[..., None]]:
    """Built with the C compiler and headers that Triton needs too. Inductor's builder would first probe the CPU."""
    text = f"#include <Python.h>\n{LAUNCHER.read_text()}{_BINDING.read_text()}"
    source = Path(codecache.write(text, "c", extra=sysconfig.get_config_var("SOABI"))[1])
    library = source.with_suffix(".so")
    if not (library.exists() and elf.is_whole(library.read_bytes())):
        includes = f"-I{sysconfig.get_path('include')}", f"-I{sysconfig.get_config_var('INCLUDEPY')}"
        with tempfile.TemporaryDirectory(dir=source.parent) as folder:
            built = Path(folder, library.name)
            flags = ["-O1", "-shared", "-fPIC", "-pthread", *includes, str(source), "-o", str(built), "-ldl"]
            subprocess.run([*shlex.split(os.environ.get("CC") or "cc"), *flags], check=True)
            built.replace(library)
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("flexind_bind", ctypes.PyDLL(str(library))))


def start(signature: Signature, arch: int) -> Callable[[], Callable[..., None]]:
    """Starts compiling. The result waits, and gives a function of the grid, addresses and numbers."""
    background.start(signature, arch)
    return lambda: binder()(_state(binary(signature, arch), signature))


def _state(binary: Binary, signature: Signature) -> tuple[Any, ...]:
    """What launcher_binding.h reads, and then the kernel itself, to keep it alive."""
    table = b"".join(struct.pack(f"{_PARAMETER_FIELDS}i", *fields) for fields in binary.parameters)
    kernel = _Kernel(binary.name.encode(), binary.cubin, table, binary.numbers)
    reals = bytes(word is not None and word.is_floating_point for word in signature.words)
    return ctypes.addressof(kernel), reals, torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream, kernel
