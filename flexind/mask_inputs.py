"""A BlockMask as plain tensors, which is all that a package can take."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim
from torch.nn.attention.flex_attention import BlockMask
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_BACKWARD_LISTS = ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices")


def block_mask_inputs(mask: BlockMask) -> tuple[torch.Tensor, ...]:
    """What a package takes in place of a BlockMask, in this order:

    1. kv_num_blocks and kv_indices, then full_kv_num_blocks and full_kv_indices if the mask has them;
    2. an empty int32 tensor of shape (query length, key length, 0);
    3. the tensors that mask_mod captures, in the order in which it first uses them.
    """
    return MaskInput(mask).tensors()


class MaskInput:
    def __init__(self, mask: BlockMask) -> None:
        self._mask = mask
        self._lists = {name: getattr(mask, name) for name in _LISTS if getattr(mask, name) is not None}
        self._captures = _captures(mask)

    def tensors(self) -> tuple[torch.Tensor, ...]:
        lengths = self._mask.kv_indices.new_empty((*self._mask.seq_lengths, 0), dtype=torch.int32)
        return (*self._lists.values(), lengths, *self._captures)

    def examples(self, *, dynamic: bool) -> tuple[torch.Tensor, ...]:
        tensors = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in self.tensors()]
        if dynamic:
            # Export fixes every size of 1, and a short example has just one block.
            for place, tensor in enumerate(tensors[: len(self._lists)]):
                block_axes = 1 + place % 2
                sizes = (*tensor.shape[:-block_axes], *(max(size, 2) for size in tensor.shape[-block_axes:]))
                tensors[place] = tensor.expand(sizes).contiguous()
        return tuple(tensors)

    def dynamic_shapes(self) -> tuple[tuple[Dim, ...], ...]:
        shapes = (tensor.shape for tensor in self.examples(dynamic=True))
        return tuple(tuple(Dim.AUTO if size > 1 else Dim.STATIC for size in shape) for shape in shapes)

    @contextlib.contextmanager
    def rebuilt(
        self, tensors: Sequence[torch.Tensor], installed: list[tuple[int, torch.Tensor]]
    ) -> Iterator[BlockMask]:
        """The mask of these tensors. Meanwhile its mask_mod reads them in place of the example's captures.

        `installed` is shared by the masks of a call. It pairs the id of each replaced capture with its input.
        """
        lengths, *captures = tensors[len(self._lists) :]
        lists: dict[str, Any] = dict.fromkeys(_LISTS + _BACKWARD_LISTS)
        lists.update(zip(self._lists, tensors, strict=False))
        mask_mod = self._mask.mask_mod
        with contextlib.ExitStack() as undo:
            inputs = dict(zip(map(id, self._captures), captures, strict=True))
            swap = _Swap(inputs, undo)
            swap.visit(mask_mod)
            shared = [(key, earlier) for key, earlier in installed if key in inputs and id(earlier) in swap.met]
            for key, earlier in shared:
                _require_equal(inputs[key], earlier)
            installed += inputs.items()
            reached = swap.met | dict(shared).keys()
            if missed := [tuple(tensor.shape) for tensor in self._captures if id(tensor) not in reached]:
                raise ValueError(
                    f"the mask_mod uses a tensor of shape {missed[0]} that cannot become an input of the package. "
                    "Let it reach the tensor through a closure, a default, a global, a partial or an attribute"
                )
            q_len, kv_len, _ = lengths.shape
            yield BlockMask((q_len, kv_len), **lists, BLOCK_SIZE=self._mask.BLOCK_SIZE, mask_mod=mask_mod)


def _require_equal(one: torch.Tensor, other: torch.Tensor) -> None:
    """Two mask_mods may reach a tensor through one variable, which can hold only one of their inputs."""
    for size, other_size in zip(one.shape, other.shape, strict=True):
        torch._check(size == other_size)
    torch._assert_async((one == other).all(), "flexind: masks that shared a tensor at export were given different ones")


class _Uses(TorchFunctionMode):
    """Notes the tensors that operations read and that none of them made."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, torch.Tensor] = {}
        self.captures: list[torch.Tensor] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.captures += self._unseen((args, kwargs))
        result = function(*args, **(kwargs or {}))
        self._unseen(result)
        return result

    def _unseen(self, tree: Any) -> list[torch.Tensor]:
        tensors = (leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor))
        unseen = {id(tensor): tensor for tensor in tensors if id(tensor) not in self.seen}
        self.seen |= unseen
        return list(unseen.values())


def _captures(mask: BlockMask) -> list[torch.Tensor]:
    device = mask.kv_indices.device

    def call() -> None:
        with torch.no_grad():
            mask.mask_mod(*torch.zeros(4, dtype=torch.int32, device=device).unbind())

    call()  # A tensor that a lazy import makes on first use is a capture too.
    with _Uses() as uses:
        call()
    return uses.captures


class _Swap:
    """Replaces tensors wherever a function can reach them, until `undo` closes."""

    def __init__(self, replacements: Mapping[int, torch.Tensor], undo: contextlib.ExitStack) -> None:
        self._replacements, self._undo = replacements, undo
        self._visited: set[int] = set()
        self.met: set[int] = set()
        """The id of each tensor that was in such a place, replaced or not."""

    def visit(self, holder: Any) -> None:
        if id(holder) in self._visited or isinstance(holder, type | types.ModuleType | torch.Tensor):
            return
        self._visited.add(id(holder))
        for value, store in list(_places(holder)):
            leaves, structure = pytree.tree_flatten(value)
            self.met.update(id(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor))
            if self._replacements.keys() & map(id, leaves):
                store(structure.unflatten(self._replacements.get(id(leaf), leaf) for leaf in leaves))
                self._undo.callback(store, value)
            for leaf in leaves:
                self.visit(leaf)


def _places(holder: Any) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """Each value that `holder` refers to, with a function that stores another there."""

    def attribute(owner: Any, name: str) -> tuple[Any, Callable[[Any], None]]:
        return getattr(owner, name), functools.partial(setattr, owner, name)

    def item(table: dict[str, Any], name: str) -> tuple[Any, Callable[[Any], None]]:
        return table[name], functools.partial(table.__setitem__, name)

    if isinstance(holder, types.FunctionType):
        yield from (attribute(cell, "cell_contents") for cell in holder.__closure__ or () if cell != types.CellType())
        yield from (attribute(holder, name) for name in ("__defaults__", "__kwdefaults__"))
        yield from (item(holder.__globals__, name) for name in holder.__code__.co_names if name in holder.__globals__)
    elif isinstance(holder, types.MethodType):
        yield from (attribute(holder, name) for name in ("__self__", "__func__"))
    elif isinstance(holder, functools.partial):
        yield (holder.func, holder.args, holder.keywords, vars(holder)), holder.__setstate__  # type: ignore[attr-defined]
    elif hasattr(holder, "__dict__"):
        yield from (item(vars(holder), name) for name in vars(holder))
