"""The operations that a printer must know. Every other one is composed from these."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Primitive:
    """Operands are bool, int32, int64, float32 or float64. Other dtypes only enter or leave a "load" or a "cast"."""

    meaning: Callable[..., Any]
    """The torch function that defines it. Integers wrap around, and NaN passes through minimum and maximum."""
    compares: bool = False
    """It yields a bool, and not its operands' dtype."""


PRIMITIVES = {
    # Integers and floats.
    "add": Primitive(torch.add),
    "sub": Primitive(torch.sub),
    "mul": Primitive(torch.mul),
    "abs": Primitive(torch.abs),
    "minimum": Primitive(torch.minimum),
    "maximum": Primitive(torch.maximum),
    "eq": Primitive(torch.eq, compares=True),
    "lt": Primitive(torch.lt, compares=True),
    "le": Primitive(torch.le, compares=True),
    # Floats.
    "div": Primitive(torch.div),
    "floor": Primitive(torch.floor),
    "sqrt": Primitive(torch.sqrt),
    "exp": Primitive(torch.exp),
    "exp2": Primitive(torch.exp2),
    "log": Primitive(torch.log),
    "log2": Primitive(torch.log2),
    "sin": Primitive(torch.sin),
    "cos": Primitive(torch.cos),
    "tanh": Primitive(torch.tanh),
    "erf": Primitive(torch.erf),
    # Integers. The dividend is never negative and the divisor always positive, so any machine division will do.
    "floordiv": Primitive(operator.floordiv),
    "mod": Primitive(operator.mod),
    # Integers. The count is below the width; "shr" keeps the sign.
    "shl": Primitive(operator.lshift),
    "shr": Primitive(operator.rshift),
    # Integers and bools.
    "and": Primitive(operator.and_),
    "or": Primitive(operator.or_),
    "xor": Primitive(operator.xor),
    # A bool, then two values of any dtype.
    "where": Primitive(torch.where),
}
