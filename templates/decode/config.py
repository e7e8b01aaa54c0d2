"""Tiles and splits for few queries: a pure function of the device and the shape of the work."""

from __future__ import annotations

from dataclasses import dataclass, replace

from flexind.templates.device import Device
from flexind.templates.portable.config import (
    SMALLEST_TILE,
    Pass,
    Shape,
    Tiling,
    fitted,
    part_widths,
    power_of_two_from,
    tiling_for,
)

LINE_BYTES = 128
"""Of NVIDIA's caches."""
_STEP_BYTES = 32 * 1024
_FINE_STEP = 16
_STREAMED_ROWS = range(8, 33)
"""The matrix instruction takes eight at least, and the planner has 32 bits for a key."""
_STREAMED_SCORES = 4096
"""Of a tile, in the scorer's registers."""


@dataclass(frozen=True)
class DecodeConfig:
    tiling: Tiling
    heads: int
    """Query heads in a tile."""
    queries: int
    """Positions in a tile."""
    programs: int
    """How many it takes to keep the device's memory busy."""
    streams: bool = False
    """It is for the streaming kernel."""

    @property
    def step(self) -> int:
        """Shares are made of so many keys."""
        return _FINE_STEP if self.streams else self.tiling.stepped


@dataclass(frozen=True)
class Demand:
    """What tiles and splits depend on, beside a `Shape`."""

    heads: int
    """Query heads that read the same keys."""
    queries: int
    ragged: bool
    """Lines differ in length."""
    bare: bool
    """There is no score_mod, and keys need no conversion."""
    brief: bool
    """Lines are too short to split, and too few to fill the device."""
    itemsizes: tuple[int, int]
    """Of keys and of values."""


def decode_config(device: Device, shape: Shape, demand: Demand) -> DecodeConfig:
    widest = tiling_for(device, replace(shape, q_block=None, kv_block=None, light=False), Pass.OUT)
    rows = min(widest.held, power_of_two_from(demand.heads * demand.queries))
    step = min(128, power_of_two_from(_STEP_BYTES // shape.key_bytes))
    wanted = replace(
        widest,
        held=rows,
        stepped=step if shape.itemsize == 2 else min(step, widest.stepped),
        warps=widest.warps if rows == widest.held else 4,
        access="pointers" if widest.access == "tensor_maps" else widest.access,
    )
    tiling = fitted(device, replace(shape, q_block=None), Pass.OUT, wanted)
    programs = 2
    if device.arch == "sm_90" and shape.itemsize == 2 and tiling.held < 64:
        tiling, programs = _for_sm_90(shape, demand, tiling)
    packs = -(-demand.heads // tiling.held)
    heads = -(-demand.heads // packs)
    queries = min(demand.queries, tiling.held // heads)
    return DecodeConfig(tiling, heads, queries, programs * device.multiprocessors)


def streamed_widths(dim: int) -> tuple[int, ...]:
    """The columns of the values are rows of the matrix instruction, which has 64."""
    return part_widths(-(-dim // 64) * 64)


def stream_config(device: Device, shape: Shape, demand: Demand) -> DecodeConfig | None:
    rows = max(1 << (demand.heads * demand.queries - 1).bit_length(), _STREAMED_ROWS.start)
    dims = shape.qk_dim, shape.v_dim
    if device.arch != "sm_90" or rows not in _STREAMED_ROWS or max(dims) > 256 or sum(dims) < 128:
        return None
    sides = list(zip(demand.itemsizes, dims, strict=True))
    key_bytes = sum(size * dim for size, dim in sides)
    padded_bytes = sum(size * sum(streamed_widths(dim)) for size, dim in sides)
    keys, fp8 = 1 << (_STEP_BYTES // padded_bytes).bit_length() - 1, 1 in demand.itemsizes
    # The scorer takes over half a microsecond for a tile, however few its bytes, and fp8's padding is widened too.
    if fp8 and keys * key_bytes <= 20 * 1024 and 4 * key_bytes <= 3 * padded_bytes:
        keys *= 2
    keys = max(min(keys, _STREAMED_SCORES // rows), 64)
    # More bytes under way slow the stream down, above all if heads share lines. Widening fp8 holds a slot for longer.
    most_bytes = 3 * _STEP_BYTES if fp8 and all(size * dim % LINE_BYTES == 0 for size, dim in sides) else 72 * 1024
    stages = 3 if 3 * keys * key_bytes <= most_bytes else 2
    tiling = Tiling(rows, keys, 4, stages)
    return DecodeConfig(tiling, demand.heads, demand.queries, device.multiprocessors, streams=True)


def _for_sm_90(shape: Shape, demand: Demand, tiling: Tiling) -> tuple[Tiling, int]:
    """And the programs for each multiprocessor. Fewer mean less to merge, but must keep enough bytes in flight."""
    if tiling.stepped * shape.key_bytes <= _STEP_BYTES // 2:
        return replace(tiling, vendor_options=(("maxnreg", 168),)), 3
    whole_blocks = shape.kv_block is None or shape.kv_block % 128 == 0
    if demand.ragged or not (demand.bare and shape.light and whole_blocks) or tiling.stepped < 64:
        return tiling, 2
    if demand.brief and tiling.stepped == 64 and tiling.held == SMALLEST_TILE:
        # The time is that of one program's steps.
        return replace(tiling, stepped=128, warps=8), 1
    return tiling, 1
