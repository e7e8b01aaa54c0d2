"""Rewrites ATen's fused SDPA operators to `flexind::sdpa`.

This happens in the joint graph, where a forward still stands beside its backward and the boolean mask is in sight.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from flexind.lowerings import choice, report
from flexind.lowerings.operands import dim_order, named_arguments
from flexind.lowerings.options import Options
from flexind.lowerings.sdpa_operator import LOG2_E, sdpa, sdpa_backward
from flexind.templates.problem import Unsupported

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
# What SDPA in torch 2.11 turns False into for cuDNN, instead of -inf.
_CUDNN_HIDDEN = -65504.0
_ALIASES = (aten.alias.default, aten.detach.default)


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
        corner = "lower_right" if self.node.target.overloadpacket in _LOWER_RIGHT else "upper_left"
        return corner if self.arguments["is_causal"] else None, self.arguments["scale"]

    @property
    def trains(self) -> bool:
        readers = (user for _, output in self.outputs for user in _readers(output))
        return any(node.target in _BACKWARDS for node in (self.node, *readers))

    @property
    def outputs(self) -> Iterator[tuple[int, fx.Node]]:
        return ((user.args[1], user) for user in list(self.node.users) if user.users)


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
    masked, dropout = call.given_mask is not None, call.arguments["dropout_p"]
    choice.check(
        choice.Candidate(*map(_value, call.inputs), masked=masked, trains=call.trains, dropout=dropout), options
    )


def _rewrite_forward(call: _Call, forwards: dict[fx.Node, _Saved]) -> None:
    outputs = list(call.outputs)
    read = {index for index, node in outputs if any(user.target not in _BACKWARDS for user in _readers(node))}
    if read - {0, 1}:
        raise Unsupported("the graph reads outputs of the operator that only PyTorch's kernel has")
    traced_out, traced_lse = _value(call.node)[:2]
    if 1 in read and traced_lse.dtype != torch.float32:
        raise Unsupported(f"the graph reads its log-sum-exp in {traced_lse.dtype}")
    query, key, value = call.inputs
    if not call.trains:
        key, value = _unrepeated(key, value)

    def ours(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        out, statistics, lse = sdpa(*tensors, *call.settings, dim_order(traced_out))
        return out, _shaped_like(lse, traced_lse) if 1 in read else lse, statistics

    mask = _plain_mask(call.given_mask, call.node)
    results = _splice(call.node, ours, query, key, value, mask)
    forwards[results[1]] = _Saved(results[2], mask)
    for index, node in outputs:
        if index < 2:
            node.replace_all_uses_with(results[index])


def _rewrite_backward(call: _Call, forwards: dict[fx.Node, _Saved]) -> None:
    outputs = list(call.outputs)
    mask_grad = any(index == 3 for index, _ in outputs)
    lse = _unaliased(call.arguments["logsumexp"])
    is_ours = lse in forwards
    lse, mask = forwards[lse] if is_ours else (lse, _plain_mask(call.given_mask, call.node))
    mask = call.given_mask if mask_grad else mask
    if not is_ours and mask is not None and _value(mask).dtype != torch.bool:
        raise Unsupported("it has an additive mask, and its forward did not run on a flexind kernel")
    orders = [axis for grad in _value(call.node)[:3] for axis in dim_order(grad)]

    def ours(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        *inputs, out, statistics, grad_out = tensors
        if not is_ours:
            statistics = statistics.flatten(2)[..., : out.shape[2]].float() * LOG2_E
        return sdpa_backward(*inputs, *call.settings, orders, out, statistics, grad_out, mask_grad)

    saved = (call.arguments["out"], lse, call.node.args[0])
    results = _splice(call.node, ours, *call.inputs, mask, *saved)
    for index, node in outputs:
        node.replace_all_uses_with(results[index])


def _shaped_like(lse: torch.Tensor, traced: torch.Tensor) -> torch.Tensor:
    """cuDNN's log-sum-exp has a fourth dimension, and the efficient operator pads its rows to a multiple of 32."""
    if traced.dim() == 4:
        return lse.unsqueeze(-1)
    if statically_known_true(lse.shape[2] == traced.shape[2]):
        return lse
    return torch.nn.functional.pad(lse, (0, -lse.shape[2] % 32), value=math.inf)


