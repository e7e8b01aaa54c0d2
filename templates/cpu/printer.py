"""Prints a `Mod` as the C++ struct that mods.h describes, in the primitives of lanes.h."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from enum import Enum

import torch

from flexind.templates.cpu.source import Parameters, Struct, braces, cpp_type, indented
from flexind.templates.mods.program import Mod, Node, Scatter, in_order
from flexind.templates.mods.rectangles import RectangleTests
from flexind.templates.tensor import Tensor

_KEYWORDS = {"and": "bit_and", "or": "bit_or", "xor": "bit_xor"}
_ARGUMENTS = {"score": "in.score", "grad": "in.grad"}


class _Stage(Enum):
    """How often a value is computed."""

    ROW = "a scalar, once for each query row"
    KEYS = "lanes, once for all rows of a tile"
    SCORES = "lanes, for every row"


def _has_lanes(node: Node) -> bool:
    return not node.depends_on.isdisjoint(("kv", "score", "grad"))


def _stage(node: Node) -> _Stage:
    if not _has_lanes(node):
        return _Stage.ROW
    return _Stage.KEYS if node.depends_on <= {"b", "kv"} else _Stage.SCORES


def _literal(value: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return str(bool(value)).lower()
    if not dtype.is_floating_point:
        # The most negative integer has no literal.
        text = f"{int(value) + 1}LL - 1" if value == -(2**63) else str(int(value))
    elif math.isnan(value):
        text = "std::numeric_limits<double>::quiet_NaN()"
    else:
        text = repr(float(value)).replace("inf", "kInfinity<double>")
    return f"Wide<{cpp_type(dtype)}>({text})"


class _Printer:
    def __init__(self, mod: Mod, struct: Struct, parameters: Parameters, targets: Sequence[Tensor]) -> None:
        self.mod, self.struct, self.parameters, self.targets = mod, struct, parameters, targets
        self.nodes = in_order(mod.roots)
        self.names = {node: f"v{number}" for number, node in enumerate(self.nodes)}
        self.members: dict[object, str] = {}

    def member(self, key: object, declared_type: str, value: Tensor | Node) -> str:
        if key not in self.members:
            if isinstance(value, Tensor):
                text = self.parameters.pointer(value)
            else:
                text = self.parameters.scalar(value.value, value.dtype)
            self.members[key] = self.struct.member(declared_type, f"m{len(self.members)}", text)
        return self.members[key]

    def stride(self, tensor: Tensor, axis: int) -> str:
        step = tensor.strides[axis]
        if step in (0, 1):
            return str(step)
        return self.member((tensor, axis), "int64_t", Node("size", torch.int64, value=step))

    def as_lanes(self, node: Node) -> str:
        return self.names[node] if _has_lanes(node) else f"op::splat({self.names[node]})"

    def address(self, base: str, tensor: Tensor, indices: Iterable[Node]) -> list[str]:
        """The base plus all scalar terms, then an axis for each index that has lanes."""
        terms, axes = [base], []
        for axis, index in enumerate(indices):
            if not _has_lanes(index):
                terms.append(f"int64_t({self.names[index]}) * {self.stride(tensor, axis)}")
            else:
                axes.append(f"op::axis({self.names[index]}, {self.stride(tensor, axis)})")
        return [" + ".join(terms), *axes]

    def load(self, tensor: Tensor, indices: Sequence[Node]) -> str:
        base, *axes = self.address(self.member(tensor, f"const {cpp_type(tensor.dtype)}*", tensor), tensor, indices)
        varying = [(index, step) for index, step in zip(indices, tensor.strides, strict=True) if _has_lanes(index)]
        if [step for _, step in varying] == [1]:
            return f"op::gather_contiguous({base}, {self.names[varying[0][0]]})"
        return f"op::gather({base}, {', '.join(axes)})" if axes else f"op::load({base})"

    def expression(self, node: Node) -> str:
        if node.op == "argument":
            return _ARGUMENTS.get(node.value, node.value)
        if node.op == "constant":
            return _literal(node.value, node.dtype)
        if node.op == "size":
            return self.member(node, cpp_type(node.dtype), node)
        if node.op == "load":
            return self.load(node.value, node.args)
        function = f"cast<{cpp_type(node.dtype)}>" if node.op == "cast" else _KEYWORDS.get(node.op, node.op)
        operands = [self.as_lanes(arg) if _has_lanes(node) else self.names[arg] for arg in node.args]
        return f"op::{function}({', '.join(operands)})"

    def assignments(self, nodes: Iterable[Node]) -> list[str]:
        return [f"const auto {self.names[node]} = {self.expression(node)};" for node in nodes]

    def scatter(self, scatter: Scatter) -> str:
        address = ", ".join(self.address("0", scatter.target, scatter.indices))
        number = self.targets.index(scatter.target)
        return f"in.sums[{number}].scatter(in.live, {self.as_lanes(scatter.value)}, {address});"

    def keys_function(self, kept: Sequence[Node]) -> list[str]:
        types = ("Bools" if node.dtype == torch.bool else f"Lanes<Wide<{cpp_type(node.dtype)}>>" for node in kept)
        fields = [f"{declared} {self.names[node]};" for declared, node in zip(types, kept, strict=True)]
        body = [*self.assignments(in_order(kept)), f"return {{{', '.join(self.names[node] for node in kept)}}};"]
        return [
            "struct Keys {",
            *indented(fields),
            "};",
            "Keys keys(int b, Vec<int32_t> kv) const {",
            *indented(body),
            "}",
        ]

    def row_function(self, kept: Sequence[Node]) -> list[str]:
        faults = f"{self.as_lanes(self.mod.fault)}.bits()" if self.mod.fault else "0"
        result = self.as_lanes(self.mod.result)
        inner = [
            *(f"const auto {self.names[node]} = keys.{self.names[node]};" for node in kept),
            *self.assignments(node for node in self.nodes if _stage(node) is _Stage.SCORES),
            *map(self.scatter, self.mod.scatters),
            f"return outcome({result}, {faults});",
        ]
        outer = [
            *self.assignments(node for node in self.nodes if _stage(node) is _Stage.ROW),
            "return [=, *this](const Keys& keys, const Inputs<Real>& in) C10_ALWAYS_INLINE_ATTRIBUTE {",
            *indented(inner),
            "};",
        ]
        return ["C10_ALWAYS_INLINE auto row(int b, int h, int q) const {", *indented(outer), "}"]

    def print(self) -> None:
        used = (arg for node in self.nodes if _stage(node) is _Stage.SCORES for arg in node.args)
        kept = [node for node in dict.fromkeys([*used, *self.mod.roots]) if _stage(node) is _Stage.KEYS]
        functions = [*self.keys_function(kept), *self.row_function(kept)]
        self.struct.lines += functions


def print_bounds(tests: RectangleTests, parameters: Parameters) -> Struct:
    """A struct whose function `of` yields both tests of one rectangle."""
    struct, results = Struct("Bounds"), (tests.may_keep_any, tests.keeps_all)
    printer = _Printer(Mod(*results), struct, parameters, ())
    body = [*printer.assignments(printer.nodes), f"return {braces(printer.names[node] for node in results)};"]
    arguments = ", ".join(f"int {name}" for name in tests.arguments)
    struct.lines += [f"std::pair<bool, bool> of({arguments}) const {{", *indented(body), "}"]
    return struct


def print_mod(name: str, mod: Mod, parameters: Parameters, targets: Sequence[Tensor] = ()) -> Struct:
    """`targets` orders the tensors that the mod scatters into."""
    struct = Struct(name)
    struct.constant("kPresent", True)
    struct.constant("kScoreOnly", mod.depends_on <= {"score", "grad"} and not mod.fault and not mod.scatters)
    struct.constant("kUsesHead", "h" in mod.depends_on)
    _Printer(mod, struct, parameters, targets).print()
    return struct
