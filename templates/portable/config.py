"""Tiles for each vendor: pure functions of the device and the shape of the work."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Literal

import torch

from flexind.templates.device import Device, Vendor
from flexind.templates.mods.program import Mod, loads
from flexind.templates.problem import Problem

SMALLEST_TILE = 16
"""Triton's products need this many rows and columns."""

_DEFERRED_WIDTH = 64
_MOST_GATHERED = 4
"""About how many blocks a step may gather. Each costs registers."""
_READS_SHARED = ("sm_90", "sm_100", "sm_103")
"""Their matrix instructions read shared memory while the next tile arrives, which takes one more buffer."""

type Access = Literal["pointers", "descriptors", "tensor_maps"]


class Pass(Enum):
    """A kernel, named by what it accumulates."""

    OUT = "out"
    GRAD_QUERY = "grad_query"
    GRAD_KEY_VALUE = "grad_key_value"
    GRAD_KEY = "grad_key"
    GRAD_VALUE = "grad_value"

    @property
    def holds_queries(self) -> bool:
        return self in (Pass.OUT, Pass.GRAD_QUERY)


@dataclass(frozen=True)
class Tiling:
    """A program holds `held` positions of one axis, and takes `stepped` of the other at a time."""

    held: int
    stepped: int
    warps: int
    stages: int
    access: Access = "pointers"
    vendor_options: tuple[tuple[str, int | str], ...] = ()

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, **dict(self.vendor_options)}


