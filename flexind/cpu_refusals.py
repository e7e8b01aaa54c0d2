"""Lifts flex_attention's refusals to train and to return `max_scores` on the CPU, which come before any backend runs.

Outside a trace for flexind, the functions that replace torch's do what torch's do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention


def lift_while(is_tracing_for_us: Callable[[], bool]) -> None:
    validate, apply = flex_attention._validate_device, flex_attention._apply_kernel_options

    @torch.compiler.assume_constant_result
    def tracing_for_accepted() -> bool:
        return is_tracing_for_us()

    def is_ours(query: Tensor) -> bool:
        return query.device.type == "cpu" and torch.compiler.is_dynamo_compiling() and tracing_for_accepted()

    def validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
        if not is_ours(query):
            validate(query, key, value)

    def apply_kernel_options(
        query: Tensor, key: Tensor, value: Tensor, return_lse: bool, kernel_options: Any, return_aux: Any = None
    ) -> Any:
        if return_aux is None or not return_aux.max_scores or not is_ours(query):
            return apply(query, key, value, return_lse, kernel_options, return_aux)
        without_max = flex_attention.AuxRequest(lse=return_aux.lse)
        return {**apply(query, key, value, return_lse, kernel_options, without_max), "OUTPUT_MAX": True}

    flex_attention._validate_device, flex_attention._apply_kernel_options = validate_device, apply_kernel_options
