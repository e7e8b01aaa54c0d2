"""Builds the records that the kernels read, from a problem and its tiling."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import Min

from flexind.templates.device import Device, Vendor
from flexind.templates.entry import Multiple, Value, View, view
from flexind.templates.launch import Descriptor, Scalar
from flexind.templates.lists import lists_of
from flexind.templates.mods import fold
from flexind.templates.mods.triton import bind
from flexind.templates.portable.config import Shape, Tiling, defers_loads, operand_dtype, part_widths, precision
from flexind.templates.portable.forward_kernel import Inputs, Results
from flexind.templates.portable.scores import Scoring
from flexind.templates.portable.tiles import Matrix
from flexind.templates.portable.walk import Axis, Order, Walk
from flexind.templates.problem import LARGEST_HEAD_DIM, LOG2_E, Forward, Problem, Unsupported, score_dtype
from flexind.templates.tensor import Size, Sizes, Tensor, ceil_div, divides

_LARGEST_PLAIN_BLOCK = 1024
_TRITON_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def check_supported(problem: Problem) -> None:
    if max(problem.qk_dim, problem.v_dim) > LARGEST_HEAD_DIM:
        raise Unsupported(f"head dims go up to {LARGEST_HEAD_DIM}, and these are {problem.qk_dim} and {problem.v_dim}")
    for tensor in (problem.query, problem.key, problem.value):
        if tensor.dtype not in (*_TRITON_NAMES, *_FP8):
            raise Unsupported(f"it takes floating-point tensors, not {tensor.dtype}")
    if problem.device.vendor is Vendor.NVIDIA and int(problem.device.arch.removeprefix("sm_")) < 80:
        raise Unsupported(f"it needs sm_80 or later, and this device is {problem.device.arch}")


def _converts(device: Device, dtype: torch.dtype) -> bool:
    """Whether Triton converts this fp8 format on this device."""
    if device.vendor is Vendor.NVIDIA:
        return dtype == torch.float8_e5m2 or (
            dtype == torch.float8_e4m3fn and device.arch not in ("sm_80", "sm_86", "sm_87")
        )
    formats = {"gfx942": _FP8[2:], "gfx950": _FP8[:2]}
    return dtype in formats.get(device.arch, ())


def _describable(tensor: Tensor, sizes: Sizes) -> bool:
    """Descriptors need distinct, contiguous rows that begin at multiples of 16 bytes."""
    outer = all(divides(16 // tensor.dtype.itemsize, stride, sizes) for stride in tensor.strides[:3])
    return tensor.aligned and outer and tensor.strides[2] != 0 and tensor.strides[3] == 1


def _constant_or(stride: Size, passed: Value) -> Value:
    """Constant strides within a tile become immediate offsets, which spares two registers a row."""
    return int(stride) if sympy.sympify(stride).is_number else passed


def matrix(
    problem: Problem,
    tensor: Tensor,
    *,
    rows: int = 0,
    access: str = "pointers",
    writes: bool = False,
    operand: torch.dtype | None = None,
) -> Matrix:
    encoding = ""
    if tensor.dtype in _FP8 and not _converts(problem.device, tensor.dtype):
        if writes:
            raise Unsupported(f"{problem.device.arch} can read {tensor.dtype} but not write it")
        encoding, tensor = str(tensor.dtype).removeprefix("torch."), replace(tensor, dtype=torch.uint8)
    dim = int(tensor.sizes[3])
    deferred = defers_loads(problem.device, Shape.of(problem))
    widths = part_widths(dim, deferred=deferred)
    beyond_maps = access == "tensor_maps" and (max(widths) > 256 or 0 in tensor.strides)
    if deferred or beyond_maps or not _describable(tensor, problem.sizes):
        access = "pointers"
    base, strides = view(tensor, problem.sizes, writes=writes)
    return Matrix(
        base=base,
        strides=(*strides[:2], *map(_constant_or, tensor.strides[2:], strides[2:])),
        length=Scalar(tensor.sizes[2]) if access == "descriptors" else 0,
        dim=dim,
        starts=(0, *itertools.accumulate(widths[:-1])),
        widths=widths,
        operand=_TRITON_NAMES[operand or operand_dtype(problem)],
        encoding=encoding,
        access=access,
        tensor_maps=tuple(Descriptor(tensor, (1, 1, rows, width)) for width in widths if access == "tensor_maps"),
        deferred=deferred,
    )


def tiled(problem: Problem, tensor: Tensor, axis: Axis, tiling: Tiling) -> Matrix:
    """A tensor that is read a tile of `axis` at a time."""
    plain = axis.gathered or (
        tiling.access == "descriptors" and any(t.strides[3] != 1 for t in (problem.query, problem.key, problem.value))
    )
    return matrix(problem, tensor, rows=axis.tile, access="pointers" if plain else tiling.access)


def inputs(problem: Problem, queries: Axis, keys: Axis, tiling: Tiling) -> Inputs:
    key, value = (tiled(problem, tensor, keys, tiling) for tensor in (problem.key, problem.value))
    return Inputs(tiled(problem, problem.query, queries, tiling), key, value, problem.group)


def optional_view(tensor: Tensor | None, sizes: Sizes, *, writes: bool = False) -> View | None:
    return None if tensor is None else view(tensor, sizes, writes=writes)


def results(call: Forward) -> Results:
    statistics = (optional_view(tensor, call.problem.sizes, writes=True) for tensor in (call.lse_log2, call.max_log2))
    return Results(matrix(call.problem, call.out, writes=True), *statistics)


def approximates(problem: Problem) -> bool:
    """Whether mods may use the hardware's coarser functions."""
    return problem.device.vendor is Vendor.NVIDIA and problem.query.dtype.itemsize <= 2


