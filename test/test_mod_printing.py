"""The text of printed mods, and that every compiler takes it."""

import torch
from expecttest import assert_expected_inline
from mod_programs import StaticSizes, translate

from flexind.templates.mods.triton import bind


def body(kind, mod, *captures, shape=(4, 16, 2048, 2048), fast=False):
    source = bind(translate(kind, mod, captures, shape), StaticSizes(), kind, fast=fast).function.source
    return "".join(line.strip() + "\n" for line in source.splitlines()[2:])


def test_a_proven_index_is_neither_wrapped_nor_checked_nor_wide():
    text = body("score", lambda score, b, h, q, kv, table: score + table[h, q - kv + 2048], torch.empty(16, 4096))
    assert_expected_inline(
        text,
        """\
t0 = q - kv
t1 = t0 + 2048
t2 = tl.load(captures[0].base + h * tl.cast(captures[0].strides[0], tl.int64) + t1)
t3 = score + t2
return (t3, tl.cast(False, tl.int1),)
""",
    )


def test_division_costs_what_its_operands_demand():
    text = body("mask", lambda b, h, q, kv, lengths: (q // 12 == (q - kv) % 8) & (kv < lengths[b]), torch.arange(4))
    assert_expected_inline(
        text,
        """\
t0 = tl.cast(tl.cast(q, tl.uint32) // tl.cast(tl.cast(12, tl.int32), tl.uint32), tl.int32)
t1 = q - kv
t2 = t1 & 7
t3 = t0 == t2
t4 = tl.load(captures[0].base + b)
t5 = tl.maximum(t4, tl.cast(-2147483648, tl.int64))
t6 = tl.minimum(t5, tl.cast(2147483647, tl.int64))
t7 = tl.cast(t6, tl.int32)
t8 = kv < t7
t9 = t3 & t8
return (t9, tl.cast(False, tl.int1),)
""",
    )


def test_the_hardware_tanh_is_used_on_request():
    assert_expected_inline(
        body("score", lambda score, *_: 30 * torch.tanh(score / 30), fast=True),
        """\
t0 = score * 0.03333333333333333
t1 = hardware_tanh(t0)
t2 = t1 * 30.0
return (t2, tl.cast(False, tl.int1),)
""",
    )


def test_the_gradient_of_a_dot_product_is_two_loops():
    rows = [torch.empty(2048, 64, requires_grad=True) for _ in range(2)]
    text = body("grad", lambda score, b, h, q, kv, x, y: score * torch.tanh(torch.dot(x[q], y[kv])), *rows)
    assert text.count("in range(64):") == text.count("scatter_add(") == 2


CROSS_COMPILE = """
import torch
from mod_programs import SHAPE, StaticSizes, describe, launch, translate
from test_mod_operations import FLOAT_OPERATIONS, INTEGER_OPERATIONS
from gluon_mod_kernel import on_a_tile

from flexind.fallbacks import cross_compile
from flexind.templates.device import Device, Vendor
from flexind.templates.entry import triton_launch
from flexind.templates.launch import Pointer
from flexind.templates.mods.triton import bind


def mod(score, b, h, q, kv, table, slopes, temperature, flags):
    floats = "tanh erf sin sqrt log floor maximum exp".split()
    bias = table[h, q] + table[b, kv] + table[q - kv, 0]
    total = sum(FLOAT_OPERATIONS[name](score * slopes[h], bias) for name in floats)
    integers = sum(INTEGER_OPERATIONS[name](q - kv, kv + 1) for name in ("// 3", "% 8", "remainder", "operators"))
    return torch.where(flags[kv] | ((q / (kv + 1)).sqrt() > 2), total / temperature, integers * 0.5)


captures = [torch.ones(8, 64, dtype=torch.bfloat16), torch.ones(3), torch.tensor(2.0), torch.ones(64, dtype=torch.bool)]
captures = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in captures]
program = translate("grad", mod, captures, (2, 3, 64, 64))
tiles = [torch.empty(SHAPE), torch.empty(SHAPE), torch.empty(SHAPE, dtype=torch.bool)]
cross_compile(launch("grad", program, tiles, tiles[1:]), Device(Vendor.AMD, "gfx942", wave_size=64))

arguments = {"mod": bind(program, StaticSizes(), "grad", fast=True), "data": Pointer(describe("data", tiles[0]), True)}
tile = triton_launch("tile", on_a_tile, arguments, (1,), language="gluon", num_warps=4)
print(cross_compile(tile, Device(Vendor.NVIDIA, "sm_90")).asm["ptx"])
"""
GLUON_KERNEL = """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def on_a_tile(mod, data):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 16])
    q = gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
    kv = gl.arange(0, 16, gl.SliceLayout(0, layout))[None, :]
    score = gl.load(data + q * 16 + kv)
    grad, fault = mod.function(score, gl.program_id(0), gl.program_id(1), q, kv, score + 1, q >= kv, mod.captures)
    gl.store(data + q * 16 + kv, grad, ~fault)
"""


BLOCK_LISTS = """
import torch
from mod_programs import domain, translate

from flexind.fallbacks import cross_compile
from flexind.templates.block_mask import gpu
from flexind.templates.block_mask.request import Request, Side
from flexind.templates.device import Device, Vendor

shape, side = (1, 1, 256, 256), Side(256, 128, 2, 2)
mask = translate("mask", lambda b, h, q, kv, ids: (ids[q] == ids[kv]) & (q >= kv), [torch.arange(200)], shape)
nvidia = (Device(Vendor.NVIDIA, arch) for arch in ("sm_80", "sm_90"))
for device in (*nvidia, Device(Vendor.AMD, "gfx942", wave_size=64)):
    for launch in gpu.recipe(Request("lists", device, domain(shape), mask, side, side)).launches:
        print(cross_compile(launch, device).name)
"""


def test_the_kernels_of_block_lists_compile(run_python):
    assert set(run_python(BLOCK_LISTS).split()) == {
        f"flexind_mask_{name}" for name in ("summarise", "classify", "list_blocks")
    }


def test_a_mod_compiles_for_amd_and_inside_gluon(run_python, tmp_path):
    (tmp_path / "gluon_mod_kernel.py").write_text(GLUON_KERNEL)
    ptx = run_python(CROSS_COMPILE)
    assert "tanh.approx.f32" in ptx and "div.rn.f32" in ptx
    # A thread holds 8 scores, in 2 rows and 4 columns. It adds for each score, each row, each column, and two scalars.
    assert ptx.count("relaxed.add.f32") == 8 + 2 + 4 + 1 + 1
