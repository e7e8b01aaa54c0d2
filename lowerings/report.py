"""What each attention call became: the log, and the records behind `flexind.explain`."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from flexind.lowerings.options import Options
from flexind.templates.launch import Recipe
from flexind.templates.problem import Unsupported

log = logging.getLogger("flexind")

Meta = Mapping[str, Any]
"""Of the FX node that a call was traced to."""

_recorders: list[list[Decision]] = []


class StrictError(RuntimeError):
    """`flexind.strict` is set, and an attention call cannot run on a flexind kernel."""


class Slower(Unsupported):
    """Our kernels could take the call, but PyTorch's are expected to be faster, or were asked for."""


@dataclass(frozen=True)
class Decision:
    operator: str
    location: str
    """The user's file and line, where the graph kept them."""
    template: str | None
    """None when no flexind kernel runs."""
    reason: str = ""
    """Why none does."""
    config: object = None
    kernels: tuple[str, ...] = ()

    def __str__(self) -> str:
        call = f"{self.operator} at {self.location}" if self.location else self.operator
        if self.template is None:
            return f"{call}: no flexind kernel, because {self.reason}"
        return f"{call}: {self.template} template, {self.config}, kernels {', '.join(self.kernels)}"


@contextlib.contextmanager
def recording() -> Iterator[list[Decision]]:
    """Collects the decisions of the graphs lowered meanwhile, on any thread: autograd compiles backwards on its own."""
    decisions: list[Decision] = []
    _recorders.append(decisions)
    try:
        yield decisions
    finally:
        _recorders[:] = [other for other in _recorders if other is not decisions]


def taken(operator: Any, meta: Meta, recipe: Recipe | None) -> None:
    if recipe is None:
        decision = Decision(operator_name(operator), _location(meta), None, "the input is empty")
    else:
        kernels = tuple(launch.kernel.name for launch in recipe.launches)
        decision = Decision(operator_name(operator), _location(meta), recipe.template, "", recipe.config, kernels)
    log.info("%s", decision)
    _record(decision)


def declined(operator: Any, meta: Meta, reason: Unsupported, options: Options) -> None:
    """Notes that a call is left to PyTorch, or raises if the options forbid that."""
    decision = Decision(operator_name(operator), _location(meta), None, str(reason))
    if options.strict:
        raise StrictError(f"flexind.strict is set, but {decision}")
    level = logging.INFO if isinstance(reason, Slower) else logging.WARNING
    _log_once(level, f"flexind leaves a call to PyTorch. {decision}")
    _record(decision)


def operator_name(operator: Any) -> str:
    return operator.__name__.removesuffix(".default").lstrip("_")


@functools.cache
def _log_once(level: int, message: str) -> None:
    log.log(level, "%s", message)


def _record(decision: Decision) -> None:
    for decisions in _recorders:
        decisions.append(decision)


def _location(meta: Meta) -> str:
    """The innermost frame outside torch, else the innermost one."""
    frames = re.findall(r'File "(.+)", line (\d+)', meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])]
    return ":".join((outside or frames)[-1]) if frames else ""
