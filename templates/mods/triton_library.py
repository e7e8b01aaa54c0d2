"""What printed mods call. None of it uses libdevice, which differs by vendor and fails in the interpreter."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the quotient cancels, so a Taylor series takes over as far as its five terms are exact.
    reach: tl.constexpr = 0.04 if x.dtype == tl.float64 else 0.3
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(tl.abs(x) < reach, series, 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1))


@triton.jit
def hardware_tanh(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def in_unsigned_order(x: tl.tensor) -> tl.tensor:
    """ptxas 12.8 fuses max(max(a, -b), c) into one instruction and drops the minus. It cannot see one through this."""
    return (x ^ -(2**31)).to(tl.uint32, bitcast=True)


@triton.jit
def minimum_of_sums(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(in_unsigned_order(x), in_unsigned_order(y)).to(tl.int32, bitcast=True) ^ -(2**31)


@triton.jit
def maximum_of_sums(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(in_unsigned_order(x), in_unsigned_order(y)).to(tl.int32, bitcast=True) ^ -(2**31)


@triton.jit
def scatter_add(pointer: tl.tensor, value: tl.tensor, live: tl.tensor) -> None:
    """Sums on chip along the axes of the tile that the address does not vary over."""
    total = tl.where(live, value, 0).to(pointer.dtype.element_ty)
    rank: tl.constexpr = len(total.shape)
    for axis in tl.static_range(rank - 1, -1, -1):
        if len(pointer.shape) == 0:
            total = tl.sum(total, axis)
        elif pointer.shape[axis] == 1:
            # The axis must go. An MMA layout keeps copies along one of size 1, and Triton 3.6 would add each of them.
            total, pointer = tl.sum(total, axis), tl.max(pointer.to(tl.int64), axis).to(pointer.dtype)
    tl.atomic_add(pointer, total, mask=total != 0, sem="relaxed")


@triton.jit
def scatter_max(pointer: tl.tensor, value: tl.tensor, live: tl.tensor) -> None:
    largest = tl.where(live, value, 0).to(pointer.dtype.element_ty)
    pointers, largest = tl.broadcast(pointer, largest)
    # A stale load errs low, so it only spares atomics that could not raise the target.
    tl.atomic_max(pointers, largest, mask=largest > tl.load(pointers), sem="relaxed")


@triton.jit
def clamped_run(run: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Consecutive indices, up to `last`. Without the hint, a warp would spread its loads over the other axis.

    No load is widened by it, since nothing is known to divide the result.
    """
    return tl.max_contiguous(tl.minimum(run, last), 2)
