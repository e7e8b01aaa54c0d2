"""Warp-specialised Gluon kernels for NVIDIA's sm_90, in bf16 and fp16."""

from collections.abc import Iterable

from flexind.templates.hopper.backward_recipe import backward, has_scatters
from flexind.templates.hopper.config import backward_alternatives, forward_alternatives
from flexind.templates.hopper.forward_recipe import forward
from flexind.templates.problem import Backward, Forward

__all__ = ["alternatives", "backward", "forward"]


def alternatives(call: Forward | Backward) -> Iterable[object]:
    """Other configs for max-autotune to time."""
    if isinstance(call, Forward):
        return forward_alternatives(call.problem)
    return backward_alternatives(call.problem, has_scatters(call))