@dataclass(frozen=True)
class Shape:
    """All that tiles depend on, beside the device."""

    qk_dim: int
    v_dim: int
    itemsize: int
    """Of the operands of a product."""
    tensor_cores: bool
    q_block: int | None = None
    kv_block: int | None = None
    mod_tiles: int = 0
    """How many loads of the mods take one element a score."""
    light: bool = True
    """The mods need few registers: there is no score_mod, and the mask loads nothing by position."""
    keeps_scores: bool = False
    """The gradient of the score_mod reads the scores."""
    split: bool = False
    """Each fp32 operand becomes three in bf16."""

    @classmethod
    def of(cls, problem: Problem, score_grad: Mod | None = None) -> Shape:
        dtype = operand_dtype(problem)
        q_block, kv_block = problem.blocks
        tensor_cores = dtype.itemsize == 2 or precision(problem) != "ieee"
        mod_tiles = _tile_loads(problem.score_mod) + min(_tile_loads(problem.mask_mod), 1)
        dims = sum(part_widths(problem.qk_dim)), sum(part_widths(problem.v_dim))
        light = problem.score_mod is None and not any(load.depends_on & {"q", "kv"} for load in loads(problem.mask_mod))
        split = precision(problem) == "bf16x6"
        keeps_scores = score_grad is not None and "score" in score_grad.depends_on
        return cls(*dims, dtype.itemsize, tensor_cores, q_block, kv_block, mod_tiles, light, keeps_scores, split)

    @property
    def key_bytes(self) -> int:
        """Of one position's key and value."""
        return (self.qk_dim + self.v_dim) * self.itemsize

    def accumulated(self, kind: Pass) -> int:
        """32-bit words that a held row accumulates."""
        of_values = self.v_dim if kind in (Pass.OUT, Pass.GRAD_VALUE, Pass.GRAD_KEY_VALUE) else 0
        of_keys = 0 if kind in (Pass.OUT, Pass.GRAD_VALUE) else self.qk_dim
        return (of_values + of_keys) * max(self.itemsize // 4, 1)


def power_of_two_from(number: int) -> int:
    return max(SMALLEST_TILE, 1 << (number - 1).bit_length())


def part_widths(dim: int, *, deferred: bool = False) -> tuple[int, ...]:
    """One or two powers of two that cover a head dim, or many narrow ones where loads are deferred."""
    if deferred and dim > _DEFERRED_WIDTH:
        return (_DEFERRED_WIDTH,) * -(-dim // _DEFERRED_WIDTH)
    whole = power_of_two_from(dim)
    rest = power_of_two_from(dim - whole // 2)
    return (whole // 2, rest) if whole // 2 + rest < whole else (whole,)


def operand_dtype(problem: Problem) -> torch.dtype:
    dtype = torch.bfloat16 if problem.query.dtype.itemsize == 1 else problem.query.dtype
    # The interpreter has no bf16 arithmetic.
    return torch.float32 if dtype == torch.bfloat16 and problem.device.vendor is Vendor.CPU else dtype


def precision(problem: Problem) -> str:
    device = problem.device
    has_tf32 = device.vendor in (Vendor.NVIDIA, Vendor.INTEL) or device.arch == "gfx942"
    if problem.query.dtype != torch.float32:
        return "ieee"
    if problem.allow_tf32 and has_tf32:
        return "tf32"
    # Three bf16 terms hold an fp32 exactly. Six of their products are faster than fp32's one, and as accurate.
    return "bf16x6" if device.vendor is Vendor.NVIDIA and max(problem.qk_dim, problem.v_dim) <= 256 else "ieee"


def _tile_loads(mod: Mod | None) -> int:
    return sum("score" in node.depends_on or {"q", "kv"} <= node.depends_on for node in loads(mod))


def nvidia(device: Device, shape: Shape, kind: Pass) -> Tiling:
    words = shape.accumulated(kind)
    if not shape.tensor_cores or words > _most_words(device, kind):
        return _narrow(device, shape, kind)
    if shape.split:
        return Tiling(64, 64 if device.arch in _READS_SHARED and shape.qk_dim + shape.v_dim <= 128 else 32, 4, 1)
    if device.arch not in _READS_SHARED:
        # These hold a product's left operand in registers too.
        return Tiling(128 if kind is Pass.OUT and words <= 128 else 64, 64 if words <= 128 else 32, 4, 2)
    return replace(_warp_groups(shape, kind, words), access="tensor_maps")


def _warp_groups(shape: Shape, kind: Pass, words: int) -> Tiling:
    """Triton does not overlap a program's softmax with its products, so two programs should fit a multiprocessor."""
    two_programs = (("maxnreg", 128),)
    if shape.mod_tiles and words <= 256:
        return Tiling(64, 64, 4, 1) if kind is Pass.OUT else Tiling(64, 32, 4, 2)
    if kind is Pass.GRAD_KEY_VALUE:
        if words > 256 or (words > 128 and shape.keeps_scores):
            return Tiling(64, 32, 4, 3)
        if words <= 128 and shape.itemsize == 2 and not shape.keeps_scores:
            return Tiling(64, 64, 4, 3, vendor_options=(("maxnreg", 168),))
        return Tiling(64, 64, 4, 2 if words > 192 else 3)
    if words > 128 or shape.qk_dim > 128:
        return Tiling(128, 32 if kind is not Pass.OUT and shape.qk_dim + shape.v_dim > 320 else 64, 8, 3)
    if shape.light and shape.itemsize == 2 and words <= (96 if kind is Pass.OUT else 64):
        return Tiling(128, 128 if kind is Pass.OUT and words <= 64 else 64, 8, 3, vendor_options=two_programs)
    if kind is Pass.OUT and shape.light and shape.itemsize == 2 and shape.q_block is None:
        return Tiling(128, 64, 4, 2)
    return Tiling(128, 64, 8, 3) if kind is Pass.GRAD_QUERY and words > 96 else Tiling(64, 64, 4, 3)


def _most_words(device: Device, kind: Pass) -> int:
    """Beyond this, a row's accumulators spill more than they save."""
    return 320 if device.arch == "sm_90" and kind is Pass.GRAD_KEY_VALUE else 256


def amd(device: Device, shape: Shape, kind: Pass) -> Tiling:
    words = shape.accumulated(kind)
    options: tuple[tuple[str, int], ...] = (("waves_per_eu", 2 if words <= 64 else 1),)
    if device.wave_size == 64:
        options += (("matrix_instr_nonkdim", 16), ("kpack", 2 if device.arch in ("gfx90a", "gfx942") else 1))
    if not shape.tensor_cores or words > 256:
        return replace(_narrow(device, shape, kind), vendor_options=options)
    # Four waves accumulate in up to 128 registers a lane.
    held = min(128, 4 * device.wave_size * 128 // power_of_two_from(words))
    stages = 2 if device.arch in ("gfx942", "gfx950") else 1
    return Tiling(held, 64 if kind is Pass.OUT and words <= 128 else 32, 4, stages, vendor_options=options)


def intel(device: Device, shape: Shape, kind: Pass) -> Tiling:
    words = shape.accumulated(kind)
    if not shape.tensor_cores or words > 256:
        return replace(_narrow(device, shape, kind), access="descriptors")
    held = 128 if words <= 128 else 64
    # A sub-group multiplies eight rows at a time.
    return Tiling(held, 64 if words <= 128 else 32, held // 8, 2, "descriptors")


def interpreter(device: Device, shape: Shape, kind: Pass) -> Tiling:
    return Tiling(64, 64, 4, 1)


def _narrow(device: Device, shape: Shape, kind: Pass) -> Tiling:
    """Few rows, whose columns are shared out among the warps: for wide heads, and products without tensor cores."""
    held = 32 if max(shape.accumulated(kind), shape.qk_dim) <= (512 if shape.tensor_cores else 128) else 16
    return Tiling(held, 32 if shape.itemsize < 8 else 16, min(8, 256 // device.wave_size), 2)


_VENDORS = {Vendor.NVIDIA: nvidia, Vendor.AMD: amd, Vendor.INTEL: intel, Vendor.CPU: interpreter}


def shared_bytes(device: Device, shape: Shape, kind: Pass, tiling: Tiling) -> int:
    """An upper bound on what Triton allocates, which the cross-compile tests hold it to."""
    row = shape.key_bytes
    held = tiling.held * (shape.qk_dim * shape.itemsize if kind in (Pass.OUT, Pass.GRAD_VALUE) else row)
    scores = tiling.held * tiling.stepped
    mods = shape.mod_tiles * scores * 4 * tiling.stages
    weights = 0 if shape.itemsize == 2 and tiling.held >= 16 * tiling.warps else scores * max(shape.itemsize, 4)
    buffers = tiling.stages
    if device.vendor is Vendor.NVIDIA and not (device.arch in _READS_SHARED and tiling.held >= 64):
        buffers = max(buffers - 1, 1)
        weights = max(weights, scores * shape.itemsize) * (2 if kind is Pass.GRAD_KEY_VALUE else 1)
    elif device.vendor is Vendor.NVIDIA and device.arch != "sm_90" and kind is not Pass.OUT:
        weights += scores * shape.itemsize * 2
    if device.vendor is Vendor.NVIDIA and device.arch != "sm_90" and shape.itemsize == 4 and shape.tensor_cores:
        # tf32 tiles are copied to be transposed.
        buffers += (3 if device.arch in _READS_SHARED else 1) if tiling.stages > 1 else 0
    if shape.split:
        held, weights, buffers = held * 3 // 2, weights * 3 // 2, tiling.stages
    stepped = buffers * tiling.stepped * (row + (0 if kind.holds_queries else 8))
    if device.vendor is not Vendor.NVIDIA:
        # The held tiles pass through to registers before the loop.
        return max(held, stepped + weights + mods)
    return held + stepped + weights + mods + 2048


def defers_loads(device: Device, shape: Shape) -> bool:
    """Whether even the smallest tiles are too large to keep whole, as for fp32 at head dim 512 in 99 KB."""
    smallest = Tiling(SMALLEST_TILE, SMALLEST_TILE, 4, 1)
    return 0 < device.shared_bytes < shared_bytes(device, shape, Pass.GRAD_KEY, smallest)


def _with_held(tiling: Tiling, held: int) -> Tiling:
    return replace(tiling, held=held, warps=max(min(4, tiling.warps), min(tiling.warps * held // tiling.held, 16)))


def _ever_smaller(tiling: Tiling) -> Iterator[Tiling]:
    while True:
        yield tiling
        if tiling.stages > 2:
            tiling = replace(tiling, stages=tiling.stages - 1)
        elif tiling.stepped > max(SMALLEST_TILE, tiling.held // 4):
            tiling = replace(tiling, stepped=tiling.stepped // 2)
        elif tiling.held > SMALLEST_TILE:
            tiling = _with_held(tiling, tiling.held // 2)
        elif tiling.stages > 1:
            tiling = replace(tiling, stages=1)
        else:
            return


def _within_blocks(tiling: Tiling, held_block: int | None, stepped_block: int | None) -> Tiling:
    """A held tile lies in one block. A step should too, but from small or odd blocks it is gathered."""
    if held_block is not None:
        held = min(tiling.held, power_of_two_from(held_block))
        tiling = _with_held(tiling, held // 2 if held > 64 and held_block % held == 64 else held)
    if stepped_block is not None and stepped_block % tiling.stepped == 64:
        tiling = replace(tiling, stepped=64)
    if stepped_block is not None:
        tiling = replace(tiling, stepped=min(tiling.stepped, power_of_two_from(_MOST_GATHERED * stepped_block)))
    return tiling


def fitted(device: Device, shape: Shape, kind: Pass, tiling: Tiling) -> Tiling:
    """The wanted tiling, cut down to the mask's blocks and the device's shared memory."""
    blocks = (shape.q_block, shape.kv_block) if kind.holds_queries else (shape.kv_block, shape.q_block)
    if defers_loads(device, shape):
        return replace(tiling, held=SMALLEST_TILE, stepped=SMALLEST_TILE, warps=4, stages=1)
    if device.arch == "sm_90" and (shape.v_dim % 64 or (kind is not Pass.OUT and shape.qk_dim % 64)):
        # Where a product sums over more than 32 rows of a tile with under 64 columns, ptxas before 13.1 may take the
        # tile's address from an unset register (Triton issues 10573 and 11366).
        tiling = replace(tiling, stepped=min(tiling.stepped, 32))
    for smaller in _ever_smaller(_within_blocks(tiling, *blocks)):
        if device.vendor is Vendor.CPU or shared_bytes(device, shape, kind, smaller) <= device.shared_bytes:
            break
    return smaller


def tiling_for(device: Device, shape: Shape, kind: Pass) -> Tiling:
    return fitted(device, shape, kind, _VENDORS[device.vendor](device, shape, kind))


@dataclass(frozen=True)
class BackwardConfig:
    query: Tiling
    key: Tiling
    value: Tiling | None
    """None: the key's kernel computes both gradients."""


def forward_config(device: Device, shape: Shape) -> Tiling:
    return tiling_for(device, shape, Pass.OUT)


def backward_config(device: Device, shape: Shape) -> BackwardConfig:
    query = tiling_for(device, shape, Pass.GRAD_QUERY)
    if shape.accumulated(Pass.GRAD_KEY_VALUE) <= _most_words(device, Pass.GRAD_KEY_VALUE):
        return BackwardConfig(query, tiling_for(device, shape, Pass.GRAD_KEY_VALUE), None)
    # Computing the scores once more costs less than spilling two accumulators.
    return BackwardConfig(query, tiling_for(device, shape, Pass.GRAD_KEY), tiling_for(device, shape, Pass.GRAD_VALUE))


def variants(device: Device, shape: Shape, kind: Pass, tiling: Tiling) -> list[Tiling]:
    """Neighbours of a tiling that are worth timing. Narrow masks favour small tiles, and dense ones large."""
    tiling = replace(tiling, vendor_options=tuple(item for item in tiling.vendor_options if item[0] != "maxnreg"))
    held, stepped = max(tiling.held // 2, SMALLEST_TILE), max(tiling.stepped // 2, SMALLEST_TILE)
    wanted = (
        _with_held(tiling, held if tiling.held >= 128 else 2 * tiling.held),
        replace(tiling, stepped=stepped),
        replace(tiling, stepped=min(2 * tiling.stepped, 128)),
        replace(tiling, stages=tiling.stages + 1 if tiling.stages < 3 else 2),
    )
    return [fitted(device, shape, kind, variant) for variant in wanted]
