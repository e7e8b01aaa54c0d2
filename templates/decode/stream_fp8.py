"""The streaming kernel's products with fp8 keys and values, which it widens to fp16 in registers.

In a product's own order, a thread would fetch them one or two bytes at a time. So each 16 columns enter it in another
order, which gives a thread whole words. The queries are put in the keys' order, and the sums are put back.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from flexind.templates.decode.stream_copy import swizzled
from flexind.templates.hopper.tiles import accumulator_layout, operand_layout
from flexind.templates.triton_compat import reinterpret, thread_barrier

_WIDENED = gl.constexpr(8192)
"""The elements that a warpgroup has registers for."""
_BY_ROW = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))


@gluon.constexpr_function
def is_fp8(dtype: gl.dtype) -> bool:
    return dtype.primitive_bitwidth == 8


@gluon.constexpr_function
def _piece(height: int, columns_left: int) -> int:
    return min(_WIDENED.value // height, 1 << columns_left.bit_length() - 1)


@gluon.constexpr_function
def _unzipping(dtype: gl.dtype) -> str:
    """Widens the even bytes of a word, and the odd ones."""
    widen = "cvt.rn.f16x2.e5m2x2" if dtype.is_fp8e5() else "cvt.rn.f16x2.e4m3x2"
    unzip = "prmt.b32 word, $2, 0, 0x3120; mov.b32 {even, odd}, word;"
    return f"{{ .reg .b32 word; .reg .b16 even, odd; {unzip} {widen} $0, even; {widen} $1, odd; }}"


@gluon.jit
def _swap(tile: gl.tensor, outer: gl.constexpr, inner: gl.constexpr, run: gl.constexpr) -> gl.tensor:
    """Transposes each matrix of `outer` by `inner` runs of elements."""
    return tile.reshape(tile.numel // (outer * inner * run), outer, inner, run).permute(0, 2, 1, 3).reshape(tile.shape)


@gluon.jit
def _widened_keys(key: gl.shared_memory_descriptor, start: gl.constexpr, like: gl.tensor) -> gl.tensor:
    narrow = key.slice(start, like.shape[1], 1).load(_swap(like, 2, 4, 2).type.layout)
    return _swap(narrow, 4, 2, 2).to(gl.float16)


@gluon.jit
def _widened_values(value: gl.shared_memory_descriptor, start: gl.constexpr, like: gl.tensor) -> gl.tensor:
    """Transposed, which a load does only to elements of two bytes."""
    width: gl.constexpr = like.shape[0] // 2
    pairs = reinterpret(value, gl.int16, [value.shape[0], width], swizzled(gl.int16, width)).permute((1, 0))
    half, _ = gl.split(
        like.reshape(width // 8, 2, 8, like.shape[1]).permute(0, 2, 3, 1).reshape(width, like.shape[1], 2)
    )
    narrow = pairs.slice(start, like.shape[1], 1).load(half.type.layout)
    even, odd = gl.inline_asm_elementwise(
        _unzipping(value.dtype), "=r,=r,r", [narrow], (gl.float16, gl.float16), True, 2
    )
    return gl.join(even, odd).reshape(width // 8, 8, like.shape[1], 2).permute(0, 3, 1, 2).reshape(like.shape)


@gluon.jit
def _add_pieces(
    total: gl.tensor,
    widened: gl.constexpr,
    cached: gl.shared_memory_descriptor,
    rows: gl.shared_memory_descriptor,
    start: gl.constexpr,
    end: gl.constexpr,
) -> gl.tensor:
    """total + widened(cached) @ rows.T, over these columns."""
    size: gl.constexpr = _piece(total.shape[0], end - start)
    like = gl.full([total.shape[0], size], 0, gl.float16, operand_layout(rows.shape[0]))
    left = gl.convert_layout(widened(cached, start, like), like.type.layout, assert_trivial=True)
    total = warpgroup_mma(left, rows.slice(start, size, 1).permute((1, 0)), total, is_async=True)
    total = warpgroup_mma_wait(0, deps=[total])
    if start + size < end:
        total = _add_pieces(total, widened, cached, rows, start + size, end)
    return total


@gluon.jit
def _as_fp16(query: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return reinterpret(query, gl.float16, query.shape, query.layout)


@gluon.jit
def fit_queries(query: gl.tuple) -> gl.tensor:
    """Rewrites them as fp16, since keys take four times the instructions to become bf16. Returns each row's unit.

    A row's largest value gets the exponent 14, so that all values down to 2^-31 of it stay exact.
    """
    values: gl.tuple = ()
    exponent = gl.full([query[0].shape[0]], 15, gl.int32, gl.SliceLayout(1, _BY_ROW))
    for part in gl.static_range(len(query)):
        values += (query[part].load(_BY_ROW).to(gl.float32),)
        exponent = gl.maximum(exponent, gl.max(values[part].to(gl.int32, bitcast=True) >> 23 & 255, 1))
    factor = ((2 * 127 + 14 - exponent) << 23).to(gl.float32, bitcast=True)
    for part in gl.static_range(len(query)):
        _as_fp16(query[part]).store(_swap((values[part] * factor[:, None]).to(gl.float16), 4, 2, 2))
    fence_async_shared()
    thread_barrier()
    unit = ((exponent - 14) << 23).to(gl.float32, bitcast=True)
    return gl.convert_layout(unit, gl.SliceLayout(0, accumulator_layout(query[0].shape[0])))


@gluon.jit
def add_key_products(
    total: gl.tensor, key: gl.shared_memory_descriptor, fitted: gl.shared_memory_descriptor, columns: gl.constexpr
) -> gl.tensor:
    """Padding past so many `columns` is not widened."""
    return _add_pieces(total, _widened_keys, key, _as_fp16(fitted), 0, min(columns, key.shape[1]))


@gluon.jit
def add_weighted_values(
    total: gl.tensor, value: gl.shared_memory_descriptor, weights: gl.shared_memory_descriptor
) -> gl.tensor:
    return _add_pieces(total, _widened_values, value, weights, 0, gl.constexpr(value.shape[0]))


@gluon.jit
def sums_in_order(total: gl.tensor) -> gl.tensor:
    return _swap(total, 2, 8, total.shape[1])
