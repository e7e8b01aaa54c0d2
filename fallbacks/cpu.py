"""C++ kernels, built by Inductor's tool chain and called from Python."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor.async_compile import AsyncCompile, get_compile_threads
from torch._inductor.codecache import CppCodeCache, CppPythonBindingsCodeCache

from flexind.fallbacks import elf
from flexind.fallbacks.signature import Signature

_CTYPES = {
    None: ctypes.c_void_p,
    torch.int32: ctypes.c_int32,
    torch.int64: ctypes.c_int64,
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
}


class _DamagedError(OSError):
    """The library is gone now, so the next attempt to load it builds it."""


class _Libraries(CppCodeCache):
    """The flags and precompiled header of Inductor's own kernels, without bindings that take no double or status."""

    cpp_compile_command_flags = CppPythonBindingsCodeCache.cpp_compile_command_flags
    _get_uncompiled_header = CppPythonBindingsCodeCache._get_uncompiled_header

    @classmethod
    def _load_library(cls, path: str, key: str) -> Any:
        if not elf.is_whole(Path(path).read_bytes()):
            Path(path).unlink(missing_ok=True)
            raise _DamagedError(f"{path} was cut short")
        return super()._load_library(path, key)


def start(signature: Signature, compiler: AsyncCompile) -> Callable[[], Callable[..., None]]:
    """Starts the build. The result waits for it, and gives a function of addresses and numbers."""
    submit = compiler.submit if get_compile_threads() > 1 else None
    library = _Libraries.load_async(signature.kernel.source, submit_fn=submit)

    def finish() -> Callable[..., None]:
        prototype = ctypes.CFUNCTYPE(ctypes.c_char_p, *(_CTYPES[word] for word in signature.words))
        try:
            loaded = library()
        except _DamagedError:
            loaded = library()
        function = prototype((signature.kernel.name, loaded))

        def call(*values: float) -> None:
            if message := function(*values):
                raise RuntimeError(message.decode())

        return call

    return finish
