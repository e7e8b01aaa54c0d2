"""Export and packaging in one call."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch._inductor
from torch.nn.attention.flex_attention import BlockMask
from torch.utils import _pytree as pytree

from flexind.backend import inductor_config
from flexind.lowerings import compat
from flexind.mask_inputs import MaskInput


def aot_compile(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    package_path: str | os.PathLike[str] | None = None,
) -> str:
    """Compiles a module or a function for inference into one .pt2 file, and returns its path.

    The arguments are those of `torch.export.export`. Where they hold a BlockMask, the package takes the tuple
    `flexind.block_mask_inputs(mask)`. Options come from `flexind.config` and `torch._inductor.config`.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the model's positional arguments, not a {type(args).__name__}")
    path = None if package_path is None else os.path.expanduser(package_path)
    if path is not None and not path.endswith(".pt2"):
        raise ValueError(f"package_path must end in .pt2, and it is {path!r}")
    module = model if isinstance(model, torch.nn.Module) else _as_module(model)
    given = tuple(args), dict(kwargs or {})
    leaves, structure = pytree.tree_flatten(given, is_leaf=lambda leaf: isinstance(leaf, BlockMask))
    masks = {place: MaskInput(leaf) for place, leaf in enumerate(leaves) if isinstance(leaf, BlockMask)}
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # It knows the tensors by their identity.
        others = structure.unflatten(None if place in masks else leaf for place, leaf in enumerate(leaves))
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *others)
    dynamic = isinstance(dynamic_shapes, dict | tuple | list)
    # Detached, because export takes one tensor in two places for one input.
    leaves = [leaf.detach() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    for place, mask in masks.items():
        leaves[place] = mask.examples(dynamic=dynamic)
    if masks and dynamic:
        named = inspect.signature(module.forward).bind(*given[0], **given[1]).arguments
        dynamic_shapes = _with_masks(named if isinstance(dynamic_shapes, dict) else [*named.values()], dynamic_shapes)
    with torch.no_grad():
        with compat.exporting_views(), _frozen(module), _masks_rebuilt(module, structure, masks):
            program = torch.export.export(
                module, *structure.unflatten(leaves), dynamic_shapes=dynamic_shapes, strict=False
            )
        return str(
            torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=inductor_config())
        )


def _as_module(function: Callable[..., Any]) -> torch.nn.Module:
    class Function(torch.nn.Module):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

    # Export matches dynamic_shapes to the parameters of forward.
    if sys.version_info >= (3, 14):  # Annotations may name what is imported only for a type checker.
        from annotationlib import Format

        signature = inspect.signature(function, annotation_format=Format.STRING)
    else:
        signature = inspect.signature(function)
    first = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    vars(Function.forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
    return Function()


@contextlib.contextmanager
def _frozen(module: torch.nn.Module) -> Iterator[None]:
    """On the CPU, flex_attention refuses a tensor that requires a gradient even under no_grad."""
    trained = [parameter.requires_grad_(False) for parameter in module.parameters() if parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


def _with_masks(value: Any, shapes: Any) -> Any:
    """`shapes`, where each BlockMask is as dynamic as the model allows."""
    if isinstance(value, BlockMask):
        if shapes is not None:
            raise ValueError(f"dynamic_shapes must have None for a BlockMask, whose sizes follow the model's: {shapes}")
        return MaskInput(value).dynamic_shapes()
    if isinstance(value, dict) and isinstance(shapes, dict):
        return {key: _with_masks(value.get(key), shapes.get(key)) for key in value | shapes}
    if isinstance(value, tuple | list) and type(shapes) in (tuple, list) and len(value) == len(shapes):
        return type(shapes)(map(_with_masks, value, shapes))
    return shapes


@contextlib.contextmanager
def _masks_rebuilt(
    module: torch.nn.Module, structure: pytree.TreeSpec, masks: Mapping[int, MaskInput]
) -> Iterator[None]:
    """Lets the module take tuples for BlockMasks. Hooks keep its signature and the names of its weights."""
    call = contextlib.ExitStack()

    def before(_: torch.nn.Module, *given: Any) -> Any:
        leaves = structure.flatten_up_to(given)
        installed: list[tuple[int, torch.Tensor]] = []
        for place, mask in masks.items():
            leaves[place] = call.enter_context(mask.rebuilt(leaves[place], installed))
        return structure.unflatten(leaves)

    with (
        call,
        module.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
        module.register_forward_hook(lambda *_: call.close()),
    ):
        yield
