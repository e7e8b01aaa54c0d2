"""Keeps what torch would lose when it traces Dynamo's graph of a mod again, into the one that we translate."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx


def keep_source_lines(module: fx.GraphModule) -> None:
    """Torch traces each mod again by calling it, which loses its lines. Interpreting it keeps them."""
    for mod in _mods(module):
        # Every GraphModule has a class of its own. Its `forward` is reset whenever a pass recompiles it.
        type(mod)._call_impl = _interpret  # type: ignore[method-assign, assignment]


def keep_narrowing_casts(graph: fx.Graph) -> None:
    """Indices are traced as int32, so `.int()` would leave no node. It wraps the int64 that they are in eager.

    `.to(torch.int32)` is left alone: Dynamo writes `.to(q.dtype)` so too, which in eager does not narrow.
    """
    assert graph.owning_module is not None
    for mod in _mods(graph.owning_module):
        for cast in mod.graph.find_nodes(op="call_method", target="int"):
            (source,) = cast.all_input_nodes
            if getattr(source.meta.get("example_value"), "dtype", None) == torch.int32:
                with mod.graph.inserting_before(cast):
                    cast.replace_input_with(source, mod.graph.call_method("long", (source,)))
                mod.recompile()


def _mods(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    for owner in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for call in owner.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
            for node in call.all_input_nodes:
                if node.op == "get_attr" and isinstance(mod := getattr(owner, node.target, None), fx.GraphModule):
                    yield mod


def _interpret(mod: fx.GraphModule, *arguments: Any) -> Any:
    return fx.Interpreter(mod).run(*arguments)
