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
    return values.to(DTYPE)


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
