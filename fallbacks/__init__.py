"""Turns kernels into calls across a C boundary: outputs through pointers, sizes as integers, a status back."""

from flexind.fallbacks.deep_calls import call_deeply
from flexind.fallbacks.eager import BoundRecipe
from flexind.fallbacks.emission import emit, tunes
from flexind.fallbacks.jit import cross_compile
from flexind.fallbacks.package_inputs import check_package_inputs
from flexind.fallbacks.runtime import warming_up

__all__ = ["BoundRecipe", "call_deeply", "check_package_inputs", "cross_compile", "emit", "tunes", "warming_up"]
