"""The torch.compile backend, and the Inductor settings that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.config

from flexind import cpu_training
from flexind.lowerings import compat
from flexind.lowerings.graph_pass import AttentionPass
from flexind.lowerings.options import Options
from flexind.settings import config

_PASS = "post_grad_custom_post_pass"
_PREFIX = "flexind."


def inductor_config(**options: object) -> dict[str, Any]:
    """Inductor settings that turn flexind on under the stock backend and in AOTInductor."""
    return _settings(config.resolve(options), getattr(torch._inductor.config, _PASS))


def _settings(options: Options, other_passes: Any) -> dict[str, Any]:
    before: list[Callable[..., None]] = []
    for other in compat.custom_passes(other_passes):
        before.extend(other.before if isinstance(other, AttentionPass) else [other])
    return {_PASS: AttentionPass(options, tuple(before))}


class Backend:
    """Inductor with flexind's pass. `torch.compile(backend="flexind")` finds it through an entry point."""

    __name__ = "flexind"

    def __call__(
        self,
        graph: torch.fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> Any:
        theirs = dict(options or {})
        ours = {key.removeprefix(_PREFIX): theirs.pop(key) for key in list(theirs) if key.startswith(_PREFIX)}
        # The stock backend's own object, so that modes and Inductor's options are checked and applied as there.
        inductor = torch._TorchCompileInductorWrapper(mode, theirs, None, **named)
        inductor.config |= _settings(config.resolve(ours), _setting(inductor.config, _PASS))
        if not _setting(inductor.config, "use_post_grad_passes"):
            # mode="lite" would skip our pass along with the rewrites that it means to avoid.
            inductor.config |= {"use_post_grad_passes": True, "pattern_matcher": False}
        return inductor(graph, example_inputs)

    def reset(self) -> None:
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def _setting(patches: Mapping[str, Any], name: str) -> Any:
    return patches.get(name, getattr(torch._inductor.config, name))


def _uses_flexind(compiler: object) -> bool:
    if isinstance(compiler, torch._TorchCompileInductorWrapper):
        return any(isinstance(one, AttentionPass) for one in compat.custom_passes(_setting(compiler.config, _PASS)))
    return isinstance(compiler, Backend)


backend = Backend()
cpu_training.allow_for(_uses_flexind)
