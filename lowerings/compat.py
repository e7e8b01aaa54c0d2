"""The differences between the supported versions of torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def lowering_function(function: Callable[..., Any], operator: Any) -> Callable[..., Any]:
    """Marks a node's target as its own lowering. After 2.11, torch runs `operator` to refresh the node's fake value."""
    vars(function).update(_inductor_lowering_function=True, _inductor_lowering_output_metadata_fn=operator)
    return function


def custom_passes(setting: Any) -> tuple[Callable[..., None], ...]:
    """The passes in one of Inductor's custom-pass settings, which may be a list after 2.11."""
    if setting is None:
        return ()
    return tuple(setting) if isinstance(setting, list | tuple) else (setting,)
