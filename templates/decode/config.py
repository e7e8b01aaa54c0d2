"""Tiles and splits for few queries: a pure function of the device and the shape of the work."""

from __future__ import annotations

from dataclasses import dataclass, replace

from flexind.templates.device import Device
from flexind.templates.portable.config import SMALLEST_TILE, Pass, Shape, Tiling, fitted, power_of_two_from, tiling_for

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


def decode_config(device: Device, shape: Shape, heads: int, queries: int, *, ragged: bool, bare: bool) -> DecodeConfig:
    """`heads` query heads read the same keys, for each of `queries` positions.

    `ragged` lines differ in length. A `bare` loop has no score_mod, and converts no keys.
    """
    widest = tiling_for(device, replace(shape, q_block=None, kv_block=None, light=False), Pass.OUT)
    rows = min(widest.held, power_of_two_from(heads * queries))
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
    programs = 1.5 if ragged and tiling.held > SMALLEST_TILE else 2
    if device.arch == "sm_90" and shape.itemsize == 2 and tiling.held < 64:
        tiling, programs = _for_hopper(shape, tiling, programs, ragged=ragged, bare=bare)
    packs = -(-heads // tiling.held)
    heads = -(-heads // packs)
    return DecodeConfig(tiling, heads, min(queries, tiling.held // heads), int(programs * device.multiprocessors))


def _for_hopper(shape: Shape, tiling: Tiling, programs: float, *, ragged: bool, bare: bool) -> tuple[Tiling, float]:
    """And the programs for each multiprocessor. Fewer mean less to merge, but must keep enough bytes in flight."""
    if ragged and bare and tiling.held == SMALLEST_TILE and shape.key_bytes <= 1024:
        # Here programs begin and end all the time. Many small ones fit side by side, and read while others wait.
        if shape.key_bytes > 512:
            return replace(tiling, warps=2), 3
        return replace(tiling, warps=1, stepped=min(tiling.stepped, 32 if shape.key_bytes <= 256 else 16)), 4
    if tiling.stepped * shape.key_bytes <= _STEP_BYTES // 2:
        return replace(tiling, vendor_options=(("maxnreg", 168),)), programs if ragged else 3
    gathers = shape.kv_block is not None and shape.kv_block < tiling.stepped
    return tiling, 1 if bare and shape.light and tiling.stepped >= 64 and not (ragged or gathers) else programs
