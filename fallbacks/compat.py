"""The differences between the wrappers of the supported versions of torch."""

from __future__ import annotations

from typing import Any


def write_for_package(code: Any, line: str) -> None:
    """After 2.11, one wrapper may print both a package and a program that tunes its kernels."""
    getattr(code, "writeline_aot", code.writeline)(line)
