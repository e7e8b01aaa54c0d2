"""Catches, in Dynamo's graph, the attention calls that would not reach Inductor as one operator.

Where PyTorch has no fused kernel for an SDPA call, it decomposes the call into matrix products while it traces.
"""

from __future__ import annotations

import functools
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.nn import functional
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from flexind.lowerings import choice, compat, report
from flexind.lowerings.nodes import by_name, positional, retarget
from flexind.lowerings.options import Options
from flexind.lowerings.sdpa_operator import sdpa
from flexind.templates.problem import Unsupported

_SDPA = torch.ops.aten.scaled_dot_product_attention

# An operator and not a function, because AOTAutograd's cache refuses a graph that calls an unknown function.
_library = torch.library.Library("flexind", "FRAGMENT")
_library.define(
    "dispatch_sdpa(bool strict, str choice, Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
    "float dropout_p=0.0, bool is_causal=False, float? scale=None, bool enable_gqa=False) -> Tensor"
)


def rewrite(module: fx.GraphModule, options: Options) -> None:
    for submodule in module.modules():
        if isinstance(submodule, fx.GraphModule):
            nodes = [node for node in submodule.graph.nodes if node.op == "call_function" and node.target in _REWRITES]
            for node in nodes:
                _REWRITES[node.target](node, options)
            if nodes:
                submodule.recompile()


def _write_through_copy(node: fx.Node, _: Options) -> None:
    """varlen_attn_out mutates its first argument, so Inductor's passes would see it only inside another operator."""
    graph = node.graph
    with graph.inserting_before(node):
        results = graph.call_function(torch.ops.torch_attn._varlen_attn.default, node.args[1:], node.kwargs)
        out, lse = (graph.call_function(operator.getitem, (results, index)) for index in range(2))
        graph.call_method("copy_", (node.args[0], out))
    results.meta["stack_trace"] = node.stack_trace
    node.replace_all_uses_with(lse, propagate_meta=True)
    graph.erase_node(node)


def _redirect(node: fx.Node, options: Options) -> None:
    given = by_name(_SDPA.default, node.args, node.kwargs)
    sources = (given[name] for name in ("query", "key", "value", "attn_mask"))
    inputs = [source.meta.get("example_value") for source in sources if source is not None]
    if any(t is not None and (t.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(t)) for t in inputs):
        reason = Unsupported("its tensors are nested, or under a torch.func transform")
        report.declined(report.Site.at(_SDPA, node.meta, *inputs[:3]), reason, options)
        return
    retarget(node, torch.ops.flexind.dispatch_sdpa.default, options.strict, options.sdpa)


def _redirect_inside(node: fx.Node, options: Options) -> None:
    """Dynamo does not look into multi_head_attention_forward, so the node gets a copy of it that calls our SDPA."""
    original = functional.multi_head_attention_forward
    names = vars(functional) | {
        "scaled_dot_product_attention": functools.partial(_dispatch, options.strict, options.sdpa)
    }
    copy = types.FunctionType(original.__code__, names, argdefs=original.__defaults__)
    names[original.__name__] = copy
    retarget(node, copy)


def _report_fast_path(node: fx.Node, options: Options) -> None:
    tokens = positional(node)[0].meta["example_value"]
    reason = Unsupported("it lies in a fused layer, which torch.backends.mha.set_fastpath_enabled(False) turns off")
    report.declined(report.Site.at(node.target, node.meta, tokens, tokens, tokens), reason, options)


_REWRITES: dict[Any, Callable[[fx.Node, Options], None]] = dict.fromkeys(
    (scaled_dot_product_attention, _SDPA, _SDPA.default), _redirect
)
_REWRITES |= {functional.multi_head_attention_forward: _redirect_inside}
_REWRITES |= dict.fromkeys(
    (torch._native_multi_head_attention, torch._transformer_encoder_layer_fwd), _report_fast_path
)
_REWRITES |= dict.fromkeys(compat.varlen_out_operators(), _write_through_copy)


def _dispatch(
    strict: bool,
    chosen: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Runs as AOTAutograd traces, when autocast, grad mode and `sdpa_kernel` are what the user's code made them."""
    query, key, value = map(autocast, (query, key, value))
    arguments = (query, key, value, attn_mask if attn_mask is None else autocast(attn_mask), dropout_p, is_causal)
    keywords: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    options = Options().updated({"strict": strict, "sdpa": chosen})
    if _is_decomposed(arguments, keywords):
        try:
            if is_traceable_wrapper_subclass(query):
                raise Unsupported(f"PyTorch has no fused operator for this call on a {type(query).__name__}")
            choice.check(choice.Candidate(query, key, value, dropout=dropout_p, fused=False), options)
            return _attend(*arguments[:4], "upper_left" if is_causal else None, scale, enable_gqa)
        except Unsupported as reason:
            if get_proxy_mode() is not None:  # AOTAutograd also runs the graph once without tracing it.
                site = report.Site.at(_SDPA, fx.traceback.get_current_meta(), query, key, value)
                report.declined(site, reason, options)
    return scaled_dot_product_attention(*arguments, **keywords)


_library.impl("dispatch_sdpa", _dispatch, "CompositeImplicitAutograd")


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as SDPA would receive it."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _is_decomposed(arguments: tuple, keywords: dict) -> bool:
    """Asks the device's own selector: on fake tensors, the plain call would always answer with the math backend."""
    device = torch._C._dispatch_key_for_device(arguments[0].device.type)
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_sdp_choice", device):
        return True
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device))
    return torch.ops.aten._fused_sdp_choice.default.redispatch(keys, *arguments, **keywords) == SDPBackend.MATH.value


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: str | None, scale: float | None, gqa: bool
) -> Tensor:
    """SDPA of any rank, with the math backend's broadcasting."""
    rank = max(tensor.dim() for tensor in (query, key, value))
    query, key, value = (tensor[(None,) * (max(rank, 4) - tensor.dim())] for tensor in (query, key, value))
    batch = torch.broadcast_shapes(*(tensor.shape[:-3] for tensor in (query, key, value)))
    if not gqa:
        query = query.expand(
            *query.shape[:-3], *torch.broadcast_shapes(*(t.shape[-3:-2] for t in (query, key, value))), -1, -1
        )
    if mask is not None and _enlarges(mask, (*batch, *query.shape[-3:-1], key.shape[-2])[-rank:]):
        raise Unsupported("its mask is larger than its scores")
    if not guard_or_false(key.shape[-3] == value.shape[-3]):
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], dim=-3) for t in (key, value))

    def folded(tensor: Tensor) -> Tensor:
        return tensor.expand(*batch, *tensor.shape[-3:]).reshape(math.prod(batch), *tensor.shape[-3:])

    if mask is not None and len(batch) > 1 and mask.dim() > 3:
        mask = folded(mask)
    out = sdpa(folded(query), folded(key), folded(value), mask, causal, scale, [0, 1, 2, 3])[0]
    return out.view((*batch, *out.shape[1:])[-rank:])


def _enlarges(mask: Tensor, scores: tuple[int, ...]) -> bool:
    """Eager SDPA refuses such a mask. Traced, it broadcasts the scores to it."""
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    return mask.dim() > len(scores) or any(
        guard_or_false(size == 1) and guard_or_false(own != 1) for own, size in pairs
    )
