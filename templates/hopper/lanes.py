"""Views of a tile of scores by thread. Four threads share a row, and none of these functions moves a register."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flexind.templates.hopper import tiles
from flexind.templates.hopper.tiles import ROWS
from flexind.templates.plan.words import WORDS_PER_ROW

_WIDEN_BF16 = gl.constexpr("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;")
_WIDEN_FP16 = gl.constexpr("{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }")


@gluon.jit
def by_thread(tile: gl.tensor) -> gl.tensor:
    """(row, thread, register), where the registers are in the order of a mask word's bits."""
    pairs = tile.reshape([ROWS, tile.shape[1] // 8, WORDS_PER_ROW, 2]).permute((0, 2, 1, 3))
    return pairs.reshape([ROWS, WORDS_PER_ROW, tile.shape[1] // WORDS_PER_ROW])


@gluon.jit
def by_column(view: gl.tensor) -> gl.tensor:
    columns: gl.constexpr = view.shape[2] * WORDS_PER_ROW
    tile = view.reshape([ROWS, WORDS_PER_ROW, columns // 8, 2]).permute((0, 2, 1, 3)).reshape([ROWS, columns])
    return gl.convert_layout(tile, tiles.accumulator_layout(columns), assert_trivial=True)


@gluon.jit
def by_fragment(tile: gl.tensor) -> gl.tensor:
    """(eight columns, warp, element). A warp's 16 rows by 8 columns lie four to a thread: 16 bytes an access."""
    split = tile.reshape([4, 2, 8, tile.shape[1] // 8, 4, 2])
    return split.permute((3, 0, 2, 4, 1, 5)).reshape([tile.shape[1] // 8, 4, 128])


@gluon.jit
def from_fragments(fragments: gl.tensor) -> gl.tensor:
    columns: gl.constexpr = 8 * fragments.shape[0]
    tile = fragments.reshape([columns // 8, 4, 8, 4, 2, 2]).permute((1, 4, 2, 0, 3, 5)).reshape([ROWS, columns])
    return gl.convert_layout(tile, tiles.accumulator_layout(columns), assert_trivial=True)


@gluon.jit
def fragment_indices(fragments: gl.tensor) -> gl.tuple:
    layout: gl.constexpr = fragments.type.layout
    eighth = gl.arange(0, fragments.shape[0], gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None]
    warp = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    element = gl.arange(0, 128, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    return eighth, warp, element


@gluon.jit
def grid(columns: gl.constexpr) -> gl.tuple:
    """The row (as a column vector) and the thread (as a row vector) of each mask word."""
    layout: gl.constexpr = gl.SliceLayout(2, by_thread(tiles.zeros(columns)).type.layout)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return rows[:, None], gl.arange(0, WORDS_PER_ROW, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def registers(columns: gl.constexpr) -> gl.tensor:
    """The number of each element among its thread's. It is a constant of the instruction that uses it."""
    view = by_thread(tiles.zeros(columns))
    number = gl.arange(0, view.shape[2], gl.SliceLayout(0, gl.SliceLayout(1, view.type.layout)))
    return by_column(gl.broadcast(number[None, :][:, None, :], view)[0])


@gluon.jit
def spread(per_thread: gl.tensor, columns: gl.constexpr) -> gl.tensor:
    """Gives each element the value of its row and thread."""
    return by_column(gl.broadcast(per_thread[:, :, None], by_thread(tiles.zeros(columns)))[0])


@gluon.jit
def kept(words: gl.tensor, columns: gl.constexpr) -> gl.tensor:
    return True if words is None else spread(words, columns) & (1 << registers(columns)) != 0


@gluon.jit
def mask(tile: gl.tensor, words: gl.tensor, fill: gl.constexpr) -> gl.tensor:
    """`where(kept(words), tile, fill)`. Written so, LLVM would gather the tests' results into words once more."""
    return gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 bit; and.b32 bit, $2, $3; setp.ne.b32 p, bit, 0; selp.f32 $0, $1, $4, p; }",
        "=f,f,r,r,f",
        [tile, spread(words, tile.shape[1]), 1 << registers(tile.shape[1]), gl.full_like(tile, fill)],
        gl.float32,
        False,
        1,
    )


@gluon.jit
def pack(tile: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Rounds to 16 bits, two values a register. LLVM would carry single ones through a loop, and shuffle them."""
    low, high = gl.split(tile.reshape([ROWS, tile.shape[1] // 2, 2]))
    assembly: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(assembly, "=r,f,f", [low, high], gl.int32, True, 1)


@gluon.jit
def _interleave(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    columns: gl.constexpr = 2 * low.shape[1]
    return gl.convert_layout(
        gl.join(low, high).reshape([ROWS, columns]), tiles.accumulator_layout(columns), assert_trivial=True
    )


@gluon.jit
def unpack(packed: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return _interleave(packed.to(gl.int16), (packed >> 16).to(gl.int16)).to(dtype, bitcast=True)


@gluon.jit
def widen(packed: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """From packed values to fp32."""
    assembly: gl.constexpr = _WIDEN_BF16 if dtype == gl.bfloat16 else _WIDEN_FP16
    low, high = gl.inline_asm_elementwise(assembly, "=r,=r,r", [packed], (gl.float32, gl.float32), False, 1)
    return _interleave(low, high)


@gluon.jit
def pack_tile(tile: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    packed: gl.tuple = ()
    for part in gl.static_range(len(tile)):
        packed += (pack(tile[part], dtype),)
    return packed


@gluon.jit
def load_packed(tile: gl.tuple) -> gl.tuple:
    packed: gl.tuple = ()
    for part in gl.static_range(len(tile)):
        loaded = tile[part].load(tiles.accumulator_layout(tile[part].shape[1])).to(gl.uint16, bitcast=True)
        low, high = gl.split(loaded.reshape([ROWS, loaded.shape[1] // 2, 2]))
        packed += (gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], gl.int32, True, 1),)
    return packed


@gluon.jit
def unpack_tile(packed: gl.tuple, dtype: gl.constexpr, columns: gl.constexpr) -> gl.tuple:
    """As the left operand of a product with that many columns."""
    tile: gl.tuple = ()
    for part in gl.static_range(len(packed)):
        tile += (gl.convert_layout(unpack(packed[part], dtype), tiles.operand_layout(columns), assert_trivial=True),)
    return tile


@gluon.jit
def any_in_warp_above(per_thread: gl.tensor, limit: gl.constexpr) -> gl.tensor:
    """A scalar that differs between warps, so what it guards must hold no barrier and no product.

    Gluon makes scalars of tensors only through shared memory. Here a PTX scope carries a predicate across.
    """
    gl.inline_asm_elementwise(
        "{ .reg .pred above; max.f32 $0, $2, $3; setp.gt.f32 above, $0, $4; mov.b32 $1, 0;",
        "=f,=f,f,f,f,f",
        [per_thread, gl.full_like(per_thread, limit)],
        gl.float32,
        False,
        2,
    )
    vote: gl.constexpr = "vote.sync.any.pred above, above, -1; selp.b32 $0, 1, 0, above; }"
    return gl.inline_asm_elementwise(vote, "=r", [], gl.int32, False, 1) != 0