def folds_scale(problem: Problem) -> bool:
    """Whether mods take bare dot products, with the scale merged into their own factors."""
    return problem.query.dtype.itemsize <= 2


def _exponent(problem: Problem) -> tuple[float, fold.Exponent]:
    """The factor of the dot products, and the way from there to base-2 logits."""
    if problem.score_mod is None and problem.scale > 0:
        return 1.0, fold.Exponent(problem.scale * LOG2_E)
    if problem.score_mod is None or not folds_scale(problem):
        return problem.scale, fold.Exponent(LOG2_E, problem.score_mod, unbounded=True)
    return 1.0, fold.exponent(problem.score_mod, problem.scale, "kv", linear=False)


def scoring(problem: Problem, *, checks: bool = True) -> Scoring:
    prescale, exponent = _exponent(problem)
    score_mod, mask_mod = exponent.values, problem.mask_mod
    return Scoring(
        scale=float(problem.scale),
        prescale=float(prescale),
        bounded=not exponent.unbounded,
        to_log2=exponent.factor,
        dtype=_TRITON_NAMES[score_dtype(problem.query.dtype)],
        precision=precision(problem),
        score_mod=score_mod and bind(score_mod, problem.sizes, kind="score", fast=approximates(problem)),
        mask_mod=mask_mod and bind(mask_mod, problem.sizes, kind="mask"),
        score_faults=checks and score_mod is not None and score_mod.fault is not None,
        mask_faults=checks and mask_mod is not None and mask_mod.fault is not None,
    )


def error_options(problem: Problem, tiling: Tiling, *, mods: bool = True) -> dict[str, Any]:
    """The keywords of `checked_launch`."""
    faults = mods and any(mod and mod.fault for mod in (problem.score_mod, problem.mask_mod))
    uses_wgmma = problem.device.arch == "sm_90" and tiling.held >= 64
    return {"possible": faults or problem.sparsity is not None, "deferred": uses_wgmma, **tiling.options}


def _axis(length: Size, block: int, tile: int, *, ragged: bool, gathered: bool = False) -> Axis:
    size: Value = block
    tiles: Value = -(-block // tile)
    if block > _LARGEST_PLAIN_BLOCK:
        # A block longer than the sequence, such as torch's 2**30 for "no mask", is walked only as far as the end.
        tiles = Scalar(Min(tiles, ceil_div(length, tile)))
        size = Multiple(tiles, tile) if block % tile == 0 else Scalar(Min(block, length))
    spans = -(-(tile + block - math.gcd(tile, block)) // block) if gathered else 1
    return Axis(Scalar(length), size, tile, tiles, gathered, spans, ragged)


def held_axis(length: Size, block: int, tile: int, sizes: Sizes) -> Axis:
    return _axis(length, block, tile, ragged=block % tile != 0 or not divides(tile, length, sizes))


def held_tiles(length: Size, block: int, tile: int) -> Size:
    if block % tile == 0:
        return ceil_div(length, tile)
    whole = ceil_div(length, block) - 1
    return whole * -(-block // tile) + ceil_div(length - whole * block, tile)


def stepped_axis(length: Size, block: int, tile: int, sizes: Sizes) -> Axis:
    return _axis(length, block, tile, ragged=not divides(block, length, sizes), gathered=block % tile != 0)


def walk(problem: Problem, held_tile: int, step: int, *, by_query: bool) -> tuple[Walk, Size]:
    """The walk, and the number of held tiles of a head."""
    sizes = problem.sizes
    sides = list(zip((problem.q_len, problem.kv_len), problem.blocks, strict=True))
    (held_length, held_block), (stepped_length, stepped_block) = sides if by_query else sides[::-1]
    held = held_axis(held_length, held_block or held_tile, held_tile, sizes)
    stepped = stepped_axis(stepped_length, stepped_block or step, step, sizes)
    lists = lists_of(problem, by_query=by_query)
    return Walk(held, stepped, lists), held_tiles(held_length, held_block or held_tile, held_tile)


def order(problem: Problem, tiles: Size, *, by_query: bool) -> tuple[Order, Size]:
    """The order of programs, and their number."""
    hint, device = problem.sizes.hint, problem.device
    heads = problem.heads if by_query else problem.kv_heads
    row_bytes = (problem.qk_dim + problem.v_dim) * problem.query.dtype.itemsize
    streamed = row_bytes * (hint(problem.kv_len) / problem.group if by_query else hint(problem.q_len) * problem.group)
    # Enough programs that the last bunch's short lines even out its long ones, and more while they fit the cache.
    wanted = max(-(-3 * device.multiprocessors // hint(tiles)), int(device.l2_bytes / 4 / streamed))
    pairs = problem.batch * heads
    bunches = max(1, hint(pairs) // wanted)
    bunch = Min(-(-hint(pairs) // bunches), pairs)
    return Order(Scalar(heads), Scalar(pairs), Scalar(bunch), Scalar(tiles)), pairs * tiles
