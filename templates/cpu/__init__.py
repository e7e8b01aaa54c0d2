"""The CPU template: C++ kernels on at::vec, threaded with OpenMP."""

from flexind.templates.cpu.recipes import backward, forward

__all__ = ["backward", "forward"]
