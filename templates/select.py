"""Which template takes a call."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from types import ModuleType
from typing import Literal

from flexind.templates.block_mask.request import Request
from flexind.templates.device import Device, Vendor
from flexind.templates.launch import Recipe
from flexind.templates.problem import Backward, Forward, Unsupported

Template = Literal["auto", "cpu", "portable", "hopper", "decode"]


def select(call: Forward | Backward, template: Template = "auto") -> Recipe:
    """The recipe of the first template that accepts the call."""
    reasons = []
    for name in _names(call, template):
        try:
            return _recipe(name, call)
        except Unsupported as reason:
            reasons.append(f"{name} template: {reason}")
    raise Unsupported("; ".join(reasons))


def alternatives(call: Forward | Backward, template: Template, selected: Recipe) -> list[Recipe]:
    """Recipes worth timing against the selected one: its template's other configs, and the other templates."""
    configs = getattr(_module(selected.template), "alternatives", lambda _: ())(call)
    others = [(name, None) for name in _names(call, template) if name != selected.template]
    recipes = {selected.launches: selected}
    for name, config in [*((selected.template, config) for config in configs), *others]:
        with contextlib.suppress(Unsupported):
            recipe = _recipe(name, call, config)
            recipes.setdefault(recipe.launches, recipe)
    return list(recipes.values())[1:]


def _names(call: Forward | Backward, template: Template) -> list[str]:
    names: list[str] = _candidates(call.problem.device) if template == "auto" else [template]
    if isinstance(call, Backward):
        return [name for name in names if name != "decode"] or ["portable"]
    return names


def select_block_mask(request: Request, template: Template = "auto") -> Recipe:
    """Block lists are built in C++ beside the CPU template, and in Triton beside all others."""
    in_cpp = request.device.vendor is Vendor.CPU and template in ("auto", "cpu")
    _check_runnable("cpu" if in_cpp else "portable", request.device)
    return importlib.import_module(f"flexind.templates.block_mask.{'cpu' if in_cpp else 'gpu'}").recipe(request)


def import_templates(device: Device) -> None:
    """Ahead of their first use, which would take a third of a second."""
    for name in _candidates(device):
        with contextlib.suppress(Unsupported):
            _check_runnable(name, device)
            _module(name)


def _candidates(device: Device) -> list[str]:
    """Fastest first."""
    if device.vendor is Vendor.CPU:
        return ["cpu"]
    return ["decode", "hopper", "portable"] if is_hopper(device) else ["decode", "portable"]


def is_hopper(device: Device) -> bool:
    return device.vendor is Vendor.NVIDIA and device.arch == "sm_90"


def _recipe(name: str, call: Forward | Backward, config: object = None) -> Recipe:
    _check_runnable(name, call.problem.device)
    build = _module(name).forward if isinstance(call, Forward) else _module(name).backward
    return build(call) if config is None else build(call, config)


def _module(name: str) -> ModuleType:
    # Imported late, because all but the CPU's import Triton.
    return importlib.import_module(f"flexind.templates.{name}")


def _check_runnable(name: str, device: Device) -> None:
    if name == "cpu":
        if device.vendor is not Vendor.CPU:
            raise Unsupported(f"it needs CPU tensors, and these are on {device.arch}")
        return
    if name == "hopper" and not is_hopper(device):
        raise Unsupported(f"it needs an NVIDIA sm_90 GPU, and this device is {device.vendor.value} {device.arch}")
    if importlib.util.find_spec("triton") is None:
        raise Unsupported("Triton is not installed")
    triton = importlib.import_module("triton")
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        raise Unsupported(f"it needs Triton 3.6 or newer, and this is Triton {triton.__version__}")
    if device.vendor is Vendor.CPU and not triton.knobs.runtime.interpret:
        raise Unsupported("on CPU tensors it runs only in Triton's interpreter (TRITON_INTERPRET=1)")
