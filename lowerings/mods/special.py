"""Transcendental functions composed from the primitives, each about as accurate as its dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence

import sympy
import torch

from flexind.templates.mods.build import Term, apply, clamp, constant, maximum, minimum, where

# Stirling's series is exact to fp64 from here on.
_STIRLING_FROM = 10
_BERNOULLI = [float(sympy.bernoulli(2 * k)) for k in range(1, 8)]


def exp(x: Term) -> Term:
    return apply("exp", x)


def log(x: Term) -> Term:
    return apply("log", x)


def sqrt(x: Term) -> Term:
    return apply("sqrt", x)


def floor(x: Term) -> Term:
    return apply("floor", x) if x.dtype.is_floating_point else x


def signbit(x: Term) -> Term:
    return (x < 0) | (1 / x < 0) if x.dtype.is_floating_point else x < 0


def copysign(x: Term, sign: Term) -> Term:
    return where(signbit(sign), -abs(x), abs(x))


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def _steps(x: Term, single: int, double: int) -> range:
    return range(double if x.dtype == torch.float64 else single)


def log1p(x: Term) -> Term:
    near = x / (x + 2)
    series = 2 * near * _polynomial(near * near, [1 / (2 * k + 1) for k in _steps(x, 5, 10)])
    return where(abs(x) < 0.25, series, log(x + 1))


def expm1(x: Term) -> Term:
    series = x * _polynomial(x, [1 / math.factorial(k + 1) for k in _steps(x, 7, 13)])
    return where(abs(x) < 0.3, series, exp(x) - 1)


def cosh(x: Term) -> Term:
    root = exp(abs(x) * 0.5)  # exp(x) itself overflows before cosh does.
    return root * 0.5 * root + 0.5 / root / root


def sinh(x: Term) -> Term:
    return cosh(x) * apply("tanh", x)


def hypot(x: Term, y: Term) -> Term:
    # The direct formula is exact on small integers, where masks compare it. Powers of two keep its squares finite.
    largest = maximum(abs(x), abs(y))
    step = 2.0 ** (600 if x.dtype == torch.float64 else 80)
    scale = where(largest > step**0.5, 1 / step, where(largest < step**-0.5, step, constant(1, x.dtype)))
    x, y = x * scale, y * scale
    return where(abs(x).eq(math.inf) | abs(y).eq(math.inf), math.inf, sqrt(x * x + y * y) / scale)


def asinh(x: Term) -> Term:
    size = abs(x)
    near = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return copysign(where(size > 1e9, log(size) + math.log(2), near), x)


def acosh(x: Term) -> Term:
    return where(x > 1e9, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


def atanh(x: Term) -> Term:
    return 0.5 * (log1p(x) - log1p(-x))


def atan2(y: Term, x: Term) -> Term:
    low, high = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    ratio = where(low.eq(high), (high > 0).to(x.dtype), low / high)
    far = ratio > math.tan(math.pi / 8)
    near = where(far, (ratio - 1) / (ratio + 1), ratio)
    angle = near * _polynomial(near * near, [(-1) ** k / (2 * k + 1) for k in _steps(x, 9, 20)])
    angle = where(far, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(where(signbit(x), math.pi - angle, angle), y)


def erfc(x: Term) -> Term:
    """In the tail, where 1 - erf cancels, Laplace's continued fraction."""
    start = 2.5 if x.dtype == torch.float64 else 1.5
    far = clamp(x, start, 30)
    fraction = far
    for k in reversed(_steps(x, 20, 40)):
        fraction = far + (k + 1) / 2 / fraction
    return where(x > start, exp(-far * far) / fraction / math.sqrt(math.pi), 1 - apply("erf", x))


def erfinv(x: Term) -> Term:
    """Winitzki's closed form, good to three digits, then Halley's method."""
    size = abs(x)
    tail = log1p(-size) + log1p(size)
    middle = 2 / (math.pi * 0.147) + tail * 0.5
    root = sqrt(maximum(sqrt(middle * middle - tail / 0.147) - middle, 0))
    root = where(size < 0.05, size * (math.sqrt(math.pi) / 2), root)
    for _ in _steps(x, 1, 2):
        error = where(size < 0.5, apply("erf", root) - size, 1 - size - erfc(root))
        root = root - error / (exp(-root * root) * (2 / math.sqrt(math.pi)) + root * error)
    return copysign(where(size.eq(1), math.inf, root), x)


def _reflected(x: Term) -> tuple[Term, Term]:
    """The argument at which to evaluate a gamma function, and the angle of the reflection formula."""
    return where(x < 0, 1 - x, x), (x - floor(x + 0.5)) * math.pi


def lgamma(x: Term) -> Term:
    z, angle = _reflected(x)
    product = z
    for k in range(1, _STIRLING_FROM):
        product = product * (z + k)
    small = z < _STIRLING_FROM
    z = where(small, z + _STIRLING_FROM, z)
    series = _polynomial(1 / (z * z), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / z
    value = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series - where(small, log(product), 0)
    value = where(x < 0, math.log(math.pi) - log(abs(apply("sin", angle))) - value, value)
    return where(abs(x).eq(math.inf), math.inf, value)


def digamma(x: Term) -> Term:
    z, angle = _reflected(x)
    far = z + _STIRLING_FROM
    inverse = 1 / (far * far)
    value = log(far) - 0.5 / far - inverse * _polynomial(inverse, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    for k in range(_STIRLING_FROM):
        value = value - 1 / (z + k)
    reflection = where(angle.eq(0), math.nan, math.pi * apply("cos", angle) / apply("sin", angle))
    return where(x < 0, value - reflection, value)
