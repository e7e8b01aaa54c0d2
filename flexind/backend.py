"""The torch.compile backend, and the Inductor settings that it stands for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch._dynamo.symbolic_convert import InstructionTranslator

import flexind.lowerings  # noqa: F401 (it checks the version of torch, before the hooks rely on it)
from flexind import autograd_threads, cpu_refusals, dtensor_calls, fallbacks
from flexind.lowerings import compat, sdpa_calls
from flexind.lowerings.device import describe_device
from flexind.lowerings.graph_pass import HOOKS, AttentionPass
from flexind.lowerings.mods.dynamo_graphs import keep_source_lines
from flexind.lowerings.options import Options
from flexind.settings import config
from flexind.templates.select import import_templates

_PREFIX = "flexind."
_PASS_SWITCHES = ("use_pre_grad_passes", "use_joint_graph_passes", "use_post_grad_passes")
_REWRITE_SWITCHES = ("pattern_matcher", "joint_graph_constant_folding")


def inductor_config(**options: object) -> dict[str, Any]:
    """Inductor settings that turn flexind on under the stock backend and in AOTInductor."""
    return _passes(config.resolve(options), {})


def _passes(options: Options, patches: Mapping[str, Any]) -> dict[str, Any]:
    return {hook: AttentionPass(hook, options, tuple(_users_passes(patches, hook))) for hook in HOOKS}


def _users_passes(patches: Mapping[str, Any], hook: str) -> Iterator[Callable[..., None]]:
    for one in compat.custom_passes(_setting(patches, hook)):
        yield from one.before if isinstance(one, AttentionPass) else [one]


class Backend:
    """Inductor with flexind's passes. `torch.compile(backend="flexind")` finds it through an entry point."""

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
        resolved = config.resolve(ours)
        inductor.config |= _passes(resolved, inductor.config)
        if not all(_setting(inductor.config, switch) for switch in _PASS_SWITCHES):
            # mode="lite" would skip our passes along with the rewrites that it means to avoid.
            inductor.config |= dict.fromkeys(_PASS_SWITCHES, True)
            inductor.config |= dict.fromkeys(_REWRITE_SWITCHES, False)
        sdpa_calls.rewrite(graph, resolved)
        keep_source_lines(graph)
        with compat.tangents_like_outputs(), compat.few_full_collections():
            for device in {one.device for one in example_inputs if isinstance(one, torch.Tensor) and one.is_cuda}:
                _warm_up(device)
            return fallbacks.call_deeply(inductor, graph, example_inputs)

    def reset(self) -> None:
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


@functools.cache
def _warm_up(device: torch.device) -> None:
    with fallbacks.warming_up(device):
        import_templates(describe_device(device))


def _setting(patches: Mapping[str, Any], name: str) -> Any:
    return patches.get(name, getattr(torch._inductor.config, name))


def _uses_flexind(compiler: object) -> bool:
    if isinstance(compiler, torch._TorchCompileInductorWrapper):
        passes = compat.custom_passes(_setting(compiler.config, "post_grad_custom_post_pass"))
        return any(isinstance(one, AttentionPass) for one in passes)
    return isinstance(compiler, Backend)


def _is_tracing_for_us() -> bool:
    compiler = InstructionTranslator.current_tx().output.compiler_fn
    while compiler is not None and not _uses_flexind(compiler):
        compiler = _wrapped_by(compiler)
    return compiler is not None


def _wrapped_by(compiler: Any) -> Any:
    # Under DistributedDataParallel, Dynamo calls a method of the object that splits the graph by gradient buckets.
    splitter = getattr(compiler, "__self__", None)
    places = (compiler, "_torchdynamo_orig_backend"), (compiler, "compiler_fn"), (splitter, "backend_compile_fn")
    return next(filter(None, (getattr(owner, name, None) for owner, name in places)), None)


backend = Backend()
autograd_threads.trace_gradients_on_the_caller()
cpu_refusals.lift_while(_is_tracing_for_us)
dtensor_calls.intercept(_is_tracing_for_us)
