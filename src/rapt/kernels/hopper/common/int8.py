"""Scores of INT8 products. They stay integers while they are masked, and an addition then turns them into floats."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# At 1.5 * 2**23, fp32's spacing is 1, and 256 products of INT8 numbers do not reach the next power of two.
BIAS = gl.constexpr(12582912.0)
_BIAS_BITS = gl.constexpr(0x4B400000)
# Keeps the scores' factor from underflowing to 0, which would turn a hidden score into NaN.
LEAST_FACTOR = gl.constexpr(1e-37)


@gluon.constexpr_function
def hidden_score(dtype: gl.dtype) -> float:
    """Among integers, the one that `biased` turns into -inf."""
    return -0x800000 - _BIAS_BITS.value if dtype == gl.int32 else float("-inf")


@gluon.jit
def biased(scores: gl.tensor) -> gl.tensor:
    """score + BIAS, in fp32."""
    return (scores + _BIAS_BITS).to(gl.float32, bitcast=True)
