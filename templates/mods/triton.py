"""Prints nodes as a `@triton.jit` function, which Triton and Gluon kernels can both call."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import torch

from flexind.templates.entry import Function, Value, view
from flexind.templates.launch import Scalar
from flexind.templates.mods.build import Term, constant
from flexind.templates.mods.loops import ScatterLoop, reroll
from flexind.templates.mods.program import INDICES, Mod, Node, Scatter, in_order
from flexind.templates.problem import Unsupported
from flexind.templates.tensor import Sizes, Tensor

_LIBRARY = "flexind.templates.mods.triton_library"
_HELPERS = ("hardware_tanh", "maximum_of_sums", "minimum_of_sums", "scatter_add", "scatter_max", "tanh")
_SIGNATURES = {
    "score": ("score_mod", ("score", *INDICES)),
    "mask": ("mask_mod", INDICES),
    "grad": ("score_grad", ("score", *INDICES, "grad", "live")),
}
_TYPES = {
    torch.bool: "int1",
    torch.float8_e4m3fn: "float8e4nv",
    torch.float8_e5m2: "float8e5",
    torch.float8_e4m3fnuz: "float8e4b8",
    torch.float8_e5m2fnuz: "float8e5b16",
}
_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "eq": "==",
    "lt": "<",
    "le": "<=",
    "shl": "<<",
    "shr": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
}
# Triton's fp32 "/" and sqrt may be an ulp or two off, which a comparison or a floor turns into a whole step.
_ROUNDED = {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn"}


class BoundMod(NamedTuple):
    """A kernel calls `function(*arguments, captures)`. Arguments are scalars, or tiles that broadcast together."""

    function: Value
    captures: Value


def bind(mod: Mod, sizes: Sizes, kind: Literal["score", "mask", "grad"], *, fast: bool = False) -> BoundMod:
    """The function returns the mod's result and its fault. A gradient also adds its scatters where `live`."""
    name, arguments = _SIGNATURES[kind]
    results = (mod.result, mod.fault or constant(False, torch.bool).node)
    return bind_nodes(name, arguments, results, sizes, scatters=mod.scatters, fast=fast)


def bind_nodes(
    name: str,
    arguments: Sequence[str],
    results: Sequence[Node],
    sizes: Sizes,
    *,
    scatters: Sequence[Scatter] = (),
    fast: bool = False,
) -> BoundMod:
    """The function returns the tuple of `results`, each no larger than the arguments it depends on.

    With scatters, an argument is named "live". `fast` allows NVIDIA's tanh instruction, which is good to 11 bits.
    """
    roots = [*results, *(node for scatter in scatters for node in (*scatter.indices, scatter.value))]
    if missing := frozenset().union(*(root.depends_on for root in roots)) - set(arguments):
        raise ValueError(f"{name} reads {sorted(missing)}, which are not among its arguments {list(arguments)}")
    loops = reroll(scatters)
    nodes = in_order([*results, *(node for loop in loops for node in (*loop.scatter.indices, loop.scatter.value))])
    printer = _Printer(sizes, nodes, fast)
    printer.assign(node for node in nodes if node.depends_on <= set(arguments))
    for loop in loops:
        printer.scatter(loop)
    printer.lines.append(f"return ({' '.join(printer.typed(result) + ',' for result in results)})")
    text = f"({', '.join([*arguments, 'captures'])}):\n" + "".join(f"    {line}\n" for line in printer.lines)
    name = f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    imports = tuple(f"from {_LIBRARY} import {helper}" for helper in _HELPERS if f" {helper}(" in text)
    return BoundMod(Function(name, f"@triton.jit\ndef {name}{text}", imports), tuple(printer.captures))


def _type(dtype: torch.dtype) -> str:
    if dtype.itemsize == 1 and dtype.is_floating_point and dtype not in _TYPES:
        raise Unsupported(f"a mod uses {dtype}, which Triton lacks")
    return "tl." + _TYPES.get(dtype, str(dtype).removeprefix("torch."))


def _may_negate(node: Node) -> bool:
    """Whether LLVM may compute the value by a negation."""
    return node.op in ("add", "sub", "mul", "where", "cast")


