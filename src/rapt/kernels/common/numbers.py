"""Conversions that Triton lacks on some targets or gets wrong in the interpreter."""

import triton
import triton.language as tl

INTERPRETING = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widen(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Exact upcast. Bytes are read as FP8 e4m3, for targets that have no such type."""
    if values.dtype == tl.uint8:
        bits = values.to(tl.uint16)
        # Moved into fp16's fields, the value is 2**8 too small, subnormals included.
        halves = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
        values = tl.where(bits & 0x7F == 0x7F, float("nan"), halves * 256)
    elif values.dtype == tl.float8e5:  # the upper byte of an fp16
        values = (values.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def fp8_bits(value: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """fp32 as e4m3 or e5m2, rounded to nearest even and saturated. By hand, since Triton has no e4m3 before sm89."""
    BIAS: tl.constexpr = 7 if MANTISSA == 3 else 15
    DROPPED: tl.constexpr = 23 - MANTISSA
    magnitude = tl.minimum(tl.abs(value), 448.0 if MANTISSA == 3 else 57344.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + (2 ** (DROPPED - 1) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED) - (127 - BIAS) * 2**MANTISSA
    # At this power of two, fp32's spacing is that of the subnormals: the addition does the rounding.
    subnormal = (magnitude + 2.0 ** (DROPPED + 1 - BIAS)).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(value != value, 0x7F, tl.where(magnitude < 2.0 ** (1 - BIAS), subnormal, normal))
    return (code | ((value.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Downcast from fp32, to the nearest value. The interpreter would truncate to bf16."""
    if INTERPRETING and DTYPE == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16)
        result = tl.where(values == values, rounded, 0x7FC0).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(DTYPE)
    return result
