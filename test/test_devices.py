"""Each vendor's tiles, and that the kernels compile within each card's shared memory. Nothing here runs on a card."""

import itertools

import pytest
from cross_compile import DEVICES

from flexind.templates.device import Device, Vendor
from flexind.templates.portable.config import Pass, Shape, defers_loads, part_widths, shared_bytes, tiling_for

CHECK = "import sys, cross_compile; assert cross_compile.check(*sys.argv[1:])"
INTEL = Device(Vendor.INTEL, "pvc", 64, 128 << 10, 16)


@pytest.mark.parametrize("device", [*DEVICES.values(), INTEL], ids=lambda device: device.arch)
def test_default_tiles_fit(device):
    dims, blocks = (16, 80, 128, 192, 256, 512), (None, 16, 100, 128)
    for qk_dim, v_dim, itemsize, block, mod_tiles in itertools.product(dims, dims, (2, 4, 8), blocks, (0, 2)):
        shape = Shape(qk_dim, v_dim, itemsize, itemsize == 2, block, block, mod_tiles)
        for kind in Pass:
            tiling = tiling_for(device, shape, kind)
            assert defers_loads(device, shape) or shared_bytes(device, shape, kind, tiling) <= device.shared_bytes
            assert tiling.warps * device.wave_size <= 1024


def test_options_and_descriptors_stay_with_their_vendor():
    def features(device):
        tilings = [tiling_for(device, Shape(64, 64, 2, True), kind) for kind in Pass]
        return {tiling.access for tiling in tilings} | {name for tiling in tilings for name, _ in tiling.vendor_options}

    assert features(DEVICES["sm_80"]) == {"pointers"}
    assert features(DEVICES["sm_90"]) == {"tensor_maps", "maxnreg"}
    assert features(DEVICES["gfx942"]) == {"pointers", "waves_per_eu", "matrix_instr_nonkdim", "kpack"}
    assert features(DEVICES["gfx1100"]) == {"pointers", "waves_per_eu"}
    assert features(INTEL) == {"descriptors"}


def test_head_dims_are_composed_from_parts():
    widths = {dim: part_widths(dim) for dim in (1, 64, 72, 96, 100, 192, 320)}
    assert widths == {1: (16,), 64: (64,), 72: (64, 16), 96: (64, 32), 100: (128,), 192: (128, 64), 320: (256, 64)}


def test_rare_branches_compile(run_python):
    run_python(
        "from cross_compile import *; device = DEVICES['sm_90']\n"
        "assert all(cross_compile(launch, device).asm['cubin'] for launch in rare_launches(device))"
    )


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    "case",
    [
        "sm_86:512:bfloat16:float8_e4m3fn",
        "gfx942:128",
        *slow(*(f"{arch}:{head_dim}" for arch in DEVICES for head_dim in (64, 128, 256, 512))),
        *slow(*(f"{arch}:{wide}" for arch in DEVICES for wide in ("128:float32", "512:float32", "512:float64"))),
    ],
)
def test_kernels_compile_within_shared_memory(run_python, case):
    run_python(CHECK, *case.split(":"))
