"""Warp-specialised Gluon kernels for NVIDIA's sm_90, in bf16 and fp16."""

from flexind.templates.hopper.backward_recipe import backward
from flexind.templates.hopper.forward_recipe import forward

__all__ = ["backward", "forward"]
