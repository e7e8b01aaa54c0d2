"""What every front door shares: describing query, key and value, and turning a problem into launches and results."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from flexind import fallbacks
from flexind.lowerings import foresight, report
from flexind.lowerings.operands import Operands
from flexind.lowerings.options import Options
from flexind.lowerings.report import Site
from flexind.templates.device import Vendor
from flexind.templates.launch import Launch
from flexind.templates.mods.program import Mod
from flexind.templates.problem import Backward, Forward, Problem, Unsupported
from flexind.templates.query_ranges import Range, ranges
from flexind.templates.select import alternatives, select
from flexind.templates.tensor import Size, Tensor, broadcast


@dataclass(frozen=True)
class Inputs:
    """Each is (batch, heads, length, head dim)."""

    query: ir.TensorBox
    key: ir.TensorBox
    value: ir.TensorBox


@dataclass(frozen=True)
class Saved:
    """What a backward reads beside the inputs."""

    out: ir.TensorBox
    lse_log2: ir.TensorBox
    grad_out: ir.TensorBox | None
    grad_lse_log2: ir.TensorBox | None = None


def is_empty(operands: Operands, inputs: Inputs) -> bool:
    """Whether there is no score at all. If not, only a size that depends on data can make it so at run time."""
    extents = (*inputs.query.get_size()[:3], inputs.key.get_size()[2])
    if any(operands.sizes.guard(sympy.Eq(extent, 0)) for extent in extents):
        report.empty(Site.of(V.graph.current_node))
        return True
    for extent in extents:
        if not free_unbacked_symbols(extent):
            operands.sizes.require(sympy.Gt(extent, 0), "attention over a size of {} that is not zero", extent)
    return False


def describe(operands: Operands, inputs: Inputs, scale: Size | float | None) -> Problem:
    """The problem without its mods and sparsity."""
    sizes = operands.sizes
    for name, node in vars(inputs).items():
        sizes.static(node.get_size()[3], f"the {name}'s head dim")
    query, key, value = (operands.bind_matrices(name, node) for name, node in vars(inputs).items())
    batch, heads, _, qk_dim = query.sizes
    _check_agree(operands, query, key, value)
    group = sizes.hint(heads) // sizes.hint(key.sizes[1])
    message = "the query's {} heads must be a fixed multiple of the key's {}"
    sizes.require(sympy.Eq(heads, group * key.sizes[1]), message, heads, key.sizes[1])
    if 0 in (qk_dim, value.sizes[3]):
        raise Unsupported("a head dim is zero")
    return Problem(
        operands.device,
        sizes,
        query,
        broadcast(key, (batch, *key.sizes[1:])) if key.sizes[0] == 1 != batch else key,
        broadcast(value, (batch, *value.sizes[1:])) if value.sizes[0] == 1 != batch else value,
        scale=1 / math.sqrt(qk_dim) if scale is None else float(sizes.static(scale, "the scale")),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        allow_tf32=operands.device.vendor is not Vendor.CPU and torch.backends.cuda.matmul.fp32_precision == "tf32",
    )


def _check_agree(operands: Operands, query: Tensor, key: Tensor, value: Tensor) -> None:
    """The checks that kernels rely on and some front end leaves out."""
    pairs = [("head count", "key", key.sizes[1], "value", value.sizes[1])]
    pairs += [("head dim", "query", query.sizes[3], "key", key.sizes[3])]
    pairs += [("length", "key", key.sizes[2], "value", value.sizes[2])]
    pairs += [("batch size", "query", query.sizes[0], t.name, t.sizes[0]) for t in (key, value) if t.sizes[0] != 1]
    for what, one, size, other, other_size in pairs:
        message = f"the {one} has a {what} of {{}}, but the {other} has a {what} of {{}}"
        operands.sizes.require(sympy.Eq(size, other_size), message, size, other_size)


def lower_forward(
    operands: Operands,
    problem: Problem,
    options: Options,
    order: Sequence[int],
    *,
    with_max: bool = False,
    score_captures: Sequence[Any] = (),
) -> tuple:
    """The output in this order of dimensions, the base-2 log-sum-exp and the base-2 row maximum."""
    rows = problem.query.sizes[:3]
    outputs = [operands.allocate("out", problem.query.dtype, (*rows, problem.v_dim), order)]
    outputs += [operands.allocate(name, torch.float32, rows) for name in ("lse_log2", "max_log2")[: 1 + with_max]]
    nodes, tensors = zip(*outputs, strict=True)
    if options.batch_invariant:
        problem = dataclasses.replace(problem, batch_invariant=True)
    call = Forward(problem, *tensors)
    _launch(operands, call, options, foresight.backward_launches(call, options, score_captures))
    return tuple(_unless_empty(problem, node, 0 if node is nodes[0] else -math.inf) for node in nodes)


def lower_backward(
    operands: Operands,
    problem: Problem,
    options: Options,
    saved: Saved,
    score_grad: Mod | None,
    orders: Sequence[Sequence[int]],
) -> tuple:
    """The gradients of query, key and value, in these orders of dimensions."""
    grad_out = saved.grad_out
    if grad_out is None:
        grad_out = operands.full(saved.out.get_size(), 0, saved.out.get_dtype())
    inputs = (problem.query, problem.key, problem.value)
    grads = [
        operands.allocate(f"grad_{tensor.name}", problem.query.dtype, tensor.sizes, order)
        for tensor, order in zip(inputs, orders, strict=True)
    ]
    call = Backward(
        problem,
        _sized(operands.bind_matrices("out", saved.out), problem),
        operands.bind("lse_log2", saved.lse_log2),
        _sized(operands.bind_matrices("grad_out", grad_out), problem),
        None if saved.grad_lse_log2 is None else operands.bind("grad_lse_log2", saved.grad_lse_log2),
        score_grad,
        *(tensor for _, tensor in grads),
    )
    _launch(operands, call, options)
    nodes = (_unless_empty(problem, node, 0) for node, _ in grads)
    return tuple(_fit(node, operands.nodes[tensor.name]) for node, tensor in zip(nodes, inputs, strict=True))


def _sized(tensor: Tensor, problem: Problem) -> Tensor:
    """A gradient's sizes may be other symbols for the same numbers."""
    return dataclasses.replace(tensor, sizes=(*problem.query.sizes[:3], problem.v_dim))


