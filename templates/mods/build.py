"""Building nodes with Python's operators. Operands are promoted, and constants folded, on the way."""

from __future__ import annotations

import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.utils._python_dispatch import _disable_current_modes

from flexind.templates.mods.primitives import PRIMITIVES
from flexind.templates.mods.program import Node, in_order
from flexind.templates.tensor import Tensor

_C_TYPES: dict[torch.dtype, Any] = {
    torch.bool: ctypes.c_bool,
    torch.int32: ctypes.c_int32,
    torch.int64: ctypes.c_int64,
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
}
_COMMUTATIVE = {"add", "mul", "minimum", "maximum", "eq", "and", "or", "xor"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "floordiv": 1, "shl": 0, "shr": 0, "or": 0, "xor": 0}

# Equal nodes are one object, or comparing them would walk every path of their graphs.
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()


def _operator(op: str, *, swap: bool = False) -> Callable[[Term, Operand], Term]:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


@dataclass(frozen=True)
class Term:
    """A node with Python's operators and their meanings. `==` compares the terms themselves: use `eq` for values."""

    node: Node

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    eq = _operator("eq")

    def __neg__(self) -> Term:
        return self * -1

    def __invert__(self) -> Term:
        return self ^ (True if self.dtype == torch.bool else -1)

    def __abs__(self) -> Term:
        return apply("abs", self)

    def __floordiv__(self, divisor: Operand) -> Term:
        return _divide(*promote(self, divisor))[0]

    def __mod__(self, divisor: Operand) -> Term:
        return _divide(*promote(self, divisor))[1]

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth value until a kernel computes it")

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    @property
    def constant(self) -> Any:
        """The value of a constant, or None."""
        return self.node.value if self.node.op == "constant" else None

    def to(self, dtype: torch.dtype) -> Term:
        """The value as `dtype` would hold it, in `working_dtype(dtype)`."""
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return ~self.eq(0)
        if self.constant is not None:
            return constant(_fold(lambda value: value.to(dtype), [self]), working_dtype(dtype))
        if self.node.op == "size" and dtype in _C_TYPES and dtype.is_floating_point:
            return size(self.node.value, dtype)
        source = self.node
        if source.op == "cast" and source.args[0].dtype in _C_TYPES and _holds(source.dtype, source.args[0].dtype):
            return Term(source.args[0]).to(dtype)
        return _widened(_term("cast", dtype, (source,)))


type Operand = Term | sympy.Basic | bool | int | float


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which primitives compute on values of `dtype`."""
    if dtype in _C_TYPES:
        return dtype
    if dtype.is_floating_point:
        return torch.float32
    return torch.int32 if dtype.itemsize < 4 else torch.int64


def argument(name: str, dtype: torch.dtype = torch.int32) -> Term:
    return _term("argument", dtype, value=name)


def constant(value: Any, dtype: torch.dtype) -> Term:
    value = _C_TYPES[dtype](value if dtype.is_floating_point or dtype == torch.bool else int(value)).value
    return _term("constant", dtype, value=value if value == value else math.nan)


def size(value: Any, dtype: torch.dtype = torch.int64) -> Term:
    """A number or a sympy expression."""
    if not isinstance(value, sympy.Basic):
        return constant(value, dtype)
    if isinstance(value, sympy.logic.boolalg.Boolean) and not isinstance(value, sympy.Expr):
        return size(sympy.Piecewise((1, value), (0, True))).to(dtype)
    if value.is_number:
        return constant(int(value) if value.is_integer else float(value), dtype)
    return _term("size", torch.int64, value=value).to(dtype) if dtype == torch.bool else _term("size", dtype, (), value)


def load(tensor: Tensor, indices: Sequence[Term]) -> Term:
    """The indices must lie inside the tensor."""
    return _widened(_term("load", tensor.dtype, tuple(index.node for index in indices), tensor))


def where(condition: Term, chosen: Operand, other: Operand) -> Term:
    chosen, other = promote(chosen, other)
    if condition.constant is not None:
        return chosen if condition.constant else other
    if chosen == other:
        return chosen
    if chosen.dtype == torch.bool:
        return (condition & chosen) | (~condition & other)
    return _term("where", chosen.dtype, (condition.node, chosen.node, other.node))


def minimum(left: Operand, right: Operand) -> Term:
    return apply("minimum", left, right)


def maximum(left: Operand, right: Operand) -> Term:
    return apply("maximum", left, right)


def clamp(value: Operand, low: Operand, high: Operand) -> Term:
    return minimum(maximum(value, low), high)


def promote(*operands: Operand) -> list[Term]:
    """Terms of one dtype. As in torch, a number widens a term only where its kind demands."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Term)]
    dtype = functools.reduce(torch.promote_types, dtypes, torch.bool)
    for number in operands:
        if not isinstance(number, Term) and not dtype.is_floating_point:
            dtype = torch.promote_types(dtype, _natural_dtype(number))
    return [convert(operand, dtype) for operand in operands]


