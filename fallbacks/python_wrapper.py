"""Prints a launch into Inductor's Python wrapper."""

from __future__ import annotations

from collections.abc import Sequence

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen, pexpr

from flexind.fallbacks import runtime
from flexind.fallbacks.signature import Signature, Value


def write_call(wrapper: PythonWrapperCodegen, signature: Signature, values: Sequence[Value], arch: int | None) -> None:
    definition = _definition(signature, arch)
    if definition not in wrapper.src_to_kernel:
        wrapper.src_to_kernel[definition] = f"{signature.kernel.name}_{wrapper.next_kernel_suffix()}"
        wrapper.add_import_once("from flexind.fallbacks import runtime as flexind_runtime")
        wrapper.define_kernel(wrapper.src_to_kernel[definition], definition, gpu=False)
    wrapper.writeline(f"{wrapper.src_to_kernel[definition]}({print_values(signature, values, arch)})")


def print_values(signature: Signature, values: Sequence[Value], arch: int | None) -> str:
    address = ".data_ptr()" if runtime.takes_addresses(signature.kernel, arch) else ""
    return ", ".join(
        value.codegen_reference() + address if isinstance(value, ir.IRNode) else _number(value, word)
        for value, word in zip(values, signature.words, strict=True)
    )


def _number(value: sympy.Expr | float, dtype: torch.dtype | None) -> str:
    if isinstance(value, float):
        return repr(value) if abs(value) < float("inf") else f"float('{value}')"
    return f"float({pexpr(value)})" if dtype is not None and dtype.is_floating_point else pexpr(value)


def _definition(signature: Signature, arch: int | None) -> str:
    kernel = signature.kernel
    source = repr(kernel.source) if "'''" in kernel.source else f"r'''{kernel.source.rstrip()}\n'''"
    slots = "".join(f"    flexind_runtime.Slot{tuple(slot)},\n" for slot in signature.slots)
    return (
        "flexind_runtime.load(flexind_runtime.Signature("
        f"flexind_runtime.Kernel({kernel.name!r}, {kernel.language!r}, {source}, {kernel.options!r}), (\n"
        f"{slots})), arch={arch}, compiler=async_compile)"
    )
