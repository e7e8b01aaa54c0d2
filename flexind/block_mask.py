"""`create_block_mask` without the quadratic cost."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._dynamo.exc import FailOnRecompileLimitHit, Unsupported
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.nn.attention.flex_attention import BlockMask, _get_mod_type, _ModificationType, _vmap_for_bhqkv

from flexind.backend import backend
from flexind.lowerings import block_mask_operators as operators
from flexind.lowerings import compat

type MaskMod = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
type Shape = tuple[int, int, int, int]

# Up to this many scores, evaluating them all takes a small part of the seconds that a compilation would.
_DIRECT_SCORES = {"cpu": 2**28, "gpu": 2**22}
_PIECE_SCORES = {"cpu": 2**20, "gpu": 2**22}
# Every mask of a program passes through one compiled function, for which Dynamo would allow eight.
_COMPILED_MASKS = 256


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """The BlockMask that torch's function of this name returns, in memory proportional to the result.

    It works in eager code, under torch.compile and in exported models, where the sizes may be dynamic.
    An eager call compiles its kernels if the mask is large, or if `_compile` is set.
    """
    if _get_mod_type(mask_mod) != _ModificationType.MASK_MOD:
        raise TypeError("create_block_mask needs a mask_mod(b, h, q_idx, kv_idx), and was given a score_mod")
    shape = (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN)
    blocks = _static(BLOCK_SIZE if isinstance(BLOCK_SIZE, (tuple, list)) else (BLOCK_SIZE, BLOCK_SIZE))
    if len(blocks) != 2 or blocks[0] < 1 or blocks[1] < 1:
        raise ValueError(f"BLOCK_SIZE must be a positive integer or a pair of them, not {BLOCK_SIZE}")
    device = torch.device(_default_device() if device is None else device)
    if torch.compiler.is_compiling():
        lists = _traced_lists(mask_mod, shape, device, blocks, separate_full_blocks)
    else:
        lists = _eager_lists(mask_mod, shape, device, blocks, separate_full_blocks, compiled=_compile)
    if not separate_full_blocks:
        lists = [*lists[:2], None, None, *lists[4:6], None, None]
    fields: list[Any] = [(Q_LEN, KV_LEN), *lists, blocks, mask_mod]
    mask = BlockMask(*fields)
    if compute_dq_write_order:
        compat.add_dq_write_order(mask, dq_kv_order)
    return mask


@torch.compiler.assume_constant_result
def _default_device() -> str:
    """Torch's own function takes the accelerator that it was built for, even on a machine without one."""
    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def _static(numbers: Sequence[int]) -> tuple[int, ...]:
    """Under `dynamic=True`, Dynamo would make symbols of them."""
    return tuple([operator.index(number) for number in numbers])


def _dense(mask_mod: MaskMod, indices: list[torch.Tensor]) -> torch.Tensor:
    with TransformGetItemToIndex():
        keep = _vmap_for_bhqkv(mask_mod, prefix=())(*indices)
    if keep.dtype != torch.bool or keep.dim() != 4:
        raise TypeError(f"a mask_mod must return one torch.bool, not a {keep.dim() - 4}-d tensor of {keep.dtype}")
    return keep


def _counts(keep: torch.Tensor, blocks: tuple[int, ...]) -> list[Any]:
    return [(keep.shape[2 + axis] + blocks[axis] - 1) // blocks[axis] for axis in (0, 1)]


def _traced_lists(
    mask_mod: MaskMod, shape: Shape, device: torch.device, blocks: tuple[int, ...], separate_full: bool
) -> list[Any]:
    keep = _dense(mask_mod, [torch.ops.flexind.positions(length, device) for length in shape])
    blocks = _static(blocks)
    counts = _counts(keep, blocks)
    if compat.is_exporting():
        # Export refuses a size that is 1 for only some inputs, so such lists get an empty second row or column.
        counts = [count if has_static_value(count) else torch.sym_max(count, 2) for count in counts]
    return torch.ops.flexind.block_lists(keep, blocks, counts, separate_full, [])


@functools.cache
def _compiled_lists() -> Callable[..., list[Any]]:
    compiled = torch.compile(_traced_lists, backend=backend, dynamic=True, fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=_COMPILED_MASKS)(compiled)


@torch.no_grad()
def _eager_lists(
    mask_mod: MaskMod, shape: Shape, device: torch.device, blocks: tuple[int, ...], separate_full: bool, compiled: bool
) -> list[Any]:
    if min(shape) < 0:
        raise ValueError(f"B, H, Q_LEN and KV_LEN must not be negative, and are {shape}")
    kind = "cpu" if device.type == "cpu" else "gpu"
    if (compiled or math.prod(shape) > _DIRECT_SCORES[kind]) and device.type in ("cpu", "cuda", "xpu"):
        try:
            return _compiled_lists()(mask_mod, shape, device, blocks, separate_full)
        except (Unsupported, FailOnRecompileLimitHit):
            pass  # Torch's function takes mask_mods that Dynamo cannot trace, so this one must too.
    return operators.lists_of(
        _kept_by_pieces(mask_mod, shape, device, blocks, _PIECE_SCORES[kind]), blocks, separate_full
    )


def _kept_by_pieces(
    mask_mod: MaskMod, shape: Shape, device: torch.device, blocks: tuple[int, ...], scores: int
) -> torch.Tensor:
    """`kept_scores` of the whole mask, from pieces of about so many scores."""
    units = (1, 1, *blocks)
    counts = [-(-length // unit) for length, unit in zip(shape, units, strict=True)]
    kept = torch.empty(counts, dtype=torch.int32, device=device)
    indices = [torch.arange(length, device=device) for length in shape]
    cuts: list[list[slice]] = []
    room = scores // math.prod(blocks)
    for count in reversed(counts):
        step = max(min(count, room), 1)
        cuts.insert(0, [slice(start, start + step) for start in range(0, count, step)])
        room //= step
    for piece in itertools.product(*cuts):
        parts = zip(indices, piece, units, strict=True)
        keep = _dense(mask_mod, [index[cut.start * unit : cut.stop * unit] for index, cut, unit in parts])
        kept[piece] = operators.kept_scores(keep, blocks, _counts(keep, blocks))
    return kept
