"""Quantises tiles of rows in groups of columns, each with a power of two for its scale. All of it is exact in fp32."""

import triton
import triton.language as tl

from rapt.kernels.common.numbers import fp8_bits, narrow
from rapt.kernels.common.sparse_rows import FormatTraits
from rapt.problem.dsv4 import formats

_LEAST_MAGNITUDE = tl.constexpr(formats.LEAST_MAGNITUDE)
_ROPE_DIM = tl.constexpr(formats.ROPE_DIM)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """Of an exponent with fp32's bias."""
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _groups(x: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """[rows, groups, GROUP] and each group's largest finite magnitude. Neither format has infinity: it becomes NaN."""
    x = tl.reshape(x, (x.shape[0], x.shape[1] // GROUP, GROUP))
    is_finite = tl.abs(x) < float("inf")
    return tl.where(is_finite, x, float("nan")), tl.max(tl.where(is_finite, tl.abs(x), 0.0), 2, keep_dims=True)


@triton.jit
def to_fp8(x: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """The e4m3 bits of fp32 [rows, columns], as [rows, groups, GROUP], and each group's biased exponent."""
    groups, largest = _groups(x, GROUP)
    # e4m3 ends at 1.75 * 2**8, and the sum carries if the mantissa is above that.
    exponent = ((tl.maximum(largest, _LEAST_MAGNITUDE).to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
    return fp8_bits(groups * power_of_two(254 - exponent), 3), exponent


@triton.jit
def store_row(x: tl.tensor, start: tl.tensor, scales: tl.tensor, F: FormatTraits) -> None:
    """Stores fp32 [1, columns] at a row's two byte pointers. Columns past the row's end are not used."""
    column, group = tl.arange(0, x.shape[1])[None, :], tl.arange(0, x.shape[1] // F.GROUP)
    codes, exponent = to_fp8(x, F.GROUP)
    tl.store(start + column, tl.reshape(codes, x.shape), column < F.FP8_DIM)
    rope = (start + F.ROPE_OFFSET).to(tl.pointer_type(tl.bfloat16)) + (column - F.FP8_DIM)
    tl.store(rope, narrow(x, tl.bfloat16), (column >= F.FP8_DIM) & (column < F.FP8_DIM + _ROPE_DIM))
    exponent, is_used = tl.reshape(exponent, group.shape), group < F.FP8_DIM // F.GROUP
    if F.SCALE_BYTES == 4:
        tl.store(scales.to(tl.pointer_type(tl.float32)) + group, power_of_two(exponent), is_used)
    else:
        tl.store(scales + group, tl.where(is_used, exponent, 0).to(tl.uint8), group < F.SCALE_STRIDE)
