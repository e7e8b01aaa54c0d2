"""`flexind::sdpa` and its backward: the one pair of operators that all of ATen's SDPA operators are rewritten to.

Unlike ATen's, they take a boolean mask as it is, so one mask serves every layer and is all that the backward saves.
Query, key and value have four dimensions and one batch size; the mask broadcasts to the scores.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from flexind.lowerings.operands import dim_order
from flexind.templates.problem import LOG2_E

# A row of a mask that lies wholly below this would drown the log of the row's sum in the log-sum-exp's rounding.
_DROWNING = -1024.0


def row_shift(mask: Tensor) -> Tensor:
    """What is taken from each row's masked scores. It leaves the softmax as it is, and the log-sum-exp precise."""
    top = mask.amax(-1, keepdim=True).to(torch.promote_types(mask.dtype, torch.float32))
    return torch.where((top < _DROWNING) & (top > -math.inf), top, 0)


def last_key(causal: str, q_len: Any, kv_len: Any) -> Any:
    """The last key that the first query sees under the corner that the causal mask is aligned to."""
    return {"upper_left": 0, "lower_right": kv_len - q_len}[causal]


def visible(mask: Tensor, q_len: int, kv_len: int, causal: str | None) -> Tensor:
    """An additive mask or scores, with -inf where the causal mask hides a key."""
    if causal is None:
        return mask
    queries, keys = (torch.arange(length, device=mask.device) for length in (q_len, kv_len))
    return torch.where(keys <= queries[:, None] + last_key(causal, q_len, kv_len), mask, -math.inf)


@torch.library.custom_op("flexind::sdpa", mutates_args=())
def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: str | None,
    scale: float | None,
    order: list[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The output in this order of dimensions, the base-2 log-sum-exp after `row_shift`, and the true one.

    The body is the dense formula, which runs only where no template takes a call that was meant for one.
    """
    scores, shift = _scores(query, key, mask, causal, scale)
    lse = scores.logsumexp(-1)
    out = _weights(scores) @ _per_query_head(value, query)
    results = _fake_sdpa(query, key, value, mask, causal, scale, order)
    return results[0].copy_(out), results[1].copy_(lse * LOG2_E), results[2].copy_(lse + shift.squeeze(-1))


@torch.library.custom_op("flexind::sdpa_backward", mutates_args=())
def sdpa_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: str | None,
    scale: float | None,
    orders: list[int],
    out: Tensor,
    lse_log2: Tensor,
    grad_out: Tensor,
    mask_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of query, key and value in three orders of dimensions, and the mask's or an empty tensor."""
    weights = _weights(_scores(query, key, mask, causal, scale)[0])
    wide_query, wide_key, wide_value, wide_grad = (_per_query_head(t, query) for t in (query, key, value, grad_out))
    grad_scores = weights * (wide_grad @ wide_value.mT - (wide_grad * out).sum(-1, keepdim=True))
    grad_dots = grad_scores * _scale(query, scale)
    results = _fake_sdpa_backward(query, key, value, mask, causal, scale, orders, out, lse_log2, grad_out, mask_grad)
    grads = (grad_dots @ wide_key, grad_dots.mT @ wide_query, weights.mT @ wide_grad)
    for result, grad in zip(results[:3], grads, strict=True):
        result.copy_(grad.unflatten(1, (result.shape[1], -1)).sum(2))
    if mask_grad:
        results[3].copy_(grad_scores.sum_to_size(results[3].shape))
    return results


def _scale(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _per_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return wide.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1)


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: str | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    scores = _per_query_head(query, query) @ _per_query_head(key, query).mT * _scale(query, scale)
    if mask is None or mask.dtype == torch.bool:
        zero = scores.new_zeros(1)
        mask = zero if mask is None else torch.where(mask, zero, -math.inf)
    mask = visible(mask, query.shape[2], key.shape[2], causal)
    shift = row_shift(mask)
    return scores + mask - shift, shift


def _weights(scores: Tensor) -> Tensor:
    return torch.ops.aten._safe_softmax(scores, -1)


def _empty(like: Tensor, sizes: Any, order: list[int]) -> Tensor:
    return torch.empty_permuted(sizes, order, dtype=like.dtype, device=like.device)


def _fake_sdpa(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows = query.shape[:3]
    lse_log2, lse = (query.new_empty(rows, dtype=torch.float32) for _ in range(2))
    return _empty(query, (*rows, value.shape[3]), settings[-1]), lse_log2, lse


def _fake_sdpa_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    query, key, value, mask, _, _, orders, *_, mask_grad = arguments
    dq, dk, dv = (_empty(t, t.shape, orders[4 * i : 4 * i + 4]) for i, t in enumerate((query, key, value)))
    return dq, dk, dv, mask.new_empty(mask.shape) if mask_grad else query.new_empty(0)


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:4], *output[:2])
    ctx.settings = inputs[4:6]
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, out, lse_log2 = ctx.saved_tensors
    orders = [axis for tensor in inputs[:3] for axis in dim_order(tensor)]
    mask_grad = ctx.needs_input_grad[3]
    *grads, grad_mask = sdpa_backward(*inputs, *ctx.settings, orders, out, lse_log2, grad_out, mask_grad)
    return (*grads, grad_mask if mask_grad else None, None, None, None)


sdpa.register_fake(_fake_sdpa)
sdpa_backward.register_fake(_fake_sdpa_backward)
sdpa.register_autograd(_differentiate, setup_context=_save)
