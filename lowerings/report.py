"""What each attention call became: the log, and the records behind `flexind.explain`."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor.virtualized import V

import flexind
from flexind.lowerings.mask_probe import MaskProbe
from flexind.lowerings.nodes import named_arguments, operator_of, positional, traced
from flexind.lowerings.operands import Operands
from flexind.lowerings.options import Options
from flexind.lowerings.sizes import typical
from flexind.templates.launch import Recipe
from flexind.templates.mods.program import INDICES, in_order
from flexind.templates.mods.ranges import Domain
from flexind.templates.mods.rectangles import rectangle_tests
from flexind.templates.problem import Backward, Forward, Problem, Unsupported

log = logging.getLogger("flexind")

_recorded: contextvars.ContextVar[list[Decision] | None] = contextvars.ContextVar("flexind decisions", default=None)


class StrictError(RuntimeError):
    """`flexind.strict` is set, and an attention call cannot run on a flexind kernel."""


class Slower(Unsupported):
    """Our kernels could take the call, but PyTorch's are expected to be faster, or were asked for."""


@dataclass(frozen=True)
class Site:
    """An attention call in the user's program. The shapes are those of the example that it was compiled for."""

    operator: str
    location: str
    """File and line, where the graph kept them."""
    dtype: torch.dtype
    query: tuple[int, ...]
    key: tuple[int, ...]
    value: tuple[int, ...]

    @classmethod
    def of(cls, node: torch.fx.Node) -> Site:
        operator, inputs = operator_of(node), positional(node)[:3]
        if isinstance(operator, torch._ops.OpOverload):
            inputs = tuple(named_arguments(node)[name] for name in ("query", "key", "value"))
        return cls.at(operator, node.meta, *map(traced, inputs))

    @classmethod
    def at(cls, operator: Any, meta: Mapping[str, Any], *inputs: torch.Tensor) -> Site:
        shapes = (tuple(map(typical, tensor.shape)) for tensor in inputs)
        return cls(operator_name(operator), _location(meta.get("stack_trace") or ""), inputs[0].dtype, *shapes)

    def __str__(self) -> str:
        return f"{self.operator} at {self.location}" if self.location else self.operator


@dataclass(frozen=True)
class Decision:
    site: Site
    template: str | None
    """None when no flexind kernel runs."""
    reason: str = ""
    """Why none does."""
    config: object = None
    kernels: tuple[str, ...] = ()
    mask: str = ""
    """What the analysis of the mask found."""
    tile: tuple[int, int] | None = None
    probe: MaskProbe | None = field(default=None, repr=False)

    def __str__(self) -> str:
        if self.template is None:
            return f"{self.site}: no flexind kernel, because {self.reason}"
        return f"{self.site}: {self.template} template; {self.mask}; {self.config}"


@contextlib.contextmanager
def recording() -> Iterator[list[Decision]]:
    """Collects the decisions of this thread. Its graphs gain mask probes, so they must not be cached."""
    decisions: list[Decision] = []
    token = _recorded.set(decisions)
    try:
        yield decisions
    finally:
        _recorded.reset(token)


def taken(site: Site, operands: Operands, call: Forward | Backward, recipe: Recipe) -> None:
    is_recorded = _recorded.get() is not None
    if is_recorded or log.isEnabledFor(logging.INFO):
        kernels = tuple(launch.kernel.name for launch in recipe.launches)
        is_probed = is_recorded and isinstance(call, Forward) and not V.graph.cpp_wrapper
        probe = MaskProbe(operands, call.problem) if is_probed else None
        mask = _describe_mask(call.problem)
        _note(Decision(site, recipe.template, "", recipe.config, kernels, mask, recipe.tile, probe))


def empty(site: Site) -> None:
    _note(Decision(site, None, "the input is empty"))


def declined(site: Site, reason: Unsupported, options: Options) -> None:
    """Notes that a call is left to PyTorch, or raises if the options forbid that."""
    decision = Decision(site, None, str(reason))
    _refuse_if_strict(decision, options)
    if not isinstance(reason, Slower) and _recorded.get() is None:
        _warn_once(f"flexind leaves a call to PyTorch. {decision}")
    else:
        _note(decision)


def mask_declined(reason: Unsupported, options: Options) -> None:
    message = f"create_block_mask must evaluate every score: {reason}"
    _refuse_if_strict(message, options)
    _warn_once(message)


def _refuse_if_strict(what: object, options: Options) -> None:
    if options.strict:
        raise StrictError(f"flexind.strict is set, but {what}") from None


def operator_name(operator: Any) -> str:
    return operator.__name__.removesuffix(".default").lstrip("_")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _note(decision: Decision) -> None:
    log.info("%s", decision)
    if (decisions := _recorded.get()) is not None:
        decisions.append(decision)


def _location(stack_trace: str) -> str:
    """The innermost frame outside torch, else the innermost one. Ours do not count."""
    ours, torchs = (package.__path__[0] + os.sep for package in (flexind, torch))
    frames = [frame for frame in re.findall(r'File "(.+)", line (\d+)', stack_trace) if not frame[0].startswith(ours)]
    outside = [frame for frame in frames if not frame[0].startswith(torchs)]
    return ":".join((outside or frames)[-1]) if frames else ""


def _describe_mask(problem: Problem) -> str:
    found = []
    if problem.sparsity is not None:
        varying = [name for axis, name in enumerate(("batch", "head")) if problem.lists_vary(axis, by_query=True)]
        scope = f"per {' and '.join(varying)}" if varying else "shared"
        found.append(f"{problem.sparsity.q_block}x{problem.sparsity.kv_block} block lists, {scope}")
    if (mask := problem.mask_mod) is not None:
        loads = {node.value.name for node in in_order([mask.result]) if node.op == "load"}
        read = [name for name in INDICES if name in mask.depends_on] + ["tensor"] * len(loads)
        found.append(f"mask of ({', '.join(read)})")
        if rectangle_tests(mask, Domain.of(problem)).may_keep_any.op != "constant":
            found.append("bounded on a tile from its corners")
        if mask.fault is not None:
            found.append("indices or divisors checked at run time")
    return ", ".join(found) or "no mask"
