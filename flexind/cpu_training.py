"""Lifts flex_attention's refusal to train on the CPU, which comes before any backend runs.

This is the one function of torch's that flexind replaces. Outside a trace for flexind, it does what torch's does.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.nn.attention import flex_attention


def allow_for(accepts: Callable[[object], bool]) -> None:
    """Lifts the refusal while Dynamo traces for a compiler that `accepts` is true of."""
    validate = flex_attention._validate_device

    @torch.compiler.assume_constant_result
    def tracing_for_accepted() -> bool:
        compiler = InstructionTranslator.current_tx().output.compiler_fn
        while compiler is not None and not accepts(compiler):
            compiler = getattr(compiler, "_torchdynamo_orig_backend", None) or getattr(compiler, "compiler_fn", None)
        return compiler is not None

    def validate_device(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if not (query.device.type == "cpu" and torch.compiler.is_dynamo_compiling() and tracing_for_accepted()):
            validate(query, key, value)

    flex_attention._validate_device = validate_device
