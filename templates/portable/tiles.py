"""Tiles of a (batch, head, position, dim) tensor inside a kernel.

Triton's shapes are powers of two, so a tile is a tuple of parts that together cover the head dim: 96 is 64 + 32.
"""

# Triton builds tuples by growing them, which mypy takes for a change of type.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from flexind.templates.entry import Value
from flexind.templates.lists import list_row
from flexind.templates.triton_compat import columns_beside


class Matrix(NamedTuple):
    """Triton 3.6 cannot apply `is None` to a record that holds a string or None."""

    base: Value
    strides: Value
    length: Value
    dim: Value
    starts: Value
    """The first column of each part."""
    widths: Value
    operand: Value
    """The name of the dtype in which tiles enter a product."""
    encoding: Value
    """The name of an fp8 format that arrives as bytes, or ""."""
    access: Value
    """"pointers", "descriptors" (made in the kernel) or "tensor_maps" (made by the host)."""
    tensor_maps: Value
    deferred: Value
    """Rows are too wide for shared memory, so each part is read anew where a product needs it."""
    rotates: Value = False
    rotation: Value = 0
    """If it `rotates`, a tile's columns move right by this, in a circle. It is a multiple of 8, or of 16 in fp8."""


class Lanes(NamedTuple):
    """The positions along one side of a tile of scores."""

    b: Value
    h: Value
    """A scalar, or one head a lane."""
    start: Value
    """The first position. It means nothing where positions are gathered."""
    index: Value
    live: Value
    """False on padding lanes, whose index may lie anywhere."""


@triton.constexpr_function
def dtype_named(name: str) -> tl.dtype:
    return tl.dtype(name)


@triton.jit
def addresses(tensor: tl.tuple, lanes: Lanes) -> tl.tensor:
    return list_row(tensor, lanes.b, lanes.h, lanes.index)


@triton.jit
def elements(matrix: Matrix, lanes: Lanes, part: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    columns = matrix.starts[part] + columns_beside(lanes.index, matrix.widths[part])
    width: tl.constexpr = matrix.starts[-1] + matrix.widths[-1]
    if matrix.rotates:
        run: tl.constexpr = 16 if matrix.base.dtype.element_ty.primitive_bitwidth == 8 else 8
        columns = tl.max_contiguous(tl.multiple_of((columns + width - matrix.rotation) % width, run), run)
    pointers = addresses(matrix, lanes)[:, None] + columns.to(tl.int64)[None, :] * matrix.strides[3]
    inside = lanes.live[:, None]
    if (width if matrix.rotates else matrix.starts[part] + matrix.widths[part]) > matrix.dim:
        inside = inside & (columns < matrix.dim)[None, :]
    return pointers, inside


@triton.jit
def _decode_fp8(byte: tl.tensor, encoding: tl.constexpr) -> tl.tensor:
    """Moves the bits into an fp16, whose subnormals line up with fp8's, and corrects the exponent's bias."""
    bits = byte.to(tl.uint16)
    if encoding == "float8_e5m2":
        value = (bits << 8).to(tl.float16, bitcast=True)
    elif encoding == "float8_e5m2fnuz":
        lowered = ((bits - 4) << 8).to(tl.float16, bitcast=True)
        value = tl.where((bits & 0x7C) == 0x7C, lowered, (bits << 8).to(tl.float16, bitcast=True) * 0.5)
    else:
        value = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True)
        value *= 256.0 if encoding == "float8_e4m3fn" else 128.0
    if encoding == "float8_e4m3fn":
        value = tl.where((bits & 0x7F) == 0x7F, float("nan"), value)
    elif encoding != "float8_e5m2":
        value = tl.where(bits == 0x80, float("nan"), value)
    return value


