"""The prologue of a package: it derives the size symbols from the inputs, and checks the inputs against them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, override

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.common import get_device_op_overrides
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.utils import is_gpu
from torch._inductor.virtualized import V
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from flexind.fallbacks import symbols

_HEADER = Path(__file__).with_suffix(".h")

_Ranges = Mapping[sympy.Symbol, ValueRanges]


def check_package_inputs(device: torch.device, not_zero: Sequence[sympy.Expr] = ()) -> None:
    """Under AOTInductor, makes the graph being lowered refuse inputs that it was not compiled for."""
    if V.aot_compilation and V.graph.cpp_wrapper and not V.graph.is_const_graph:
        _Prologue(device, not_zero)


class _Prologue(ir.ExternKernel):
    def __init__(self, device: torch.device, not_zero: Sequence[sympy.Expr]) -> None:
        self.not_zero = [sympy.sympify(size) for size in not_zero]
        # Without a device, the scheduler would free buffers here that a C++ kernel not yet printed still reads.
        super().__init__(None, ir.NoneLayout(device=device), [])
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def has_side_effects(self) -> bool:
        return True

    @override
    def decide_layout(self) -> None:
        """Called as lowering ends. Afterwards Inductor narrows ranges only to tune, as when it picks a way to sum."""
        self.ranges = dict(V.graph.sizevars.shape_env.var_to_range)

    @override
    def codegen(self, wrapper: Any) -> None:
        if _HEADER.name in wrapper.src_to_kernel:
            return
        wrapper.src_to_kernel[_HEADER.name] = "flexind_inputs"
        wrapper.define_kernel("flexind_inputs", _HEADER.read_text(), gpu=False)
        inputs = symbols.input_buffers()
        layouts = [buffer.get_layout() for buffer in inputs.values()]
        extents = [sympy.sympify(extent) for layout in layouts for extent in (*layout.size, *layout.stride)]
        symbols.require_bound(wrapper, "the package", extents)
        wrapper.lines.insert(0, symbols.LateLines(lambda: _lines(wrapper, inputs, self.ranges)))


def _lines(wrapper: Any, inputs: Mapping[int, ir.InputBuffer], ranges: _Ranges) -> Iterator[str]:
    for number, buffer in inputs.items():
        rank, dtype, device = len(buffer.get_size()), buffer.get_dtype(), buffer.get_device_or_error().type
        kind = f"{rank}, {wrapper.codegen_dtype(dtype)}, aoti_torch_device_type_{device}()"
        described = f"a {rank}-D {dtype} tensor on {device}"
        yield f'flexind_inputs::check_kind({number}, {buffer.get_name()}, {kind}, "{described}");'
    # Inductor 2.11 solves in floating point, where a third of 3*s - 1 may come out short, and tries one order only.
    solved = symbols.solve(symbols.input_sizes())
    for symbol, formula in solved.items():
        yield f"{'' if symbols.is_assigned(wrapper, symbol) else 'int64_t '}{symbol} = {cexpr(formula)};"
    if is_gpu(wrapper.device):  # A copy belongs on the caller's stream.
        guard = get_device_op_overrides(wrapper.device).cpp_aoti_stream_guard()
        yield f"{guard} flexind_stream_guard(stream, this->device_idx_);"
    for number, buffer in inputs.items():
        axes = zip(buffer.get_size(), buffer.get_stride(), strict=True)
        if dimensions := ", ".join(_dimension(ranges, *extents) for extents in axes):
            written = str(buffer.get_name() in V.graph.mutated_inputs).lower()
            yield f"flexind_inputs::conform({number}, {buffer.get_name()}, {{{dimensions}}}, {written});"
    sizes = (size for node in V.graph.operations if isinstance(node, _Prologue) for size in node.not_zero)
    for size in dict.fromkeys(map(V.graph.sizevars.simplify, sizes)):
        if size.free_symbols and size.free_symbols <= solved.keys():
            yield f"flexind_inputs::check_not_zero({cexpr(size)});"


def _dimension(known: _Ranges, *extents: sympy.Expr) -> str:
    size, stride = (V.graph.sizevars.simplify(sympy.sympify(extent)) for extent in extents)
    # Export compiles for sizes from 2 up, and promises that 0 and 1 behave alike.
    ranges = {s: ValueRanges(0, known[s].upper) if known[s].lower <= 2 else known[s] for s in size.free_symbols}
    bounds = bound_sympy(size, ranges)
    least, most = max(bounds.lower, 0), min(bounds.upper, torch.iinfo(torch.int64).max)
    return f"{{{cexpr(size)}, {cexpr(stride)}, {least}, {most}}}"
