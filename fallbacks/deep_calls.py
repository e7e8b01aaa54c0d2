"""Room on Python's stack for a compiler's recursion.

Frames lie in chunks of 16 KB. A call that crosses into a new chunk maps it and its return unmaps it, which is a tenth
of the time of Triton's front end, and more beside other threads. Recent Pythons keep just one spare chunk.
"""

from collections.abc import Callable
from typing import Any


def call_deeply[T](function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


# A frame of just over 1 MB gets a chunk of 2 MB, and those that follow it have the rest.
call_deeply.__code__ = call_deeply.__code__.replace(co_stacksize=1 << 17)
