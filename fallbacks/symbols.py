"""Which size symbols generated code may name, and how the others follow from the inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.codegen.wrapper import WrapperLine
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import FloorDiv

from flexind.fallbacks import compat


class UnboundSymbolError(RuntimeError):
    """A kernel needs a size that the graph's inputs do not determine."""


def enclosing_graphs() -> Iterator[Any]:
    """The graph being compiled, then those that it is a branch or a loop of."""
    graph: Any = V.graph
    while graph is not None:
        yield graph
        graph = getattr(graph, "parent", None)


@dataclass
class LateLines(WrapperLine):
    """Lines of a package that are made as the wrapper is printed. Only then has a C++ wrapper its prologue."""

    make: Callable[[], Iterable[str]]

    def codegen(self, code: Any) -> None:
        for line in self.make():
            compat.write_for_package(code, line)


def is_assigned(wrapper: Any, symbol: sympy.Symbol) -> bool:
    """Whether Inductor's prologue gives the symbol a value. Which ones it solves for depends on the torch version."""
    root = getattr(wrapper, "get_root_graph", lambda: wrapper)()
    return any(re.search(rf"\b{symbol} = ", one.prefix.getrawvalue()) for one in (wrapper, root))


def require_bound(wrapper: Any, user: str, expressions: Iterable[sympy.Expr]) -> None:
    """Data-dependent symbols are left to Inductor's scheduler, which puts a launch after their definitions."""
    used = {symbol for expression in expressions for symbol in expression.free_symbols}
    doubtful = used - set(free_unbacked_symbols(list(used))) - _input_extents()
    if doubtful and V.aot_compilation:
        doubtful -= solve(input_sizes()).keys()

    def check() -> list[str]:
        for symbol in sorted(doubtful, key=str):
            if not is_assigned(wrapper, symbol):
                sources = V.graph.sizevars.shape_env.var_to_sources.get(symbol)
                named = f"{symbol} ({sources[0].name})" if sources else symbol
                raise UnboundSymbolError(f"{user} needs the size {named}, which no input of the graph determines")
        return []

    if doubtful:
        wrapper.writeline(LateLines(check))


def input_buffers() -> dict[int, ir.InputBuffer]:
    """The tensor inputs of the outermost graph, by position."""
    *_, graph = enclosing_graphs()
    numbered = enumerate(map(graph.graph_inputs_original.get, graph.graph_inputs))
    return {number: buffer for number, buffer in numbered if isinstance(buffer, ir.InputBuffer)}


def input_sizes() -> dict[sympy.Symbol, sympy.Expr]:
    """For each size of an input, the C++ that reads it, and the expression that it equals."""
    return {
        sympy.Symbol(f"{buffer.get_name()}.sizes()[{axis}]", integer=True): sympy.sympify(size)
        for buffer in input_buffers().values()
        for axis, size in enumerate(buffer.get_size())
    }


def _input_extents() -> set[sympy.Expr]:
    extents: set[sympy.Expr] = set()
    for graph in enclosing_graphs():
        for value in graph.graph_inputs.values():
            if isinstance(value, ir.TensorBox):
                extents.update(value.get_size(), value.maybe_get_stride() or ())
            elif isinstance(value, sympy.Expr):
                extents.add(value)
    return extents


def solve(observed: Mapping[sympy.Symbol, sympy.Expr]) -> dict[sympy.Symbol, sympy.Expr]:
    """Integer formulas for the symbols of the inputs' sizes. Each uses only those before it.

    `observed` maps a name for each size at run time to its expression, such as 2*s0 - 1.
    """
    solved: dict[sympy.Symbol, sympy.Expr] = {}
    plain_first = sorted(observed.items(), key=lambda item: not item[1].is_Symbol)
    for _ in {symbol for size in observed.values() for symbol in size.free_symbols}:
        for value, size in plain_first:
            unknown = size.free_symbols - solved.keys()
            if len(unknown) == 1 and (line := size.as_poly(*unknown)) and line.degree() == 1:
                slope, offset = line.all_coeffs()
                solved[unknown.pop()] = FloorDiv(value - offset, slope)
    return solved