@triton.jit
def _load_part(matrix: Matrix, lanes: Lanes, part: tl.constexpr) -> tl.tensor:
    rows: tl.constexpr = lanes.index.shape[0]
    if matrix.access == "tensor_maps":
        box = matrix.tensor_maps[part].load([lanes.b, lanes.h, lanes.start, matrix.starts[part]])
        values = box.reshape(rows, matrix.widths[part])
    elif matrix.access == "descriptors":
        head = matrix.base + lanes.b.to(tl.int64) * matrix.strides[0] + lanes.h.to(tl.int64) * matrix.strides[1]
        shape, strides = [matrix.length, matrix.dim], [matrix.strides[2], 1]
        descriptor = tl.make_tensor_descriptor(head, shape, strides, [rows, matrix.widths[part]])
        values = descriptor.load([lanes.start, matrix.starts[part]])
    else:
        pointers, inside = elements(matrix, lanes, part)
        values = tl.load(pointers, inside, other=0.0, volatile=matrix.deferred)
    if matrix.encoding != "":
        values = _decode_fp8(values, matrix.encoding)
    return values.to(dtype_named(matrix.operand))


@triton.jit
def load(matrix: Matrix, lanes: Lanes) -> tl.tuple:
    """Columns past the head dim and rows past the length are zero. Deferred loads return the lanes, for `part_of`."""
    if matrix.deferred:
        tile = lanes
    else:
        tile = ()
        for part in tl.static_range(len(matrix.widths)):
            tile += (_load_part(matrix, lanes, part),)
    return tile


@triton.jit
def part_of(matrix: Matrix, tile: tl.tuple, part: tl.constexpr) -> tl.tensor:
    """A part of what `load` returned."""
    return _load_part(matrix, tile, part) if matrix.deferred else tile[part]


@triton.jit
def store(matrix: Matrix, lanes: Lanes, tile: tl.tuple) -> None:
    for part in tl.static_range(len(matrix.widths)):
        pointers, inside = elements(matrix, lanes, part)
        tl.store(pointers, tile[part].to(matrix.base.dtype.element_ty), inside)


@triton.jit
def zeros(matrix: Matrix, rows: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    tile = ()
    for part in tl.static_range(len(matrix.widths)):
        tile += (tl.zeros([rows, matrix.widths[part]], dtype),)
    return tile


@triton.jit
def times(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    scaled = ()
    for part in tl.static_range(len(tile)):
        scaled += (tile[part] * factor,)
    return scaled


@triton.jit
def inner_products(
    left_matrix: Matrix, left: tl.tuple, right_matrix: Matrix, right: tl.tuple, scoring: tl.tuple
) -> tl.tensor:
    """left @ right.T"""
    dtype: tl.constexpr = dtype_named(scoring.dtype)
    products = None
    for part in tl.static_range(len(left_matrix.widths)):
        rows, columns = part_of(left_matrix, left, part), tl.trans(part_of(right_matrix, right, part))
        products = tl.dot(rows, columns, products, input_precision=scoring.precision, out_dtype=dtype)
    return products


@triton.jit
def add_weighted(total: tl.tuple, weights: tl.tensor, matrix: Matrix, tile: tl.tuple, scoring: tl.tuple) -> tl.tuple:
    """total + weights @ tile"""
    operand = weights.to(dtype_named(matrix.operand))
    if operand.dtype == tl.float64:
        # Triton lays out an operand for the narrowest load that it stems from, such as a mask's, and its fp64 product
        # cannot take that. It does not look past a reduction.
        operand = tl.sum(operand[:, :, None], 2)
    result = ()
    for part in tl.static_range(len(total)):
        rows = part_of(matrix, tile, part)
        if operand.dtype == tl.float32 and scoring.precision == "ieee":
            # One chain of multiply-adds through all steps would lose more bits than eager PyTorch does.
            # Triton would fold a plain addition back into the product.
            result += (tl.fma(tl.dot(operand, rows, input_precision="ieee"), 1.0, total[part]),)
        else:
            result += (tl.dot(operand, rows, total[part], input_precision=scoring.precision, out_dtype=weights.dtype),)
    return result
