"""The differences between the supported versions of torch."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config
import torch.nn.attention.flex_attention
import torch.nn.attention.varlen
from torch._inductor.virtualized import V

aten = torch.ops.aten


def lowering_function(function: Callable[..., Any], operator: Any) -> Callable[..., Any]:
    """Marks a node's target as its own lowering. After 2.11, torch runs `operator` to refresh the node's fake value."""
    vars(function).update(_inductor_lowering_function=True, _inductor_lowering_output_metadata_fn=operator)
    return function


def reports_failed_fallbacks() -> bool:
    """A package of torch 2.11 logs the error of an ATen operator that has no C shim, and goes on."""
    return not V.aot_compilation or torch.__version__ >= "2.16"


def hide_tensor_divisors(graph: torch.fx.Graph) -> None:
    """Keeps scores that are divided by a tensor from 2.11's attention patterns, which would drop the divisor."""
    if torch.__version__ >= "2.16":
        return
    for node in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        scores, divisor = node.args
        product = scores.args[0] if getattr(scores, "target", None) is aten.view.default else scores
        if isinstance(divisor, torch.fx.Node) and getattr(product, "target", None) is aten.bmm.default:
            with graph.inserting_before(node):
                synonym = graph.call_function(aten.true_divide.Tensor, node.args)
            node.replace_all_uses_with(synonym, propagate_meta=True)
            graph.erase_node(node)


def tangents_like_outputs() -> AbstractContextManager[None]:
    """2.11 expects contiguous gradients, and so copies that of a transposed output. Later ones have this default."""
    return torch._functorch.config.patch(guess_tangent_strides_as_outputs=True)


@contextlib.contextmanager
def few_full_collections() -> Iterator[None]:
    """Each walks all of torch's objects, for a quarter of a second. Later versions put them off while they compile."""
    thresholds = gc.get_threshold()
    if not hasattr(torch._dynamo.config, "gc_gen2_threshold_during_compile"):
        gc.set_threshold(*thresholds[:2], max(thresholds[2], 1000))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def guard_dtensor_size(size: int | torch.SymInt) -> None:
    """Fixes a size that was equated with a Python int, such as a BlockMask's length, and so might be negative.

    2.11 cannot trace an operator on a DTensor whose strides then hold max(1, size).
    """
    if torch.__version__ < "2.16" and isinstance(size, torch.SymInt) and not size.node.expr.is_positive:
        int(size)


def exporting_views() -> AbstractContextManager[None]:
    """2.11's cache of fake tensors cannot export a mod over a view of a tensor with two dynamic sizes."""
    return torch._dynamo.config.patch({} if torch.__version__ >= "2.16" else {"fake_tensor_cache_enabled": False})


def branching_operators() -> tuple[Any, ...]:
    """Those that pass their last argument to one of several subgraphs. 2.11 has no switch."""
    return tuple(filter(None, (getattr(torch.ops.higher_order, name, None) for name in ("cond", "switch"))))


def varlen_out_operators() -> tuple[Any, ...]:
    """The operator behind varlen_attn_out, which 2.11 lacks."""
    operator = getattr(torch.ops.torch_attn, "_varlen_attn_out", None)
    return () if operator is None else (operator, operator.default)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Traced by 2.11's Dynamo, torch's own function says yes under torch.compile too."""
    return torch.compiler.is_exporting()


def add_dq_write_order(block_mask: Any, descending: bool) -> None:
    """Sets the fields that FlashAttention's deterministic backward reads, which a BlockMask of 2.11 lacks."""
    compute = getattr(torch.nn.attention.flex_attention, "_compute_dq_write_order_from_block_mask", None)
    if compute is None:
        raise ValueError(f"compute_dq_write_order needs a newer torch than {torch.__version__}")
    block_mask.dq_write_order, block_mask.dq_write_order_full = compute(block_mask, dq_kv_order=descending)
    block_mask.dq_kv_order_spt = descending


def custom_passes(setting: Any) -> tuple[Callable[..., None], ...]:
    """The passes in one of Inductor's custom-pass settings, which may be a list after 2.11."""
    if setting is None:
        return ()
    return tuple(setting) if isinstance(setting, list | tuple) else (setting,)
