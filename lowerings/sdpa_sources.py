"""Finds the operands of an SDPA node as they were before they were blown up to suit PyTorch's kernels."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from flexind.lowerings.nodes import operator_of, positional, traced

aten = torch.ops.aten

ALIASES = (aten.alias.default, aten.detach.default)

# What SDPA in torch 2.11 turns False into for cuDNN, instead of -inf. bf16 rounds it further down.
_CUDNN_HIDDEN = -65504.0


def unaliased(node: fx.Node) -> fx.Node:
    return unaliased(positional(node)[0]) if node.target in ALIASES else node


def plain_mask(mask: fx.Node | None, attention: fx.Node) -> fx.Node | None:
    """The mask as the user gave it, before SDPA made it additive, padded its rows and expanded it."""
    if mask is None:
        return None
    args = positional(mask)
    if mask.target in (*ALIASES, aten.expand.default):
        return plain_mask(args[0], attention)
    if mask.target is aten.slice.Tensor and args[0].target is aten.constant_pad_nd.default:
        source, padding = args[0].args[:2]
        only_appends = len(padding) == 2 and padding[0] == 0
        if only_appends and args[2] == 0 and args[4:] in ((), (1,)) and _same(traced(mask).shape, traced(source).shape):
            return plain_mask(source, attention)
    if mask.target is aten.where.self:
        kept, hidden = map(_fill, args[1:])
        hides = hidden is not None and (
            hidden == -math.inf or (hidden <= _CUDNN_HIDDEN and _same_call(mask, attention))
        )
        if kept == 0 and hides:
            return plain_mask(args[0], attention)
    return mask


def unrepeated(key: fx.Node, value: fx.Node) -> tuple[fx.Node, fx.Node]:
    """Keys and values before a model repeated their heads to match the query's, so that each is read once."""
    short_key, short_value = _before_repeat(key), _before_repeat(value)
    if short_key and short_value and _same(traced(short_key).shape[1], traced(short_value).shape[1]):
        return short_key, short_value
    return key, value


def _before_repeat(node: fx.Node) -> fx.Node | None:
    """`x`, if the node is `x[:, :, None].expand(...).reshape(...)` with only the heads repeated."""
    chain = [node]
    for targets in ((aten.view.default, aten._unsafe_view.default), (aten.clone.default,), (aten.expand.default,)):
        if chain[-1].target not in targets:
            return None
        chain.append(positional(chain[-1])[0])
    long, expanded, _, short = (traced(link).shape for link in chain)
    if chain[-1].target is not aten.unsqueeze.default or chain[-1].args[1] != 2 or not len(short) == len(expanded) == 5:
        return None
    kept = (*short[:2], *short[3:], short[0], *short[3:])
    return positional(chain[-1])[0] if _same(kept, (*expanded[:2], *expanded[3:], long[0], *long[2:])) else None


def _fill(node: fx.Node) -> float | None:
    """The one value of a constant tensor."""
    position = {aten.scalar_tensor.default: 0, aten.full.default: 1}.get(operator_of(node))
    fill = None if position is None else positional(node)[position]
    return fill if isinstance(fill, int | float) else None


def _same_call(one: fx.Node, other: fx.Node) -> bool:
    """Whether both were traced from one call of the user's."""
    sources = [[source.name for source in node.meta.get("from_node", ())] for node in (one, other)]
    return sources[0] == sources[1] != []


def _same(sizes: Any, others: Any) -> bool:
    return statically_known_true(sym_eq(sizes, others))
