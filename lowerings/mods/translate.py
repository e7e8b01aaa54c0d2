"""Runs an FX graph of ATen operations on arrays of terms."""

from __future__ import annotations

import contextlib
import operator
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from flexind.lowerings.mods.arrays import UNROLL_LIMIT, Array, Index, Scope, Shape
from flexind.lowerings.mods.pointwise import ALIASES, ARITHMETIC, DIVISIONS, PREDICATES
from flexind.lowerings.mods.structure import STRUCTURE, Step
from flexind.templates.mods.build import Term, constant, convert, promote, where, working_dtype
from flexind.templates.problem import Unsupported

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n(.*)')
_HALVES = (torch.float16, torch.bfloat16)
_CASTS = ("prims::convert_element_type", "_to_copy")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class UnsupportedOperation(Unsupported):
    """Names the operation and the user's source line."""

    def __init__(self, role: str, node: fx.Node, reason: object) -> None:
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        own = [frame for frame in frames if not frame[0].startswith(os.path.dirname(torch.__file__) + os.sep)]
        place = f" at {own[-1][0]}:{own[-1][1]} (`{own[-1][2].strip()}`)" if own else ""
        super().__init__(f"cannot compile {node.target} in the {role}{place}: {reason}")


class Translator:
    """`rounds` makes 16-bit floats round as in eager. Scores and what joins them stay in fp32 instead."""

    def __init__(self, role: str, scope: Scope, *, rounds: bool) -> None:
        self.role, self.scope, self.rounds = role, scope, rounds
        self.gradients: set[fx.Node] = set()

    def run(self, module: fx.GraphModule, inputs: Sequence[Any], gradient: object = None) -> list[Any]:
        """The graph's outputs. Values are arrays, numbers or sympy expressions. `gradient` is one of the inputs."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if (node in values and values[node] is gradient) or not self.gradients.isdisjoint(node.all_input_nodes):
                self.gradients.add(node)
            if node.op == "get_attr":
                with self.blaming(node):
                    values[node] = _literal(operator.attrgetter(node.target)(module))
            elif node.op == "call_function" and node.users:
                values[node] = self.call(node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
        outputs = fx.map_arg(module.graph.output_node().args[0], values.__getitem__)
        return list(outputs) if isinstance(outputs, Sequence) else [outputs]

    @contextlib.contextmanager
    def blaming(self, node: fx.Node) -> Iterator[None]:
        try:
            yield
        except UnsupportedOperation:
            raise
        except Unsupported as reason:
            raise UnsupportedOperation(self.role, node, reason) from None

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        with self.blaming(node):
            result = self.compute(node, args, kwargs)
            if not isinstance(result, Array):
                return result
            if not result.shape:
                result.at(())  # Built in the graph's order, a long chain of scalars needs no deep recursion.
        # Other elements are built when a later operation asks for them, and may fail only then.
        return replace(result, at=self.blaming(node)(result.at))

    def compute(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.target is operator.getitem:
            return args[0][args[1]]
        traced = node.meta.get("val")
        name = _name(node.target)
        from_sizes = name in ("sym_size", "sym_numel") or not any(isinstance(arg, Array) for arg in args)
        if isinstance(traced, (*_SYMBOLIC, int, float)) and from_sizes:
            return expression(traced)
        if name in ("max", "min") and len(args) == 2 and isinstance(args[1], Array):
            name = {"max": "maximum", "min": "minimum"}[name]
        shape, dtype = _shape(traced), _dtype(traced)
        if dtype.is_complex:
            raise Unsupported("its result is complex")
        if name in STRUCTURE and not (name == "view" and isinstance(args[1], torch.dtype)):
            result = STRUCTURE[name](Step(self.scope, shape, working_dtype(dtype)), *args, **kwargs)
            if isinstance(traced, list | tuple) and isinstance(result, Array):
                raise Unsupported("it returns indices beside its values; amax and amin do not")
            return result
        if name in _CASTS:
            return self.pointwise(node, args[:1], lambda x: self.stored(x, dtype))
        if name == "copy":
            return Array.of(shape, lambda index: self.stored(args[1].broadcast_at(index), dtype))
        if name in PREDICATES:
            return self.pointwise(node, args, self.predicate(node, PREDICATES[name]))
        if name in ARITHMETIC:
            return self.pointwise(node, args, self.arithmetic(name, dtype, kwargs))
        raise Unsupported("flexind has no translation of it")

    def stored(self, term: Any, dtype: torch.dtype) -> Term:
        return convert(term, torch.float32 if dtype in _HALVES and not self.rounds else dtype)

    def predicate(self, node: fx.Node, function: Callable[..., Term]) -> Callable[..., Term]:
        dtypes = {arg.meta["val"].dtype for arg in node.all_input_nodes if isinstance(arg.meta["val"], torch.Tensor)}
        floats = [dtype for dtype in dtypes if dtype.is_floating_point]
        if len(floats) == 1:
            return lambda *operands: function(*(self.stored(operand, floats[0]) for operand in operands))
        return lambda *operands: function(*promote(*operands))

    def arithmetic(self, name: str, traced: torch.dtype, kwargs: dict[str, Any]) -> Callable[..., Term]:
        def compute(*operands: Any) -> Term:
            # Indices are traced as int32, but eager's are int64, and so is all that they touch.
            wide = traced == torch.int32 and any(isinstance(x, Term) and x.dtype == torch.int64 for x in operands)
            dtype = torch.int64 if wide else traced
            terms = [None if operand is None else convert(operand, working_dtype(dtype)) for operand in operands]
            if name == "where":
                terms[0] = operands[0]
            result = ARITHMETIC[name](*terms, **kwargs)
            if name in DIVISIONS and not dtype.is_floating_point:
                self.scope.divided(result, convert(operands[1], result.dtype))
            return self.stored(result, dtype)

        return compute

    def pointwise(self, node: fx.Node, operands: Sequence[Any], function: Callable[..., Term]) -> Array:
        def at(index: Index) -> Term:
            return function(*(x.broadcast_at(index) if isinstance(x, Array) else x for x in operands))

        shape = _shape(node.meta.get("val"))
        dense = Array.of(shape, at)
        if (
            not any(isinstance(x, Array) and x.entries and x.shape == shape for x in operands)
            or node not in self.gradients
        ):
            return dense
        # Only gradients are sparse, and a backward graph is linear in them, so each entry passes through on its own.
        linear = [isinstance(arg, fx.Node) and arg in self.gradients for arg in node.args[: len(operands)]]
        entries = []
        for chosen in (slot for slot, is_linear in enumerate(linear) if is_linear):
            gradient = operands[chosen]
            whole = gradient if gradient.shape == shape else Array.of(shape, gradient.broadcast_at)
            for index, value in self.scope.entries(whole):
                terms = [x.broadcast_at(index) if isinstance(x, Array) else x for x in operands]
                terms = [constant(0, value.dtype) if zero else x for x, zero in zip(terms, linear, strict=True)]
                entries.append((index, function(*terms[:chosen], value, *terms[chosen + 1 :])))
        return replace(dense, entries=tuple(entries))


def _name(target: Any) -> str:
    """The key of an operation in our tables. A custom operator has none, whatever it is called."""
    if isinstance(target, torch._ops.OpOverload):
        name = target._opname if target.namespace == "aten" else f"{target.namespace}::{target._opname}"
    else:
        name = target.__name__ if target.__module__ in ("_operator", "torch") else ""
    return ALIASES.get(name, name)


def expression(value: Any) -> Any:
    value = value.node.expr if isinstance(value, _SYMBOLIC) else value
    return int(value) if isinstance(value, sympy.Integer) else value


def _shape(traced: Any) -> Shape:
    return tuple(map(expression, traced.shape)) if isinstance(traced, torch.Tensor) else ()


def _dtype(traced: Any) -> torch.dtype:
    if isinstance(traced, torch.Tensor):
        return traced.dtype
    if isinstance(traced, torch.SymBool | bool):
        return torch.bool
    return torch.float64 if isinstance(traced, torch.SymFloat | float) else torch.int64


def _literal(tensor: Any) -> Array:
    """A tensor written out in the mod, as `torch.tensor([1, 2, 4])` is."""
    if not isinstance(tensor, torch.Tensor) or tensor.numel() > UNROLL_LIMIT:
        raise Unsupported("it is neither a capture nor a small constant tensor")
    with _disable_current_modes():
        numbers = tensor.tolist()

    def pick(items: Any, index: Index, first: int = 0) -> Term:
        if not index or not items:
            return constant(0 if index else items, working_dtype(tensor.dtype))
        if len(items) == 1:
            return pick(items[0], index[1:])
        half = len(items) // 2
        return where(index[0] < first + half, pick(items[:half], index, first), pick(items[half:], index, first + half))

    return Array.of(tuple(tensor.shape), lambda index: pick(numbers, index))
