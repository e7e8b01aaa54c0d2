"""Tiles and splits for few queries: a pure function of the device and the shape of the work."""

from __future__ import annotations

from dataclasses import dataclass, replace

from flexind.templates.device import Device, Vendor
from flexind.templates.portable.config import Pass, Shape, Tiling, fitted, power_of_two_from, tiling_for

_STEP_BYTES = 32 * 1024


@dataclass(frozen=True)
class DecodeConfig:
    tiling: Tiling
    heads: int
    """Query heads in a tile."""
    queries: int
    """Positions in a tile."""
    programs: int
    """How many it takes to keep the device's memory busy."""
    overlapped: bool = False
    """Each kernel is launched while the one before it still runs."""


def decode_config(device: Device, shape: Shape, heads: int, queries: int, *, plain: bool) -> DecodeConfig:
    """`heads` query heads read the same keys, for each of `queries` positions. A `plain` loop does little but load."""
    widest = tiling_for(device, replace(shape, q_block=None, kv_block=None, light=False), Pass.OUT)
    rows = min(widest.held, power_of_two_from(heads * queries))
    step = min(128, power_of_two_from(_STEP_BYTES // ((shape.qk_dim + shape.v_dim) * shape.itemsize)))
    wanted = replace(
        widest,
        held=rows,
        stepped=step if shape.itemsize == 2 else min(step, widest.stepped),
        warps=widest.warps if rows == widest.held else 4,
        access="pointers" if widest.access == "tensor_maps" else widest.access,
    )
    tiling = fitted(device, replace(shape, q_block=None), Pass.OUT, wanted)
    packs = -(-heads // tiling.held)
    heads = -(-heads // packs)
    recent = device.vendor is Vendor.NVIDIA and int(device.arch.removeprefix("sm_")) >= 90
    resident = _resident_programs(device, shape, tiling, plain=plain)
    if resident == 3:
        tiling = replace(tiling, vendor_options=(("maxnreg", 168),))
    programs = resident * device.multiprocessors
    return DecodeConfig(tiling, heads, min(queries, tiling.held // heads), programs, overlapped=recent)


def _resident_programs(device: Device, shape: Shape, tiling: Tiling, *, plain: bool) -> int:
    """For each multiprocessor. Fewer mean less to merge, but they must keep enough bytes in flight."""
    if device.arch != "sm_90" or shape.itemsize > 2 or tiling.held >= 64:
        return 2
    if tiling.stepped * (shape.qk_dim + shape.v_dim) * shape.itemsize <= _STEP_BYTES // 2:
        return 3
    return 1 if plain and tiling.stepped >= 64 else 2
