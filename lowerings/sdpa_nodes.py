"""Rewrites ATen's fused SDPA operators to `flexind::sdpa`.

This happens in the joint graph, where a forward still stands beside its backward and the boolean mask is in sight.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from flexind.lowerings import choice, report
from flexind.lowerings.nodes import named_arguments, operator_of, positional, splice, traced
from flexind.lowerings.operands import dim_order
from flexind.lowerings.options import Options
from flexind.lowerings.sdpa_operator import sdpa, sdpa_backward
from flexind.lowerings.sdpa_sources import ALIASES, plain_mask, unaliased, unrepeated
from flexind.templates.problem import LOG2_E, Unsupported

aten = torch.ops.aten

_KINDS = (
    "flash_attention_for_cpu",
    "flash_attention",
    "cudnn_attention",
    "efficient_attention",
    "fused_attention_overrideable",
)
FORWARDS = {getattr(aten, f"_scaled_dot_product_{kind}").default for kind in _KINDS}
_BACKWARDS = {getattr(aten, f"_scaled_dot_product_{kind}_backward").default for kind in _KINDS}
# FlashAttention aligns its causal mask to the last key. SDPA itself sends it only square ones.
_LOWER_RIGHT = {aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_flash_attention_backward}


@dataclass(frozen=True)
class _Call:
    """A node of any of the operators, forward or backward."""

    node: fx.Node

    @property
    def arguments(self) -> dict[str, Any]:
        return named_arguments(self.node)

    @property
    def inputs(self) -> list[fx.Node]:
        return [self.arguments[name] for name in ("query", "key", "value")]

    @property
    def given_mask(self) -> fx.Node | None:
        return self.arguments.get("attn_mask", self.arguments.get("attn_bias"))

    @property
    def settings(self) -> tuple[str | None, float | None]:
        corner = "lower_right" if operator_of(self.node).overloadpacket in _LOWER_RIGHT else "upper_left"
        return corner if self.arguments["is_causal"] else None, self.arguments["scale"]

    @property
    def trains(self) -> bool:
        readers = (user for _, output in self.outputs for user in _readers(output))
        return any(node.target in _BACKWARDS for node in (self.node, *readers))

    @property
    def outputs(self) -> Iterator[tuple[int, fx.Node]]:
        return ((positional(user)[1], user) for user in list(self.node.users) if user.users)


class _Saved(NamedTuple):
    """What a rewritten forward leaves for its backward, under the node of its natural log-sum-exp."""

    lse_log2: fx.Node
    mask: fx.Node | None


def rewrite(graph: fx.Graph, options: Options) -> None:
    calls = [_Call(node) for node in graph.nodes if node.target in FORWARDS | _BACKWARDS]
    forwards: dict[fx.Node, _Saved] = {}
    replaced = []
    for call in calls:
        try:
            _check(call, options)
            (_rewrite_forward if call.node.target in FORWARDS else _rewrite_backward)(call, forwards)
            replaced.append(call.node)
        except Unsupported as reason:
            report.declined(report.Site.of(call.node), reason, options)
    # These operators count as random, so dead-code elimination would keep them.
    for node in reversed(replaced):
        _erase(node)


def _erase(node: fx.Node) -> None:
    for user in list(node.users):
        _erase(user)
    node.graph.erase_node(node)


def _check(call: _Call, options: Options) -> None:
    if isinstance(call.arguments["scale"], fx.Node):
        raise Unsupported("its scale is computed from sizes")
    query, key, value = map(traced, call.inputs)
    source = plain_mask(call.given_mask, call.node)
    mask = None if source is None else traced(source)
    choice.check(choice.Candidate(query, key, value, mask, call.trains, call.arguments["dropout_p"]), options)


def _rewrite_forward(call: _Call, forwards: dict[fx.Node, _Saved]) -> None:
    outputs = list(call.outputs)
    read = {index for index, node in outputs if any(user.target not in _BACKWARDS for user in _readers(node))}
    if read - {0, 1}:
        raise Unsupported("the graph reads outputs of the operator that only PyTorch's kernel has")
    traced_out, traced_lse = traced(call.node)[:2]
    if 1 in read and traced_lse.dtype != torch.float32:
        raise Unsupported(f"the graph reads its log-sum-exp in {traced_lse.dtype}")
    query, key, value = call.inputs
    if not call.trains:
        key, value = unrepeated(key, value)

    def ours(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        out, statistics, lse = sdpa(*tensors, *call.settings, dim_order(traced_out))
        return out, _shaped_like(lse, traced_lse) if 1 in read else lse, statistics

    mask = plain_mask(call.given_mask, call.node)
    results = splice(call.node, ours, query, key, value, mask)
    forwards[results[1]] = _Saved(results[2], mask)
    for index, node in outputs:
        if index < 2:
            node.replace_all_uses_with(results[index])


def _rewrite_backward(call: _Call, forwards: dict[fx.Node, _Saved]) -> None:
    outputs = list(call.outputs)
    mask_grad = any(index == 3 for index, _ in outputs)
    lse = unaliased(call.arguments["logsumexp"])
    is_ours = lse in forwards
    lse, mask = forwards[lse] if is_ours else (lse, plain_mask(call.given_mask, call.node))
    mask = call.given_mask if mask_grad else mask
    if not is_ours and mask is not None and traced(mask).dtype != torch.bool:
        raise Unsupported("it has an additive mask, and its forward did not run on a flexind kernel")
    orders = [axis for grad in traced(call.node)[:3] for axis in dim_order(grad)]

    def ours(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        *inputs, out, statistics, grad_out = tensors
        if not is_ours:
            statistics = statistics.flatten(2)[..., : out.shape[2]].float() * LOG2_E
        return sdpa_backward(*inputs, *call.settings, orders, out, statistics, grad_out, mask_grad)

    saved = (call.arguments["out"], lse, positional(call.node)[0])
    results = splice(call.node, ours, *call.inputs, mask, *saved)
    for index, node in outputs:
        node.replace_all_uses_with(results[index])


def _shaped_like(lse: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """cuDNN's log-sum-exp has a fourth dimension, and the efficient operator pads its rows to a multiple of 32."""
    if theirs.dim() == 4:
        return lse.unsqueeze(-1)
    if statically_known_true(lse.shape[2] == theirs.shape[2]):
        return lse
    return torch.nn.functional.pad(lse, (0, -lse.shape[2] % 32), value=math.inf)


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if user.target in ALIASES else [user]
