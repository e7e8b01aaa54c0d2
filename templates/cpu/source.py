"""Assembles a self-contained C++ kernel: the headers that it needs, a struct of its arguments, and the entry point."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch

from flexind.templates.launch import Kernel, Launch, Parameter, Pointer, Scalar
from flexind.templates.problem import Unsupported
from flexind.templates.tensor import Size, Tensor

_TYPES = {
    torch.bool: "bool",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.int16: "int16_t",
    torch.uint16: "uint16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float8_e4m3fn: "c10::Float8_e4m3fn",
    torch.float8_e4m3fnuz: "c10::Float8_e4m3fnuz",
    torch.float8_e5m2: "c10::Float8_e5m2",
    torch.float8_e5m2fnuz: "c10::Float8_e5m2fnuz",
    torch.bfloat16: "c10::BFloat16",
    torch.float16: "c10::Half",
    torch.float32: "float",
    torch.float64: "double",
}
_OWN_INCLUDE = re.compile(r'^#include "(\w+)\.h"$', re.MULTILINE)


def cpp_type(dtype: torch.dtype) -> str:
    if dtype not in _TYPES:
        raise Unsupported(f"the CPU kernels cannot read {dtype}")
    return _TYPES[dtype]


def braces(items: Iterable[str]) -> str:
    return "{" + ", ".join(items) + "}"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


@dataclass
class Parameters:
    """The entry point's parameters. Sizes and strides are always among them, so one kernel serves every shape."""

    values: list[Parameter] = field(default_factory=list)
    declarations: list[str] = field(default_factory=list)

    def _add(self, value: Parameter, declared_type: str) -> str:
        name = f"p{len(self.values)}"
        self.values.append(value)
        self.declarations.append(f"{declared_type} {name}")
        return name

    def pointer(self, tensor: Tensor, *, writes: bool = False) -> str:
        return f"static_cast<{cpp_type(tensor.dtype)}*>({self._add(Pointer(tensor, writes), 'void*')})"

    def scalar(self, value: Size | float, dtype: torch.dtype = torch.int64) -> str:
        return self._add(Scalar(value, dtype), cpp_type(dtype))

    def strided(self, tensor: Tensor, *, writes: bool = False, rank: int | None = None) -> str:
        """The initialiser of a struct that holds an address and the first `rank` strides."""
        return braces([self.pointer(tensor, writes=writes), braces(map(self.scalar, tensor.strides[:rank]))])


@dataclass
class Struct:
    """An aggregate's definition, and the initialiser that fills it from the entry point's parameters."""

    name: str
    lines: list[str] = field(default_factory=list)
    values: list[str] = field(default_factory=list)

    def constant(self, name: str, value: bool | int) -> None:
        self.lines.append(f"static constexpr {type(value).__name__} {name} = {str(value).lower()};")

    def member(self, declared_type: str, name: str, value: str) -> str:
        self.lines.append(f"{declared_type} {name};")
        self.values.append(value)
        return name

    def nest(self, inner: Struct, name: str) -> None:
        self.lines += inner.definition()
        self.member(inner.name, name, braces(inner.values))

    def definition(self) -> list[str]:
        return [f"struct {self.name} {{", *indented(self.lines), "};"]


@cache
def _headers(name: str) -> dict[str, str]:
    """The header after all that it includes. Guards let kernels share a translation unit."""
    text = Path(__file__).with_name(f"{name}.h").read_text(encoding="utf-8")
    included = {key: value for other in _OWN_INCLUDE.findall(text) for key, value in _headers(other).items()}
    guard = f"FLEXIND_CPU_{name.upper()}_H"
    body = _OWN_INCLUDE.sub("", text.replace("#pragma once\n", ""))
    return {**included, name: f"#ifndef {guard}\n#define {guard}\n{body}#endif\n"}


def cpp_launch(purpose: str, header: str, function: str, call: Struct, parameters: Parameters) -> Launch:
    """A launch that fills `call` and hands it to `function`, whose template arguments may name `Call`."""
    definition = "\n".join(call.definition())
    signature = ", ".join(parameters.declarations)
    values = "".join(f"      {value},\n" for value in call.values)
    digest = hashlib.sha256(f"{function}{definition}{signature}{values}".encode()).hexdigest()[:12]
    name = f"flexind_{purpose}_{digest}"
    entry = f"""
namespace flexind::cpu::{name} {{
namespace {{
{definition}
}}  // namespace
}}  // namespace flexind::cpu::{name}

extern "C" C10_EXPORT const char* {name}({signature}) {{
  using namespace flexind::cpu;
  using flexind::cpu::{name}::Call;
  const Call call{{
{values}  }};
  return flexind::cpu::report(flexind::cpu::{function}, call);
}}
"""
    source = "#include <torch/csrc/inductor/cpp_prefix.h>\n" + "".join(_headers(header).values()) + entry
    return Launch(Kernel(name, "cpp", source), tuple(parameters.values))
