"""The lowerings of `flexind::sdpa` and its backward: flex attention whose mods read a dense mask."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from flexind.lowerings import attention
from flexind.lowerings.attention import Inputs, Saved
from flexind.lowerings.nodes import positional
from flexind.lowerings.operands import Operands, dim_order, inline, once
from flexind.lowerings.options import Options
from flexind.lowerings.sdpa_operator import last_key, row_shift, visible
from flexind.templates.mods.build import Term, argument, constant, load
from flexind.templates.mods.program import INDICES, Mod, Scatter
from flexind.templates.mods.ranges import Domain, simplify
from flexind.templates.problem import Problem, score_dtype
from flexind.templates.tensor import Tensor

# A key whose additive mask lies this far below the rest of its row has no weight, and its tile may be skipped.
_HIDDEN = 1e8


@dataclass(frozen=True)
class _Call:
    """The arguments that both operators start with."""

    inputs: Inputs
    mask: ir.TensorBox | None
    causal: str | None
    scale: float | None

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> _Call:
        query, key, value, *settings = list(arguments.values())[:6]
        return cls(Inputs(query, key, value), *settings)

    @property
    def is_additive(self) -> bool:
        return self.mask is not None and self.mask.get_dtype() != torch.bool


def forward(options: Options, arguments: dict[str, Any]) -> tuple:
    call = _Call.of(arguments)
    operands = Operands(call.inputs.query.get_device_or_error())
    if attention.is_empty(operands, call.inputs):
        return attention.empty_forward(operands, call.inputs)
    out, lse_log2 = attention.lower_forward(operands, _describe(operands, call), options, arguments["order"])
    lse = lowering.mul(lse_log2, math.log(2))
    if call.is_additive:
        lse = lowering.to_dtype(lowering.add(lse, lowering.squeeze(_shift(call), -1)), torch.float32)
    return out, lse_log2, lse


def backward(options: Options, arguments: dict[str, Any]) -> tuple:
    call, mask_grad = _Call.of(arguments), arguments["mask_grad"]
    saved = Saved(arguments["out"], arguments["lse_log2"], arguments["grad_out"])
    operands = Operands(call.inputs.query.get_device_or_error())
    traced = V.graph.current_node.meta["val"]
    dtype = score_dtype(traced[0].dtype)
    grad_mask = operands.full(call.mask.get_size() if call.mask is not None and mask_grad else [0], 0, dtype)
    if attention.is_empty(operands, call.inputs):
        grads = attention.empty_backward(operands, call.inputs)
    else:
        problem, grad = _describe(operands, call), argument("grad", dtype).node
        targets = [operands.bind("grad_mask", grad_mask)] if mask_grad else []
        scatters = tuple(Scatter(target, tuple(i.node for i in _position(target)), grad) for target in targets)
        score_grad = Mod(grad, scatters=scatters) if call.is_additive else None
        grads = attention.lower_backward(
            operands, problem, options, saved, score_grad, [dim_order(t) for t in traced[:3]]
        )
    return *grads, lowering.to_dtype(grad_mask, traced[3].dtype)


def _describe(operands: Operands, call: _Call) -> Problem:
    problem = attention.describe(operands, call.inputs, call.scale)
    domain, tests, score_mod = Domain.of(problem), [], None
    if call.causal is not None:
        tests.append(argument("kv") <= argument("q") + last_key(call.causal, problem.q_len, problem.kv_len))
    if call.mask is not None and call.is_additive:
        mask, shift = operands.bind("mask", call.mask), operands.bind("shift", _shift(call))
        bias, offset = (_element(tensor).to(domain.score_dtype) for tensor in (mask, shift))
        # The sum rounds first, as in SDPA's math backend: a row of huge negative numbers gets even weights.
        score_mod = Mod((argument("score", domain.score_dtype) + bias - offset).node)
        tests.append(~(bias - offset <= -min(_HIDDEN, torch.finfo(mask.dtype).max / 2)))
    elif call.mask is not None:
        tests.append(_element(operands.bind("mask", call.mask)))
    mask_mod = simplify(Mod(functools.reduce(operator.and_, tests).node), domain) if tests else None
    return dataclasses.replace(problem, score_mod=score_mod, mask_mod=mask_mod, centred=True)


def _position(tensor: Tensor) -> list[Term]:
    """Where a score lies in a tensor that broadcasts to the scores."""
    axes = zip(INDICES[len(INDICES) - len(tensor.sizes) :], tensor.sizes, tensor.strides, strict=True)
    return [constant(0, torch.int32) if size == 1 or step == 0 else argument(name) for name, size, step in axes]


def _element(tensor: Tensor) -> Term:
    return load(tensor, _position(tensor))


def _shift(call: _Call) -> ir.TensorBox:
    lengths = (call.inputs.query.get_size()[2], call.inputs.key.get_size()[2])

    def shift(mask: torch.Tensor, q_len: int, kv_len: int) -> torch.Tensor:
        return row_shift(visible(mask, q_len, kv_len, call.causal))

    key = ("row shift", positional(V.graph.current_node)[3], call.causal, lengths)
    return once(key, lambda: inline(shift, call.mask, *lengths))
