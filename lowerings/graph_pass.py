"""The post-grad pass, which points a graph's attention nodes at our lowerings.

Nothing of Inductor's is patched, so a compilation without this pass is stock's, and has other cache keys.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch._higher_order_ops.flex_attention
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.virtualized import V

import flexind
from flexind import fallbacks, lowerings, templates
from flexind.lowerings import compat, flex, report
from flexind.lowerings.attention import Lowered
from flexind.lowerings.options import Options
from flexind.templates.problem import Unsupported

LOWERINGS: dict[Any, Callable[..., Lowered]] = {
    torch.ops.higher_order.flex_attention: flex.forward,
    torch.ops.higher_order.flex_attention_backward: flex.backward,
}


@dataclass(frozen=True)
class AttentionPass(CustomGraphPass):
    options: Options
    before: tuple[Callable[[torch.fx.Graph], None], ...] = ()
    """The user's own post-grad passes. They run first, so that they see the operators that they know."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for user_pass in self.before:
            user_pass(graph)
        for node in list(graph.nodes):
            if node.op == "call_function" and node.target in LOWERINGS:
                # A new node, because the graph's index of targets would not notice an assignment.
                with graph.inserting_before(node):
                    ours = graph.call_function(_lowering(node.target, self.options), node.args, node.kwargs)
                node.replace_all_uses_with(ours, propagate_meta=True)
                graph.erase_node(node)

    def uuid(self) -> str | None:
        """None turns the caches off, as a user's pass without a uuid does under the stock backend."""
        keys = [user_pass.uuid() if isinstance(user_pass, CustomGraphPass) else None for user_pass in self.before]
        return repr((_source_hash(), self.options, keys)) if all(keys) else None


@functools.cache
def _source_hash() -> str:
    digest = hashlib.sha256()
    for package in (flexind, lowerings, fallbacks, templates):
        folder = Path(package.__path__[0])
        for path in sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".h")):
            digest.update(path.relative_to(folder).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _lowering(operator: Any, options: Options) -> Callable[..., Any]:
    name = operator.__name__.removesuffix(".default")

    def lower(*args: Any, **kwargs: Any) -> Any:
        node = V.graph.current_node
        try:
            lowered = LOWERINGS[operator](options, *args, **kwargs)
        except Unsupported as reason:
            report.declined(name, node, str(reason), options)
            return _stock(operator, node, args, kwargs)
        report.taken(name, node, lowered.recipe)
        return lowered.results

    lower.__name__ = lower.__qualname__ = f"flexind_{name.lstrip('_')}"
    return compat.lowering_function(lower, operator)


def _stock(operator: Any, node: torch.fx.Node, args: tuple, kwargs: dict[str, Any]) -> Any:
    # Stock's lowerings and layout constraints look at the current node.
    ours, node.target = node.target, operator
    try:
        return V.graph.call_function(operator, args, kwargs)
    finally:
        node.target = ours
