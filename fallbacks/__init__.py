"""Turns kernels into calls across a C boundary: outputs through pointers, sizes as integers, a status back."""

from flexind.fallbacks.eager import BoundRecipe
from flexind.fallbacks.jit import cross_compile
from flexind.fallbacks.node import emit

__all__ = ["BoundRecipe", "cross_compile", "emit"]
