"""`flexind.explain`: what each attention call became, and why."""

from __future__ import annotations

import os
import textwrap
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch._functorch.config

from flexind.backend import Backend
from flexind.lowerings import report
from flexind.lowerings.report import Decision

_COLUMNS = ("#", "operator", "source", "query", "key", "dtype", "template")
_SHADES = " ░▒▓█"
_DEFAULT_TILE = (128, 128)


@dataclass(frozen=True, repr=False)
class Explanation:
    calls: tuple[Decision, ...]
    """In the order in which they were compiled. A backward is a call of its own."""

    def __repr__(self) -> str:
        if not self.calls:
            return "No attention call was compiled."
        rows = [_COLUMNS, *(_cells(number, call) for number, call in enumerate(self.calls))]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        header, *lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        details = (textwrap.indent(_details(call), " " * (widths[0] + 2)) for call in self.calls)
        return "\n".join([header, *(f"{line}\n{more}" for line, more in zip(lines, details, strict=True))])

    def draw(self, call: int = 0, *, batch: int = 0, head: int = 0, width: int = 64) -> str:
        """The mask of one forward call as text, with queries downwards. A blank has no score to compute.

        The darker a character, the more of its scores the mask keeps. Tiles share one where `width` demands.
        """
        decision = self.calls[call]
        if decision.probe is None or not decision.probe.has_run:
            raise ValueError(f"call {call} has no mask to draw: it is no forward call that ran on a flexind kernel")
        batches, heads, q_len, kv_len = decision.probe.sizes
        if not (0 <= batch < batches and 0 <= head < heads and width > 0):
            raise ValueError(f"call {call} has {batches} batch entries and {heads} heads, and a width must be positive")
        tile = decision.tile or _DEFAULT_TILE
        rows = (range(first, min(first + tile[0], q_len)) for first in range(0, q_len, tile[0]))
        shares = torch.stack([_pool(decision.probe.kept(batch, head, row).float().mean(0), tile[1]) for row in rows])
        side = -(-max(q_len, kv_len) // width)
        merged = [-(-max(side, *tile) // extent) for extent in tile]
        shades = (_pool(_pool(shares, merged[1]).T, merged[0]).T * (len(_SHADES) - 1)).ceil().int().tolist()
        picture = "".join(f"|{''.join(_SHADES[shade] for shade in line)}|\n" for line in shades)
        counts = f"{shares.count_nonzero()} of {shares.numel()} tiles of {tile[0]}x{tile[1]} hold scores"
        return f"{picture}{counts}, {(shares == 1).sum()} of them full. A character is {merged[0]}x{merged[1]} tiles."


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Compiles and runs the call once under `flexind.config`, but never strictly. Backwards are only compiled."""
    # Dynamo keeps what it compiled on the code object, so a new one is neither served by nor added to an older cache.
    fresh = types.FunctionType(_call.__code__.replace(), globals())
    options: dict[str, Any] = {"flexind.strict": False, "fx_graph_cache": False, "fx_graph_remote_cache": False}
    with (
        torch._functorch.config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True),
        report.recording() as decisions,
    ):
        torch.compile(fresh, backend=Backend(), dynamic=False, options=options)(function, args, kwargs)
    return Explanation(tuple(decisions))


def _call(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _cells(number: int, call: Decision) -> tuple[str, ...]:
    site = call.site
    shapes = ("x".join(map(str, shape)) for shape in (site.query, site.key))
    dtype = str(site.dtype).removeprefix("torch.")
    return str(number), site.operator, os.path.basename(site.location), *shapes, dtype, call.template or "none"


def _details(call: Decision) -> str:
    return f"because {call.reason}" if call.template is None else f"{call.mask}\n{call.config}"


def _pool(values: torch.Tensor, size: int) -> torch.Tensor:
    """The means of runs of `size` along the last dimension."""
    padded = torch.nn.functional.pad(values, (0, -values.shape[-1] % size), value=torch.nan)
    return padded.unflatten(-1, (-1, size)).nanmean(-1)