def _splice(node: fx.Node, function: Callable[..., tuple], *arguments: fx.Node | None) -> list[fx.Node]:
    """Traces a function of these nodes into the graph before `node`, and returns its results."""
    values = [None if argument is None else _value(argument) for argument in arguments]
    with detect_fake_mode(values), torch.no_grad():
        traced = make_fx(function)(*values).graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), arguments, strict=True))
    # Source lines, and the tags that activation checkpointing leaves for the partitioner.
    inherited = {key: item for key, item in node.meta.items() if key not in ("val", "tensor_meta")}
    with node.graph.inserting_before(node):
        results = node.graph.graph_copy(traced, copies)
    for original, copy in copies.items():
        if original.op != "placeholder":
            copy.meta.update(inherited)
    return list(results)


def _value(node: fx.Node) -> Any:
    return node.meta["val"]


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if user.target in _ALIASES else [user]


def _unaliased(node: fx.Node) -> fx.Node:
    return _unaliased(node.args[0]) if node.target in _ALIASES else node


def _plain_mask(mask: fx.Node | None, attention: fx.Node) -> fx.Node | None:
    """The mask as the user gave it, before SDPA made it additive, padded its rows and expanded it."""
    if mask is None:
        return None
    if mask.target in (*_ALIASES, aten.expand.default):
        return _plain_mask(mask.args[0], attention)
    if mask.target is aten.slice.Tensor and (padded := mask.args[0]).target is aten.constant_pad_nd.default:
        source, padding = padded.args[:2]
        undone = len(padding) == 2 and padding[0] == 0 and _same_shape(mask, source)
        if undone and mask.args[2] == 0 and mask.args[4:] in ((), (1,)):
            return _plain_mask(source, attention)
    if mask.target is aten.where.self:
        kept, hidden = map(_fill, mask.args[1:])
        if kept == 0 and (hidden == -math.inf or (hidden == _CUDNN_HIDDEN and _same_call(mask, attention))):
            return _plain_mask(mask.args[0], attention)
    return mask


def _same_call(one: fx.Node, other: fx.Node) -> bool:
    """Whether both were traced from one call of the user's."""
    sources = [[source.name for source in node.meta.get("from_node", ())] for node in (one, other)]
    return sources[0] == sources[1] != []


def _fill(node: fx.Node) -> float | None:
    """The one value of a constant tensor."""
    position = {aten.scalar_tensor.default: 0, aten.full.default: 1}.get(node.target)
    return None if position is None else node.args[position]


def _same_shape(one: fx.Node, other: fx.Node) -> bool:
    return statically_known_true(sym_eq(_value(one).shape, _value(other).shape))


def _unrepeated(key: fx.Node, value: fx.Node) -> tuple[fx.Node, fx.Node]:
    """Keys and values before a model repeated their heads to match the query's, so that each is read once."""
    short_key, short_value = _before_repeat(key), _before_repeat(value)
    if short_key and short_value and statically_known_true(_value(short_key).shape[1] == _value(short_value).shape[1]):
        return short_key, short_value
    return key, value


def _before_repeat(node: fx.Node) -> fx.Node | None:
    """`x`, if the node is `x[:, :, None].expand(...).reshape(...)` with only the heads repeated."""
    source = node
    for targets in ((aten.view.default, aten._unsafe_view.default), (aten.clone.default,), (aten.expand.default,)):
        if source.target not in targets:
            return None
        source = source.args[0]
    if source.target is not aten.unsqueeze.default or source.args[1] != 2 or _value(source).dim() != 5:
        return None
    short, expanded, long = _value(source).shape, _value(node.args[0]).shape, _value(node).shape
    same = sym_eq((*short[:2], *short[3:]), (*expanded[:2], *expanded[3:])) if len(expanded) == 5 else False
    same = same & sym_eq((short[0], *short[3:]), (long[0], *long[2:]))
    return source.args[0] if statically_known_true(same) else None
