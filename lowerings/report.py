"""What each attention call became: the log, and the records behind `flexind.explain`."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from flexind.lowerings.options import Options
from flexind.templates.launch import Recipe

log = logging.getLogger("flexind")

_recorders: list[list[Decision]] = []


class StrictError(RuntimeError):
    """`flexind.strict` is set, and an attention call cannot run on a flexind kernel."""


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


def taken(operator: str, node: torch.fx.Node, recipe: Recipe | None) -> None:
    if recipe is None:
        decision = Decision(operator, _location(node), None, "the input is empty")
    else:
        kernels = tuple(launch.kernel.name for launch in recipe.launches)
        decision = Decision(operator, _location(node), recipe.template, config=recipe.config, kernels=kernels)
    log.info("%s", decision)
    _record(decision)


def declined(operator: str, node: torch.fx.Node, reason: str, options: Options, *, level: int = logging.WARNING) -> None:
    """Notes that a call is left to PyTorch, or raises if the options forbid that."""
    decision = Decision(operator, _location(node), None, reason)
    if options.strict:
        raise StrictError(f"flexind.strict is set, but {decision}")
    _log_once(level, f"flexind leaves a call to PyTorch. {decision}")
    _record(decision)


@functools.cache
def _log_once(level: int, message: str) -> None:
    log.log(level, "%s", message)


def _record(decision: Decision) -> None:
    for decisions in _recorders:
        decisions.append(decision)


def _location(node: torch.fx.Node) -> str:
    """The innermost frame outside torch, else the innermost one."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])]
    return ":".join((outside or frames)[-1]) if frames else ""
