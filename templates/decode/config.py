"""Tiles and splits for few queries: a pure function of the device and the shape of the work."""

from __future__ import annotations

from dataclasses import dataclass, replace

from flexind.templates.device import Device
from flexind.templates.portable.config import SMALLEST_TILE, Pass, Shape, Tiling, fitted, power_of_two_from, tiling_for

_STEP_BYTES = 32 * 1024
_SMALL_PROGRAMS = {256: (32, 1, 5), 512: (16, 1, 4), 1024: (32, 2, 3)}
"""By the bytes of a key and its value: the keys of a step, the warps, and the programs for each multiprocessor."""


@dataclass(frozen=True)
class DecodeConfig:
    tiling: Tiling
    heads: int
    """Query heads in a tile."""
    queries: int
    """Positions in a tile."""
    programs: int
    """How many it takes to keep the device's memory busy."""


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
    # Ragged lines leave rests beside their whole shares, and those need room too.
    programs = 1.5 if demand.ragged and tiling.held > SMALLEST_TILE else 2
    if device.arch == "sm_90" and shape.itemsize == 2 and tiling.held < 64:
        tiling, programs = _for_sm_90(shape, demand, tiling, programs)
    packs = -(-demand.heads // tiling.held)
    heads = -(-demand.heads // packs)
    queries = min(demand.queries, tiling.held // heads)
    return DecodeConfig(tiling, heads, queries, int(programs * device.multiprocessors))


def _for_sm_90(shape: Shape, demand: Demand, tiling: Tiling, programs: float) -> tuple[Tiling, float]:
    """`programs` is for each multiprocessor. Fewer mean less to merge, but must keep enough bytes in flight."""
    if demand.ragged and demand.bare and tiling.held == SMALLEST_TILE and shape.key_bytes <= 1024:
        # Here programs begin and end all the time. Many small ones fit side by side, and read while others wait.
        stepped, warps, programs = _SMALL_PROGRAMS[max(power_of_two_from(shape.key_bytes), 256)]
        return replace(tiling, stepped=min(tiling.stepped, stepped), warps=warps), programs
    if tiling.stepped * shape.key_bytes <= _STEP_BYTES // 2:
        return replace(tiling, vendor_options=(("maxnreg", 168),)), programs if demand.ragged else 3
    whole_blocks = shape.kv_block is None or shape.kv_block % 128 == 0
    if demand.ragged or not (demand.bare and shape.light and whole_blocks) or tiling.stepped < 64:
        return tiling, programs
    if demand.brief and tiling.stepped == 64 and tiling.held == SMALLEST_TILE:
        # The time is that of one program's steps.
        return replace(tiling, stepped=128, warps=8), 1
    return tiling, 1
