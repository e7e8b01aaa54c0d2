"""The generated entry point of a Triton or Gluon kernel: flat parameters in, one call to the template's body.

A template passes a tree of tuples and NamedTuples. Its `Pointer`, `Descriptor` and `Scalar` leaves become parameters;
Python numbers, strings and None become constants; a `Function` is printed above the entry and passed by name.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import sympy
import torch

from flexind.templates.launch import Kernel, L2Policy, Launch, Parameter, Pointer, Scalar
from flexind.templates.tensor import Size, Sizes, Tensor

Value = Any
"""A field of a record: a leaf of the tree in the template, and Triton's value for it in the kernel."""

_VECTOR_BYTES = 16
_SCALAR_TYPES = {torch.int32: "int32", torch.int64: "int64", torch.float32: "float32", torch.float64: "float64"}


@dataclass(frozen=True)
class Function:
    """A printed `@triton.jit` function, with the import lines that it needs."""

    name: str
    source: str
    imports: tuple[str, ...] = ()


@dataclass(frozen=True)
class Multiple:
    """`scalar * factor`, multiplied inside the kernel so that Triton's analysis sees the alignment."""

    scalar: Scalar
    factor: int


class View(NamedTuple):
    """A strided tensor inside a kernel. Strides are int64, or the constants 0 and 1."""

    base: Value
    strides: tuple[Value, ...]


def view(tensor: Tensor, sizes: Sizes, *, writes: bool = False) -> View:
    vector = _VECTOR_BYTES // tensor.dtype.itemsize

    def stride(size: Size, step: Size) -> Value:
        if size == 1:
            return 0
        if step in (0, 1):
            return int(step)
        if sizes.known(sympy.Eq(sympy.Mod(step, vector), 0)):
            return Multiple(Scalar(sympy.sympify(step) // vector, torch.int64), vector)
        return Scalar(step, torch.int64)

    return View(Pointer(tensor, writes), tuple(map(stride, tensor.sizes, tensor.strides)))


class _Printer:
    def __init__(self) -> None:
        self.parameters: list[tuple[str, Parameter]] = []
        self.imports = {"import triton", "import triton.language as tl"}
        self.functions: dict[str, str] = {}

    def imported(self, thing: Any) -> str:
        self.imports.add(f"from {thing.__module__} import {thing.__name__}")
        return str(thing.__name__)

    def print(self, tree: Value, name: str) -> str:
        if isinstance(tree, Parameter):
            self.parameters.append((f"{name}_{len(self.parameters)}", tree))
            return self.parameters[-1][0]
        if isinstance(tree, Multiple):
            return f"{self.print(tree.scalar, name)} * {tree.factor}"
        if isinstance(tree, Function):
            self.imports.update(tree.imports)
            self.functions[tree.name] = tree.source
            return tree.name
        if hasattr(tree, "_fields"):
            fields = (
                self.print(value, name if isinstance(tree, View) else key) for key, value in tree._asdict().items()
            )
            return f"{self.imported(type(tree))}({', '.join(fields)})"
        if isinstance(tree, tuple):
            return f"({''.join(self.print(item, name) + ', ' for item in tree)})"
        if tree is None or isinstance(tree, int | float | str):
            return repr(tree)
        raise TypeError(f"{name}: a kernel cannot take {tree!r}")


def triton_launch(
    name: str,
    body: Any,
    arguments: dict[str, Value],
    grid: tuple[Size, ...],
    *,
    language: Literal["triton", "gluon"] = "triton",
    shared: bool = False,
    l2_policy: L2Policy | None = None,
    **options: int | bool | str,
) -> Launch:
    """A launch of `flexind_<name>`, which calls the jit function `body` with these keyword arguments."""
    printer = _Printer()
    call = "".join(f"        {key}={printer.print(tree, key)},\n" for key, tree in arguments.items())
    callee = printer.imported(body.fn)
    if language == "gluon":
        printer.imports.add("from triton.experimental import gluon")
    scalars = {key: f": tl.{_SCALAR_TYPES[p.dtype]}" for key, p in printer.parameters if isinstance(p, Scalar)}
    signature = ", ".join(key + scalars.get(key, "") for key, _ in printer.parameters)
    entry = (
        f"@{language}.jit(do_not_specialize={list(scalars)})\n"
        f"def flexind_{name}({signature}):\n"
        f"    {callee}(\n{call}    )\n"
    )
    source = "\n\n".join(["\n".join(sorted(printer.imports)) + "\n", *printer.functions.values(), entry])
    kernel = Kernel(f"flexind_{name}", language, source, tuple(sorted(options.items())), l2_policy)
    return Launch(kernel, tuple(parameter for _, parameter in printer.parameters), grid, shared)