def _literal(value: bool | int | float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def under_a_step(nodes: Iterable[Node]) -> set[Node]:
    """Those whose last bit may decide a comparison or a floor. They are computed exactly."""
    return set(in_order(node for node in nodes if node.op == "floor" or not node.dtype.is_floating_point))


class _Printer:
    def __init__(self, sizes: Sizes, nodes: list[Node], fast: bool) -> None:
        self.sizes, self.fast = sizes, fast
        self.lines: list[str] = []
        self.captures: dict[Value, int] = {}
        self.names: dict[Node, str] = {}
        self.under_a_step = under_a_step(nodes)

    def assign(self, nodes: Iterable[Node], indent: str = "") -> None:
        for node in nodes:
            if node.op == "argument":
                self.names[node] = node.value
            elif node.op != "constant":
                self.names[node] = f"t{len(self.lines)}"
                self.lines.append(f"{indent}{self.names[node]} = {self.expression(node)}")

    def scatter(self, loop: ScatterLoop) -> None:
        scatter, indent = loop.scatter, "    " * (loop.count > 1)
        if indent:
            self.lines.append(f"for {loop.counter} in range({loop.count}):")
        self.assign((n for n in in_order([*scatter.indices, scatter.value]) if loop.counter in n.depends_on), indent)
        address = self.address(scatter.target, scatter.indices, writes=True)
        self.lines.append(f"{indent}scatter_{scatter.combine}({address}, {self.typed(scatter.value)}, live)")

    def capture(self, value: Value) -> str:
        return f"captures[{self.captures.setdefault(value, len(self.captures))}]"

    def typed(self, node: Node) -> str:
        if node.op != "constant":
            return self.names[node]
        if node.dtype == torch.float64:  # A cast would round the literal to fp32 first, and Gluon lacks tl.full.
            return f"(tl.cast(0, tl.float64) + {_literal(node.value)})"
        return f"tl.cast({_literal(node.value)}, {_type(node.dtype)})"

    def address(self, tensor: Tensor, indices: Sequence[Node], *, writes: bool = False) -> str:
        """Terms that vary over less of the tile come first, so that fewer sums are as large as the tile."""
        strided = view(tensor, self.sizes, writes=writes)
        name = self.capture(strided)
        terms = [f"{name}.base"]
        for axis in sorted(range(len(indices)), key=lambda axis: len(indices[axis].depends_on & {"q", "kv"})):
            if strided.strides[axis] != 0:
                step = "" if strided.strides[axis] == 1 else f" * tl.cast({name}.strides[{axis}], tl.int64)"
                terms.append(self.typed(indices[axis]) + step)
        return " + ".join(terms)

    def expression(self, node: Node) -> str:
        if node.op == "size":
            # The interpreter types a parameter by its value, and not as it is declared. So it does a stride.
            return f"tl.cast({self.capture(Scalar(node.value, node.dtype))}, {_type(node.dtype)})"
        if node.op == "load":
            return f"tl.load({self.address(node.value, node.args)})"
        operands = [self.typed(arg) for arg in node.args]
        if node.op == "cast":
            return f"tl.cast({operands[0]}, {_type(node.dtype)})"
        if node.op in ("floordiv", "mod"):
            left, right = (f"tl.cast({operand}, tl.uint{8 * node.dtype.itemsize})" for operand in operands)
            return f"tl.cast({left} {'//' if node.op == 'floordiv' else '%'} {right}, {_type(node.dtype)})"
        if node.op in _ROUNDED and node.dtype == torch.float32 and node in self.under_a_step:
            return f"{_ROUNDED[node.op]}({', '.join(operands)})"
        if node.op in _INFIX:
            return self.infix(node)
        if node.op == "tanh":
            hardware = self.fast and node.dtype == torch.float32 and node not in self.under_a_step
            return f"{'hardware_tanh' if hardware else 'tanh'}({operands[0]})"
        if node.op in ("minimum", "maximum") and node.dtype.is_floating_point:
            operands.append("propagate_nan=tl.PropagateNan.ALL")
        elif node.op in ("minimum", "maximum") and node.dtype == torch.int32 and any(map(_may_negate, node.args)):
            return f"{node.op}_of_sums({', '.join(operands)})"
        return f"tl.{node.op}({', '.join(operands)})"

    def infix(self, node: Node) -> str:
        left, right = node.args
        if node.op == "div" and node.dtype == torch.float32 and 1e-30 < abs(Term(right).constant or 0) < 1e30:
            return f"{self.names[left]} * {1 / right.value!r}"
        # Comparisons make tensors of literals before they promote, which would round an fp64 one.
        plain = left.dtype in (torch.int32, torch.float32) and node.op not in ("shl", "shr")
        texts = (_literal(arg.value) if plain and arg.op == "constant" else self.typed(arg) for arg in node.args)
        return f" {_INFIX[node.op]} ".join(texts)
