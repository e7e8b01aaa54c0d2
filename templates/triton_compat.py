"""Every difference between the Triton versions that we support."""

from __future__ import annotations

from functools import cache
from typing import Any

import triton

VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])


@cache
def mend_interpreter() -> None:
    """Triton 3.6's interpreter calls int() on a one-element array for a loop's bounds, which NumPy 2.4 refuses."""
    if VERSION >= (3, 7) or not triton.knobs.runtime.interpret:
        return
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
