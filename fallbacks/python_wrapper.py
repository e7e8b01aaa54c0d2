"""Prints a launch into Inductor's Python wrapper."""

from __future__ import annotations

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen, pexpr

from flexind.fallbacks import runtime
from flexind.fallbacks.signature import Address, Call, Signature


def write_call(wrapper: PythonWrapperCodegen, call: Call) -> None:
    definition = _definition(call.signature, call.arch)
    if definition not in wrapper.src_to_kernel:
        wrapper.src_to_kernel[definition] = f"{call.signature.kernel.name}_{wrapper.next_kernel_suffix()}"
        wrapper.add_import_once("from flexind.fallbacks import runtime as flexind_runtime")
        wrapper.define_kernel(wrapper.src_to_kernel[definition], definition, gpu=False)
    wrapper.writeline(guarded(f"{wrapper.src_to_kernel[definition]}({print_values(call)})", call.unless_zero))


def guarded(statement: str, unless_zero: sympy.Expr, *conditions: str) -> str:
    condition = " and ".join([*conditions, *([] if unless_zero == 1 else [f"({pexpr(unless_zero)})"])])
    return f"if {condition}: {statement}" if condition else statement


def print_values(call: Call) -> str:
    by_address = runtime.takes_addresses(call.signature.kernel, call.arch)

    def tensor(address: Address) -> str:
        return _address(address) if by_address else str(address.node.codegen_reference())

    pairs = zip(call.values, call.signature.words, strict=True)
    return ", ".join(tensor(value) if isinstance(value, Address) else _number(value, word) for value, word in pairs)


def _address(address: Address) -> str:
    node = address.node
    # Making a view only to ask for its address would cost a microsecond.
    starts_with_buffer = isinstance(node, ir.ReinterpretView) and node.layout.offset == 0
    start = f"{node.get_name() if starts_with_buffer else node.codegen_reference()}.data_ptr()"
    return start if address.offset_bytes == 0 else f"{start} + ({pexpr(address.offset_bytes)})"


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
        f"flexind_runtime.Kernel({kernel.name!r}, {kernel.language!r}, {source}, {kernel.options!r}, "
        f"{kernel.l2_policy!r}), (\n"
        f"{slots})), arch={arch}, compiler=async_compile)"
    )