def convert(operand: Operand, dtype: torch.dtype) -> Term:
    return (operand if isinstance(operand, Term) else size(operand, working_dtype(dtype))).to(dtype)


def apply(op: str, *operands: Operand) -> Term:
    """A primitive. The caller keeps to what its entry in `PRIMITIVES` demands of the operands."""
    if op == "where":
        return where(convert(operands[0], torch.bool), *operands[1:])
    primitive, terms = PRIMITIVES[op], promote(*operands)
    if terms[0].dtype == torch.bool and op not in ("and", "or", "xor"):
        return apply(op, *(term.to(torch.int32) for term in terms)).to(torch.bool)
    dtype = torch.bool if primitive.compares else terms[0].dtype
    if all(term.constant is not None for term in terms):
        return constant(_fold(primitive.meaning, terms), dtype)
    if op in _COMMUTATIVE and terms[0].constant is not None:
        terms.reverse()
    shorter = _shortcut(op, *terms) if len(terms) == 2 else None
    return _term(op, dtype, tuple(term.node for term in terms)) if shorter is None else shorter


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    """`node` on other operands."""
    terms = [Term(arg) for arg in args]
    if node.op in PRIMITIVES:
        return apply(node.op, *terms).node
    if node.op == "cast" and node.dtype in _C_TYPES and args[0].dtype in _C_TYPES:
        return terms[0].to(node.dtype).node
    return _term(node.op, node.dtype, tuple(args), node.value).node


def rewrite(roots: Iterable[Node], step: Callable[[Node], Node]) -> dict[Node, Node]:
    """What each node under the roots becomes, if `step` replaces it once its operands have been replaced."""
    done: dict[Node, Node] = {}
    for node in in_order(roots):
        done[node] = step(rebuild(node, [done[arg] for arg in node.args]))
    return done


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The roots with some nodes under them replaced, all at once."""
    done = dict(replacements)
    for node in in_order(roots):
        if node not in done:
            done[node] = rebuild(node, [done[arg] for arg in node.args])
    return [done[root] for root in roots]


def _term(op: str, dtype: torch.dtype, args: tuple[Node, ...] = (), value: Any = None) -> Term:
    node = _interned.setdefault((op, dtype, args, value), Node(op, dtype, args, value))
    _ = node.depends_on  # Cached from the leaves up, so that a long chain never recurses.
    return Term(node)


def _widened(term: Term) -> Term:
    return term if term.dtype in _C_TYPES else _term("cast", working_dtype(term.dtype), (term.node,))


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return narrow == torch.bool or (narrow, wide) in ((torch.int32, torch.int64), (torch.float32, torch.float64))


def _natural_dtype(number: Any) -> torch.dtype:
    if isinstance(number, bool):
        return torch.bool
    if isinstance(number, int):
        return torch.int32 if -(2**31) <= number < 2**31 else torch.int64
    return torch.float32 if isinstance(number, float) or not getattr(number, "is_integer", True) else torch.int64


def _fold(function: Callable[..., torch.Tensor], terms: Sequence[Term]) -> Any:
    with _disable_current_modes():  # Compilers call us under fake tensors.
        return function(*(torch.tensor(term.constant, dtype=term.dtype, device="cpu") for term in terms)).item()


def _shortcut(op: str, left: Term, right: Term) -> Term | None:
    exact, number = not left.dtype.is_floating_point, right.constant
    if left == right and op in ("and", "or", "minimum", "maximum"):
        return left
    if left == right and exact and op in ("sub", "xor", "eq", "lt", "le"):
        return constant(op in ("eq", "le"), torch.bool if PRIMITIVES[op].compares else left.dtype)
    if number is None:
        return None
    ones = number is True or number == -1
    if _NEUTRAL.get(op) == number or (op == "and" and ones):
        return left
    if exact and ((op in ("mul", "and") and number == 0) or (op == "or" and ones)):
        return right
    if exact and op == "sub":
        return left + -right
    if exact and op in ("add", "mul", "xor") and left.node.op == op and left.node.args[1].op == "constant":
        inner, offset = map(Term, left.node.args)
        return apply(op, inner, apply(op, offset, right))
    return None


def _divide(dividend: Term, divisor: Term) -> tuple[Term, Term]:
    """Python's `divmod` of integers. Range analysis removes the cases that cannot occur."""
    number = divisor.constant
    if number is not None and number > 0 and number.bit_count() == 1:
        return dividend >> (number.bit_length() - 1), dividend & (number - 1)
    flip, divisor = divisor < 0, maximum(abs(divisor), 1)
    negative, magnitude = dividend < 0, maximum(dividend, -1 - dividend)
    quotient, remainder = apply("floordiv", magnitude, divisor), apply("mod", magnitude, divisor)
    remainder = where(negative, divisor - 1 - remainder, remainder)
    quotient, uneven = where(negative, -1 - quotient, quotient), remainder > 0
    return where(flip, -quotient - uneven, quotient), where(flip & uneven, remainder - divisor, remainder)
