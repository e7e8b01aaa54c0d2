"""Attention on DTensors. flex_attention and SDPA need no call from here: these are helpers around them."""

from flexind.distributed.inputs import to_dtensors
from flexind.distributed.meshes import split_mesh

__all__ = ["split_mesh", "to_dtensors"]
