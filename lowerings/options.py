"""The options of one compilation, and the parser of their values."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_type_hints

from flexind.templates.select import Template

_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True)
class Options:
    """Every field is part of the cache key, and is described in docs/options.md."""

    strict: bool = False
    """Every attention call runs on a flexind kernel, or compilation fails."""
    template: Template = "auto"
    """The family of kernels to use. "auto" takes the fastest that accepts the call."""
    sdpa: Literal["auto", "flexind", "fallback"] = "auto"
    """Who runs scaled_dot_product_attention and varlen_attn. "auto" takes the faster."""
    batch_invariant: bool = False
    """A sequence's output does not depend, in any bit, on what else is in its batch."""

    def updated(self, values: Mapping[str, object]) -> Options:
        return dataclasses.replace(self, **{name: parse(name, value) for name, value in values.items()})


_TYPES = get_type_hints(Options)
NAMES = tuple(_TYPES)


def parse(name: str, value: object, origin: str | None = None) -> Any:
    """The typed value of an option. Text is read as people type it in a shell. Errors call the option `origin`."""
    origin = origin or f"flexind.{name}"
    if name not in _TYPES:
        raise ValueError(f"{origin} is not an option of flexind. The options are: {', '.join(NAMES)}")
    choices = _SWITCHES if _TYPES[name] is bool else {choice: choice for choice in get_args(_TYPES[name])}
    text = str(value).strip().lower()
    if text not in choices:
        raise ValueError(f"{origin} cannot be {value!r}. Its values are: {', '.join(choices)}")
    return choices[text]
