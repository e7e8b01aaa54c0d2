"""Torch's pointwise operations in terms of the primitives. A new operation is a new line in one of two tables."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import torch

from flexind.lowerings.mods import special
from flexind.lowerings.mods.special import exp, floor, log, sqrt
from flexind.templates.mods.build import Term, apply, clamp, constant, maximum, minimum, where


def _primitive(op: str) -> Callable[..., Term]:
    return functools.partial(apply, op)


def _ceil(x: Term) -> Term:
    return -floor(-x)


def _trunc(x: Term) -> Term:
    return where(x < 0, _ceil(x), floor(x))


def _is_odd(x: Term) -> Term:
    return (x - 2 * floor(x * 0.5)).eq(1) if x.dtype.is_floating_point else (x & 1).eq(1)


def _round(x: Term, decimals: int = 0) -> Term:
    if not x.dtype.is_floating_point:
        return x
    if decimals:
        return _round(x * 10.0**decimals) / 10.0**decimals
    rest = x - floor(x)
    return where((rest > 0.5) | (rest.eq(0.5) & _is_odd(floor(x))), floor(x) + 1, floor(x))


def _sign(x: Term) -> Term:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _fmod(x: Term, y: Term) -> Term:
    size, step = abs(x), abs(y)
    if x.dtype.is_floating_point:
        # In fp64 the product of an fp32 divisor and the quotient is exact.
        wide_size, wide_step = size.to(torch.float64), step.to(torch.float64)
        rest = wide_size - floor(wide_size / wide_step) * wide_step
        rest = where(size < step, size, where(rest < 0, rest + wide_step, rest).to(x.dtype))
    else:
        rest = size % step
    return where(x < 0, -rest, rest)


def _signs_differ(rest: Term, divisor: Term) -> Term:
    return where(divisor < 0, rest > 0, rest < 0)


def _remainder(x: Term, y: Term) -> Term:
    if not x.dtype.is_floating_point:
        return x % y
    rest = _fmod(x, y)
    return where(_signs_differ(rest, y), rest + y, rest)


def _divide(x: Term, y: Term, rounding_mode: str | None = None) -> Term:
    if x.dtype.is_floating_point:
        if rounding_mode == "floor":
            rest = _fmod(x, y)
            return where(y.eq(0), x / y, _round((x - rest) / y) - _signs_differ(rest, y).to(x.dtype))
        return _trunc(x / y) if rounding_mode else x / y
    if rounding_mode == "floor":
        return x // y
    quotient = abs(x) // abs(y)
    return where((x < 0) ^ (y < 0), -quotient, quotient)


def _by_squaring(base: Term, bits: list[Term]) -> Term:
    result = constant(1, base.dtype)
    for bit in bits:
        result, base = where(bit, result * base, result), base * base
    return result


def _pow(base: Term, exponent: Term) -> Term:
    number, floats = exponent.constant, base.dtype.is_floating_point
    if floats and number is not None and abs(number) == 0.5:
        return sqrt(base) if number > 0 else 1 / sqrt(base)
    if floats and number is not None and abs(number) <= 32 and number == int(number):
        power = _by_squaring(base, [constant(int(abs(number)) >> bit & 1, torch.bool) for bit in range(6)])
        return power if number >= 0 else 1 / power
    if not floats:
        # Any base but 0, 1 and -1 overflows past an exponent of 63, and for those the parity settles the result.
        count = where(exponent > 63, 62 + (exponent & 1), abs(exponent))
        power = _by_squaring(base, [((count >> bit) & 1).eq(1) for bit in range(6)])
        return where((exponent < 0) & ~abs(base).eq(1), 0, power)
    size = apply("exp2", exponent * apply("log2", abs(base)))
    size = where(exponent.eq(0) | abs(base).eq(1), 1, size)
    real = floor(exponent).eq(exponent) | base.eq(-math.inf)
    return where(base < 0, where(real, where(_is_odd(exponent), -size, size), math.nan), size)


def _shift(op: str) -> Callable[[Term, Term], Term]:
    def shift(x: Term, count: Term) -> Term:
        last = 8 * x.dtype.itemsize - 1
        beyond = (count < 0) | (count > last)
        return where(beyond, 0 if op == "shl" else x >> last, apply(op, x, clamp(count, 0, last)))

    return shift


def _clamp(x: Term, min: Term | None = None, max: Term | None = None) -> Term:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _sum(x: Term, y: Term, alpha: float | None = None) -> Term:
    return x + (y if alpha is None else y * alpha)


def _logical(op: str) -> Callable[..., Term]:
    return lambda *operands: apply(op, *(operand.to(torch.bool) for operand in operands))


ARITHMETIC: dict[str, Callable[..., Term]] = {
    **{op: _primitive(op) for op in ("abs", "mul", "minimum", "maximum")},
    **{op: _primitive(op) for op in ("sqrt", "exp", "exp2", "log", "log2", "sin", "cos", "tanh", "erf")},
    **{f"bitwise_{op}": _primitive(op) for op in ("and", "or", "xor")},
    **{op: getattr(special, op) for op in ("log1p", "expm1", "sinh", "cosh", "asinh", "acosh", "atanh", "atan2")},
    **{op: getattr(special, op) for op in ("hypot", "copysign", "erfc", "erfinv", "lgamma", "digamma", "floor")},
    "add": _sum,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "neg": operator.neg,
    "prims::fma": lambda x, y, z: x * y + z,
    "addcmul": lambda x, y, z, value=1: x + y * z * value,
    "addcdiv": lambda x, y, z, value=1: x + y / z * value,
    "div": _divide,
    "true_divide": operator.truediv,
    "floor_divide": functools.partial(_divide, rounding_mode="floor"),
    "remainder": _remainder,
    "fmod": _fmod,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": _pow,
    "ldexp": lambda x, power: x * apply("exp2", power),
    "sign": _sign,
    "sgn": _sign,
    "ceil": _ceil,
    "trunc": _trunc,
    "round": _round,
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "relu": lambda x: maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "log10": lambda x: log(x) / math.log(10),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "atan": lambda x: special.atan2(x, constant(1, x.dtype)),
    "asin": lambda x: special.atan2(x, sqrt((1 - x) * (1 + x))),
    "acos": lambda x: special.atan2(sqrt((1 - x) * (1 + x)), x),
    "bitwise_not": operator.invert,
    "bitwise_left_shift": _shift("shl"),
    "bitwise_right_shift": _shift("shr"),
    "where": _primitive("where"),
}
"""Their operands arrive in the dtype of the result."""

DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
"""Those that have no value for integers when their second operand is zero."""

PREDICATES: dict[str, Callable[..., Term]] = {
    **{op: getattr(operator, op) for op in ("lt", "le", "gt", "ge")},
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor")},
    "logical_not": lambda x: ~x.to(torch.bool),
    "eq": Term.eq,
    "ne": lambda x, y: ~x.eq(y),
    "isnan": lambda x: ~x.eq(x),
    "isinf": lambda x: abs(x).eq(math.inf),
    "signbit": special.signbit,
}
"""Their operands arrive promoted to one dtype."""

ALIASES = {
    **{f"__{op}__": f"bitwise_{op}" for op in ("and", "or", "xor")},
    "approx::tanh": "tanh",  # Of attn-gym's softcap. Templates choose the hardware form where it is accurate enough.
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "truediv": "true_divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "sym_max": "maximum",
    "sym_min": "minimum",
}
"""Other names of the same operations. Python's operators appear on the result of `Tensor.item()`."""
