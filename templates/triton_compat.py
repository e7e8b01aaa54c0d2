"""Every difference between the Triton versions that we support."""

from __future__ import annotations

from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin, shared_memory_descriptor
from triton.experimental.gluon.language._semantic import GluonCallerContext
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])


@cache
def mend_interpreter() -> None:
    if triton.knobs.runtime.interpret:
        from triton.runtime import interpreter

        (_mend_loop_bounds if VERSION < (3, 7) else _mend_masks)(interpreter)


def _mend_masks(interpreter: Any) -> None:
    """Triton 3.9 holds a broadcast comparison as integers, and then refuses those as the mask of a load or store."""
    builder = interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def bools(mask: Any) -> Any:
        return interpreter.TensorHandle(mask.data.astype(bool), mask.dtype)

    def load_under_bools(self: Any, pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        return load(self, pointers, bools(mask), *rest, **named)

    def store_under_bools(self: Any, pointers: Any, value: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        return store(self, pointers, value, bools(mask), *rest, **named)

    builder.create_masked_load, builder.create_masked_store = load_under_bools, store_under_bools


def _mend_loop_bounds(interpreter: Any) -> None:
    """Triton 3.6 calls int() on a one-element array for a loop's bounds, which NumPy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


@builtin
def _reduce_add(descriptor: Any, coordinates: Any, buffer: Any, _semantic: Any = None) -> None:
    where = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, where, buffer.handle)


@builtin
def share_functions_with_workers(_semantic: Any = None, _generator: Any = None) -> None:
    """Gluon names a function by its workers' warps, and would translate it again for the default partition."""
    _generator.caller_context = GluonCallerContext(_semantic.builder.options.num_warps)


# Gluon's names. The old ones raise in later versions.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_add = getattr(tma, "async_atomic_add", _reduce_add)
thread_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = getattr(shared_memory_descriptor, "reinterpret", None) or shared_memory_descriptor._reinterpret


@triton.constexpr_function
def _columns_layout(rows_type: tl.block_type) -> gl.SliceLayout | None:
    return gl.SliceLayout(0, rows_type.layout.parent) if hasattr(rows_type, "layout") else None


@triton.jit
def columns_beside(rows: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """0, 1, ... along a tile that has these rows, in either language."""
    layout: tl.constexpr = _columns_layout(rows.type)
    return tl.arange(0, count) if layout is None else gl.arange(0, count, layout)
