"""Carries the source line of each operation in a mod from Dynamo's graph to the one that we translate."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx


def keep_source_lines(module: fx.GraphModule) -> None:
    """Torch traces each mod again by calling it, which loses its lines. Interpreting it keeps them."""
    for owner in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for call in owner.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
            for node in call.all_input_nodes:
                if node.op == "get_attr" and isinstance(mod := getattr(owner, node.target, None), fx.GraphModule):
                    # Every GraphModule has a class of its own. Its `forward` is reset whenever a pass recompiles it.
                    type(mod)._call_impl = _interpret  # type: ignore[method-assign, assignment]


def _interpret(mod: fx.GraphModule, *arguments: Any) -> Any:
    return fx.Interpreter(mod).run(*arguments)
