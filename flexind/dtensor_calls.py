"""Makes Dynamo record attention on DTensors as a call of a function in flexind.distributed.

A rule on the operators would come too late. Dynamo traces mods with scalars of the query's type, which as DTensors
cannot index a plain tensor, and it fixes the placements of the results before any backend runs.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable, higher_order_ops
from torch._dynamo.variables.builder import wrap_fx_proxy


def intercept(is_tracing_for_us: Callable[[], bool]) -> None:
    """flex_attention refuses DTensors, so all such calls are taken. SDPA has rules of its own for other backends."""

    def record_sdpa(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [*args, *(kwargs[name] for name in ("query", "key", "value") if name in kwargs)][:3]
        if not (_any_dtensor(tensors) and is_tracing_for_us()):
            return None
        from flexind.distributed import sdpa

        if not sdpa.is_ours(*map(_example, tensors)):
            return None
        result = wrap_fx_proxy(
            tx, tx.output.create_proxy("call_function", sdpa.sharded_sdpa, *proxy_args_kwargs(args, kwargs))
        )
        _name_the_rank(tx, sdpa.sharded_sdpa)
        return result

    higher_order_ops._hop_name_to_variable_class["flex_attention"] = _FlexAttention
    TorchInGraphFunctionVariable._get_handlers()[torch.nn.functional.scaled_dot_product_attention] = record_sdpa


class _FlexAttention(higher_order_ops.FlexAttentionHigherOrderVariable):
    def _call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        if not _any_dtensor(args[:3]):
            return super()._call_function(tx, args, kwargs)
        from flexind.distributed.flex import sharded_flex_attention

        variable = _ShardedFlexAttention(sharded_flex_attention, self.source)  # type: ignore[arg-type]
        result = variable._call_function(tx, args, kwargs)
        _name_the_rank(tx, sharded_flex_attention)
        return result


class _ShardedFlexAttention(higher_order_ops.FlexAttentionHigherOrderVariable):
    """Dynamo's own handling of the operator, which writes another target into the graph."""

    def create_wrapped_node(self, tx: Any, query: Any, *rest: Any) -> Any:
        from torch.distributed.tensor.experimental import implicit_replication

        local = query.call_method(tx, "to_local", [], {}) if _any_dtensor([query]) else query
        # A mod may combine plain captures with DTensors. It runs on local tensors in the end.
        with implicit_replication():
            return _FlexAttention(torch.ops.higher_order.flex_attention).create_wrapped_node(tx, local, *rest)


def _name_the_rank(tx: Any, target: Callable[..., Any]) -> None:
    """The call expands to this rank's offsets and groups, which AOTAutograd's cache key would otherwise miss."""
    node = next(node for node in reversed(tx.output.graph.nodes) if node.target is target)
    tensors = filter(_is_dtensor, (source.meta.get("example_value") for source in node.all_input_nodes))
    facts = [
        (tensor.placements, mesh.shape, mesh.get_coordinate(), [group.group_name for group in mesh.get_all_groups()])
        for tensor in tensors
        for mesh in [tensor.device_mesh]
    ]
    node.update_kwarg("cache_key", repr(facts))


def _example(variable: Any) -> Any:
    variable = variable.realize()
    return variable.as_proxy().node.meta["example_value"] if isinstance(variable, TensorVariable) else None


def _any_dtensor(variables: Iterable[Any]) -> bool:
    return any(map(_is_dtensor, map(_example, variables)))


def _is_dtensor(value: object) -> bool:
    # The module is slow to import, and some builds of torch lack it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)
