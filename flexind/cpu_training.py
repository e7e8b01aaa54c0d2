"""Lifts flex_attention's refusal to train on the CPU, which comes before any backend runs.

Outside a trace for flexind, the function that replaces torch's does what torch's does.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.nn.attention import flex_attention


def allow_while(is_tracing_for_us: Callable[[], bool]) -> None:
    validate = flex_attention._validate_device

    @torch.compiler.assume_constant_result
    def tracing_for_accepted() -> bool:
        return is_tracing_for_us()

    def validate_device(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if not (query.device.type == "cpu" and torch.compiler.is_dynamo_compiling() and tracing_for_accepted()):
            validate(query, key, value)

    flex_attention._validate_device = validate_device
