"""Reading and editing the nodes of FX graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx


def traced(node: fx.Node) -> Any:
    """The fake value that a node was traced with."""
    return node.meta["val"]


def positional(node: fx.Node) -> tuple[Any, ...]:
    return node.args


def operator_of(node: fx.Node) -> Any:
    """What a node calls, or called before it was pointed at one of our lowerings."""
    return getattr(node.target, "operator", node.target)


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Every argument of an operator's node by name, defaults included."""
    return by_name(operator_of(node), node.args, node.kwargs)


def by_name(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def retarget(node: fx.Node, target: Callable[..., Any], *leading: Any) -> None:
    """Makes a node call something else. It becomes a new node, or the graph's index of targets would go stale."""
    with node.graph.inserting_before(node):
        replacement = node.graph.call_function(target, (*leading, *node.args), node.kwargs)
    node.replace_all_uses_with(replacement, propagate_meta=True)
    node.graph.erase_node(node)


def splice(node: fx.Node, function: Callable[..., tuple], *arguments: fx.Node | None) -> list[fx.Node]:
    """Traces a function of these nodes into the graph before `node`, and returns its results."""
    values = [None if argument is None else traced(argument) for argument in arguments]
    fake_mode: Any = detect_fake_mode(values)
    with fake_mode, torch.no_grad():
        graph = make_fx(function)(*values).graph
    copies: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
    with node.graph.inserting_before(node):
        results: Any = node.graph.graph_copy(graph, copies)
    # Source lines, and the tags that activation checkpointing leaves for the partitioner.
    inherited = {key: item for key, item in node.meta.items() if key not in ("val", "tensor_meta")}
    for original, copy in copies.items():
        if original.op != "placeholder":
            copy.meta.update(inherited)
    return list(results)