def _fit(grad: ir.TensorBox, source: ir.IRNode) -> ir.TensorBox:
    """Sums over a shared KV batch, and casts for keys and values of a lower precision than the query."""
    if source.get_size()[0] == 1 != grad.get_size()[0]:
        grad = lowering.sum_(grad, [0], keepdims=True)
    return lowering.to_dtype(grad, source.get_dtype())


def _doubtful_extent(problem: Problem) -> Size:
    """Zero in a call whose data leave it no score, where nothing is launched. Otherwise positive."""
    extents = (problem.batch, problem.heads, problem.q_len, problem.kv_len)
    from_data = (extent for extent in extents if free_unbacked_symbols(extent))
    return sympy.prod([extent for extent in from_data if not problem.sizes.known(extent > 0)])


def _unless_empty(problem: Problem, node: ir.TensorBox, value: float) -> ir.TensorBox:
    if (extent := _doubtful_extent(problem)) == 1:
        return node
    load, dtype = node.make_loader(), node.get_dtype()

    def element(index: Sequence[sympy.Expr]) -> Any:
        is_empty = ops.eq(ops.index_expr(extent, torch.int64), ops.constant(0, torch.int64))
        return ops.where(is_empty, ops.constant(value, dtype), load(index))

    return ir.Pointwise.create(device=node.get_device(), dtype=dtype, inner_fn=element, ranges=node.get_size())


def _launch(operands: Operands, call: Forward | Backward, options: Options, expected: Sequence[Launch] = ()) -> None:
    parts = ranges(call, trains=not V.graph.is_inference) if options.template == "auto" else [Range(call)]
    recipes = [select(part.call, options.template) for part in parts]
    tunes = fallbacks.tunes() and not call.problem.batch_invariant
    for part, recipe in zip(parts, recipes, strict=True):
        others = alternatives(part.call, options.template, recipe) if tunes else []
        extent = _doubtful_extent(call.problem) * part.unless_zero
        fallbacks.emit(recipe, operands.nodes, operands.torch_device, others, unless_zero=extent, expected=expected)
    report.taken(Site.of(V.graph.current_node), operands, call, recipes[0])


def empty_forward(operands: Operands, inputs: Inputs) -> tuple:
    rows = inputs.query.get_size()[:3]
    out = operands.full((*rows, inputs.value.get_size()[3]), 0, inputs.query.get_dtype())
    return out, *(operands.full(rows, -math.inf, torch.float32) for _ in range(2))


def empty_backward(operands: Operands, inputs: Inputs) -> tuple:
    return tuple(operands.full(node.get_size(), 0, node.get_dtype()) for node in vars(inputs).values())
