"""Views of a tile of scores by thread. Four threads share a row, and none of these functions moves a register."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flexind.templates.hopper import tiles
from flexind.templates.hopper.tiles import ROWS
from flexind.templates.plan.words import WORDS_PER_ROW


@gluon.jit
def by_thread(tile):
    """(row, thread, register), where the registers are in the order of a mask word's bits."""
    pairs = tile.reshape([ROWS, tile.shape[1] // 8, WORDS_PER_ROW, 2]).permute((0, 2, 1, 3))
    return pairs.reshape([ROWS, WORDS_PER_ROW, tile.shape[1] // WORDS_PER_ROW])


@gluon.jit
def by_column(view):
    columns: gl.constexpr = view.shape[2] * WORDS_PER_ROW
    tile = view.reshape([ROWS, WORDS_PER_ROW, columns // 8, 2]).permute((0, 2, 1, 3)).reshape([ROWS, columns])
    return gl.convert_layout(tile, tiles.accumulator_layout(columns), assert_trivial=True)


@gluon.jit
def grid(columns: gl.constexpr):
    """The row (as a column vector) and the thread (as a row vector) of each mask word."""
    layout: gl.constexpr = gl.SliceLayout(2, by_thread(tiles.zeros(columns)).type.layout)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return rows[:, None], gl.arange(0, WORDS_PER_ROW, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def registers(columns: gl.constexpr):
    """The number of each element among its thread's. It is a constant of the instruction that uses it."""
    view = by_thread(tiles.zeros(columns))
    number = gl.arange(0, view.shape[2], gl.SliceLayout(0, gl.SliceLayout(1, view.type.layout)))
    return by_column(gl.broadcast(number[None, :][:, None, :], view)[0])


@gluon.jit
def spread(per_thread, columns: gl.constexpr):
    """Gives each element the value of its row and thread."""
    return by_column(gl.broadcast(per_thread[:, :, None], by_thread(tiles.zeros(columns)))[0])


@gluon.jit
def kept(words, columns: gl.constexpr):
    return True if words is None else spread(words, columns) & (1 << registers(columns)) != 0


@gluon.jit
def mask(tile, words, fill: gl.constexpr):
    """`where(kept(words), tile, fill)`. Written so, LLVM would gather the tests' results into words once more."""
    if words is not None:
        tile = gl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b32 bit; and.b32 bit, $2, $3; setp.ne.b32 p, bit, 0; selp.f32 $0, $1, $4, p; }",
            "=f,f,r,r,f",
            [tile, spread(words, tile.shape[1]), 1 << registers(tile.shape[1]), gl.full_like(tile, fill)],
            gl.float32,
            True,
            1,
        )
    return tile


@gluon.jit
def pack(tile, dtype: gl.constexpr):
    """Rounds to 16 bits, two values a register. LLVM would carry single ones through a loop, and shuffle them."""
    low, high = gl.split(tile.reshape([ROWS, tile.shape[1] // 2, 2]))
    assembly: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(assembly, "=r,f,f", [low, high], gl.int32, True, 1)


@gluon.jit
def unpack(packed, dtype: gl.constexpr):
    columns: gl.constexpr = 2 * packed.shape[1]
    tile = gl.join(packed.to(gl.int16), (packed >> 16).to(gl.int16)).to(dtype, bitcast=True).reshape([ROWS, columns])
    return gl.convert_layout(tile, tiles.accumulator_layout(columns), assert_trivial=True)
