"""The implementations of attention that the benchmark compares."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from flexind.bench.inputs import dense_mask
from flexind.bench.oracle import Call
from flexind.bench.workloads import Workload
from flexind.lowerings.options import parse

OURS = "flexind"
STOCK = "stock"
_FA3_MODULES = "flash_attn_interface", "fa3_fwd_interface"


class NotApplicable(Exception):
    """The contender has no way to express the workload."""


@dataclass(frozen=True)
class Task:
    workload: Workload
    call: Call
    through_sdpa: bool
    """Compilers get scaled_dot_product_attention in place of flex_attention."""


@dataclass(frozen=True)
class Attention:
    function: Callable[[Tensor, Tensor, Tensor], Tensor]
    trains: bool = True


@dataclass(frozen=True)
class Contender:
    name: str
    kind: str
    options: dict[str, object] = field(default_factory=dict)

    def attention(self, task: Task) -> Attention:
        return _KINDS[self.kind](task, self)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        settings: dict[str, Any] = {}
        if self.kind == OURS:
            options = {f"flexind.{name}": value for name, value in self.options.items()}
            settings = {"backend": "flexind", "options": {"flexind.strict": True, **options}}
        elif self.kind == "autotuned":
            settings = {"mode": "max-autotune-no-cudagraphs"}
        return torch.compile(function, fullgraph=True, dynamic=False, **settings)


def parse_contender(text: str) -> Contender:
    """Reads a name, which for flexind may carry options: "flexind:template=portable,strict=false"."""
    kind, _, settings = text.partition(":")
    if kind not in _KINDS:
        raise ValueError(f"unknown contender {kind!r}: choose from {', '.join(_KINDS)}")
    pairs = [setting.removeprefix("flexind.").partition("=") for setting in settings.split(",") if setting]
    if pairs and (kind != OURS or not all(equals for _, equals, _ in pairs)):
        raise ValueError(f"cannot read {text!r}: only flexind takes options, as in flexind:template=portable")
    return Contender(text, kind, {name: parse(name, value) for name, _, value in pairs})


def default_contenders(device: torch.device) -> list[str]:
    if device.type != "cuda" or torch.version.hip:
        return [OURS, STOCK, "sdpa"]
    installed = {"fa3": _fa3_module(), "fa4": _installed("flash_attn") and _installed("flash_attn.cute")}
    return [OURS, STOCK, "cudnn", "fa2", *(name for name, found in installed.items() if found)]


def compilers_only(contender: Contender) -> None:
    if contender.kind not in (OURS, STOCK):
        raise NotApplicable


def front_door(task: Task) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function that a compiler gets, and its arguments beside query, key and value."""
    call = task.call
    if task.through_sdpa:
        return _sdpa, _sdpa_arguments(task)
    return flex_attention, {"score_mod": call.score_mod, "block_mask": call.block_mask, "enable_gqa": call.group > 1}


def _compiled(task: Task, contender: Contender) -> Attention:
    function, arguments = front_door(task)
    if contender.kind == "fa4":
        arguments["kernel_options"] = {"BACKEND": "FLASH"}
    trains = contender.kind == OURS or task.through_sdpa or task.call.query.device.type != "cpu"
    return Attention(functools.partial(contender.compile(function), **arguments), trains)


def _fa4(task: Task, contender: Contender) -> Attention:
    return _compiled(Task(task.workload, task.call, through_sdpa=False), contender)


def _eager_sdpa(task: Task, contender: Contender) -> Attention:
    return Attention(functools.partial(_sdpa, **_sdpa_arguments(task)))


def _forced_sdpa(backend: SDPBackend, task: Task, contender: Contender) -> Attention:
    # A dense mask saves these kernels no work, so they are no rivals where it is large.
    takes_masks = backend == SDPBackend.CUDNN_ATTENTION and task.workload.decodes
    if not takes_masks and task.call.block_mask is not None and not _is_causal(task.workload):
        raise NotApplicable
    arguments = _sdpa_arguments(task)

    def function(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return _sdpa(query, key, value, **arguments)

    return Attention(function)


def _fa3(task: Task, contender: Contender) -> Attention:
    sizes = {term.kind: term.size for term in task.workload.terms}
    if sizes.keys() - {"causal", "window", "softcap"}:
        raise NotApplicable
    name = _fa3_module() or _FA3_MODULES[0]
    kernel = functools.partial(
        importlib.import_module(name).flash_attn_func,
        causal=bool(sizes.keys() & {"causal", "window"}),
        window_size=(sizes["window"] - 1, 0) if "window" in sizes else (-1, -1),
        softcap=float(sizes.get("softcap", 0)),
        num_splits=0 if task.workload.decodes else 1,
    )

    def function(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return kernel(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)).transpose(1, 2)

    return Attention(function, trains=name == _FA3_MODULES[0])


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    grouped = query.size(1) != key.size(1)
    return scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, enable_gqa=grouped)


def _sdpa_arguments(task: Task) -> dict[str, Any]:
    block_mask, is_causal = task.call.block_mask, _is_causal(task.workload)
    if task.call.score_mod is not None or any(term.kind in ("paged", "fp8") for term in task.workload.terms):
        raise NotApplicable
    return {"mask": None if block_mask is None or is_causal else dense_mask(block_mask), "is_causal": is_causal}


def _is_causal(workload: Workload) -> bool:
    return [term.kind for term in workload.terms] == ["causal"] and workload.shape.q_len == workload.shape.kv_len


def _fa3_module() -> str | None:
    return next(filter(_installed, _FA3_MODULES), None)


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


_KINDS: dict[str, Callable[[Task, Contender], Attention]] = {
    OURS: _compiled,
    STOCK: _compiled,
    "autotuned": _compiled,
    "sdpa": _eager_sdpa,
    "cudnn": functools.partial(_forced_sdpa, SDPBackend.CUDNN_ATTENTION),
    "fa2": functools.partial(_forced_sdpa, SDPBackend.FLASH_ATTENTION),
    "fa3": _fa3,
    "fa4": _fa4,
}
