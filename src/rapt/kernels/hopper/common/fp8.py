"""An FP8 cache under 16-bit queries. The products are taken in fp16, to which FP8 widens exactly, and far faster than
to bf16.

So each row of Q is brought into fp16's range by a power of two, which its scores then get back with the cache's scale.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.softmax import Unit
from rapt.kernels.gluon.pipeline import PANEL
from rapt.kernels.gluon.ptx import keep_loop_rolled, pinned
from rapt.kernels.gluon.smem_views import strip
from rapt.kernels.hopper.common.scoring import Scoring, cap

# Biased exponents. A row of zeros must keep a factor that does not underflow.
_TOP_EXPONENT, _LEAST_EXPONENT = gl.constexpr(14), gl.constexpr(64)


@gluon.jit
def narrow_queries(
    parts: gl.tuple, count: gl.tensor, index: gl.tensor, k_scale: gl.tensor, DTYPE: gl.constexpr
) -> gl.tensor:
    """Rewrites the index-th strip of 16 rows a warp, whose bits are of DTYPE. Returns its rows' positive factors."""
    ROWS: gl.constexpr = 16 * gl.num_warps()
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [gl.num_warps(), 1], [0, 1])
    largest = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, LAYOUT))
    for part in gl.static_range(len(parts)):
        for panel in range(pinned(parts[part].buffers.shape[2] // PANEL)):
            keep_loop_rolled()
            q = strip(parts[part], count, panel, index, ROWS).load(LAYOUT).to(DTYPE, bitcast=True)
            largest = gl.maximum(largest, gl.max(gl.abs(q.to(gl.float32)), 1))
    exponent = gl.maximum((largest.to(gl.int32, bitcast=True) >> 23) - _TOP_EXPONENT, _LEAST_EXPONENT)
    sign = gl.where(k_scale < 0, -1.0, gl.where(k_scale == 0, 0.0, 1.0))
    gain = ((254 - exponent) << 23).to(gl.float32, bitcast=True)[:, None] * sign
    for part in gl.static_range(len(parts)):
        for panel in range(pinned(parts[part].buffers.shape[2] // PANEL)):
            keep_loop_rolled()
            rows = strip(parts[part], count, panel, index, ROWS)
            rows.store((rows.load(LAYOUT).to(DTYPE, bitcast=True).to(gl.float32) * gain).to(gl.float16))
    return (exponent << 23).to(gl.float32, bitcast=True) * gl.where(k_scale == 0, 1.0, gl.abs(k_scale))


@gluon.jit
def cap_rows(products: gl.tensor, scoring: Scoring, factors: gl.tensor) -> gl.tensor:
    """`cap`, which applies the rows' factors unless `row_unit` will."""
    if scoring.tanh_scale is not None:
        products = cap(products, Scoring(None, None, (factors * scoring.tanh_scale)[:, None], None, None, None, None))
    elif scoring.unit is None:
        products *= factors[:, None]
    return products


@gluon.jit
def row_unit(scoring: Scoring, factors: gl.tensor) -> Unit:
    """The unit of what `cap_rows` returns, for each row."""
    if scoring.tanh_scale is not None:
        return scoring.unit
    else:
        exact = factors * scoring.unit.exact
        bits = exact.to(gl.int32, bitcast=True)
        coarse, ratio = (bits & 0x7F800000) + 0x800000, bits & 0x7FFFFF | 0x3F000000
        return Unit(exact, coarse.to(gl.float32, bitcast=True), ratio.to(gl.float32, bitcast=True))


@gluon.constexpr_function
def half_dtype(is_bf16: bool) -> gl.dtype:
    return gl.bfloat16 if is_bf16 else gl.float16
