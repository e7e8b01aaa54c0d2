"""The template for any GPU that Triton supports. It takes every problem."""

from flexind.templates.portable.recipes import alternatives, backward, forward
from flexind.templates.triton_compat import mend_interpreter

__all__ = ["alternatives", "backward", "forward"]

mend_interpreter()
