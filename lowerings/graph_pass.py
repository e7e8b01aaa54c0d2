"""The passes that flexind adds to Inductor.

Nothing of Inductor's is patched, so a compilation without these passes is stock's, and has other cache keys.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import torch
import torch._higher_order_ops.flex_attention
import torch.nn.attention.varlen
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.virtualized import V

import flexind
from flexind import fallbacks, lowerings, templates
from flexind.lowerings import (
    block_mask,
    branches,
    compat,
    flex,
    flex_nodes,
    foresight,
    package,
    report,
    sdpa,
    sdpa_nodes,
    varlen,
)
from flexind.lowerings.mods.dynamo_graphs import keep_narrowing_casts
from flexind.lowerings.nodes import by_name, retarget
from flexind.lowerings.options import Options
from flexind.templates.problem import Unsupported

_FLEX = (torch.ops.higher_order.flex_attention, torch.ops.higher_order.flex_attention_backward)

LOWERINGS: dict[Any, Callable[..., tuple]] = {
    torch.ops.higher_order.flex_attention: flex.forward,
    torch.ops.higher_order.flex_attention_backward: flex.backward,
    torch.ops.flexind.sdpa.default: sdpa.forward,
    torch.ops.flexind.sdpa_backward.default: sdpa.backward,
    torch.ops.torch_attn._varlen_attn.default: varlen.forward,
    torch.ops.torch_attn._varlen_attn_backward.default: varlen.backward,
    block_mask.BLOCK_LISTS: block_mask.block_lists,
}


@dataclass(frozen=True)
class AttentionPass(CustomGraphPass):
    """What flexind does at one of Inductor's hooks."""

    hook: str
    options: Options
    before: tuple[Callable[[torch.fx.Graph], None], ...] = ()
    """The user's own passes there. They run first, so that they see the operators that they know."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for user_pass in self.before:
            user_pass(graph)
        HOOKS[self.hook](graph, self.options)

    @override
    def uuid(self) -> str | None:
        """None turns the caches off, as a user's pass without a uuid does under the stock backend."""
        keys = [user_pass.uuid() if isinstance(user_pass, CustomGraphPass) else None for user_pass in self.before]
        # Inductor's CPU loops step by the vector width, which its own key leaves out. At another they miss elements.
        vector_unit = torch.backends.cpu.get_cpu_capability()
        return repr((_source_hash(), self.options, vector_unit, keys)) if all(keys) else None


def _rewrite_joint(graph: torch.fx.Graph, options: Options) -> None:
    flex_nodes.fill_trivial_lists(graph)
    foresight.note_joint_graphs(graph)
    sdpa_nodes.rewrite(graph, options)


def _point_at_lowerings(graph: torch.fx.Graph, options: Options) -> None:
    block_mask.name_captures(graph)
    branches.pin_operands(graph)
    package.check_inputs(graph, {_FLEX[0], torch.ops.flexind.sdpa.default, *sdpa_nodes.FORWARDS})
    for node in list(graph.nodes):
        if node.op == "call_function" and node.target in LOWERINGS:
            retarget(node, _lowering(node.target, options))


HOOKS: dict[str, Callable[[torch.fx.Graph, Options], None]] = {
    "pre_grad_custom_pass": lambda graph, _: keep_narrowing_casts(graph),
    "joint_custom_pre_pass": lambda graph, _: compat.hide_tensor_divisors(graph),
    "joint_custom_post_pass": _rewrite_joint,
    "post_grad_custom_post_pass": _point_at_lowerings,
}


@functools.cache
def _source_hash() -> str:
    digest = hashlib.sha256()
    for module in (flexind, lowerings, fallbacks, templates):
        folder = Path(module.__path__[0])
        for path in sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".h")):
            digest.update(path.relative_to(folder).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _lowering(operator: Any, options: Options) -> Callable[..., Any]:
    def lower(*args: Any, **kwargs: Any) -> Any:
        node = V.graph.current_node
        arguments = (by_name(operator, args, kwargs),) if isinstance(operator, torch._ops.OpOverload) else args
        try:
            return LOWERINGS[operator](options, *arguments)
        except Unsupported as reason:
            site = report.Site.of(node)
            if operator in _FLEX and not options.strict and not flex.stock_can_run(node):
                message = f"{site} has no kernel. PyTorch's cannot train or give a log-sum-exp on the CPU, and {reason}"
                raise NotImplementedError(message) from None
            report.declined(site, reason, options)
            return _stock(operator, node, args, kwargs)

    name = f"flexind_{report.operator_name(operator)}"
    lower.__name__ = lower.__qualname__ = name
    vars(lower)["operator"] = operator
    return compat.lowering_function(lower, operator)


def _stock(operator: Any, node: torch.fx.Node, args: tuple, kwargs: dict[str, Any]) -> Any:
    # Stock's lowerings and layout constraints look at the current node.
    ours, node.target = node.target, operator
    try:
        return V.graph.call_function(operator, args, kwargs)
    finally:
        node.target = ours
