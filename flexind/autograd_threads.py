"""Keeps flex_attention's tracing off autograd's thread for a GPU, where it can deadlock with another thread's backward.

Dynamo differentiates a score_mod while it holds the compile lock. The first backward of a compiled graph waits for that
lock on the GPU's one autograd thread.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch


def trace_gradients_on_the_caller() -> None:
    # The package has an operator of the module's name.
    module: Any = importlib.import_module("torch._higher_order_ops.flex_attention")
    trace = module.create_fw_bw_graph

    @functools.wraps(trace)
    def trace_here(*arguments: Any, **named: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return trace(*arguments, **named)

    module.create_fw_bw_graph = trace_here
