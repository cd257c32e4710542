"""A warpgroup's online softmax for a P V in FP8.

e4m3 spans 12 nats, and FP8 tensor cores keep about 14 bits of a sum. So a row's weights are relative to its maximum in
their own block, and each block's product starts from 0 and is added to the output in fp32, times the row's *gain*.
`row_max` is a natural logit.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.softmax import LOG2_E, NO_KEY_YET, fma, softmax_end
from rapt.kernels.gluon.packed_quads import in_quads
from rapt.kernels.hopper.common.int8 import BIAS, biased
from rapt.kernels.hopper.common.softmax import RowSum, by_row, by_thread, over_scores, thread_maxima, thread_sums

# A block's largest weight is 2**8, the last power of two that e4m3 has.
_HEADROOM = gl.constexpr(8.0)
# `row_max` may lag by this many nats, so that rescaling the output is rare.
_SLACK = gl.constexpr(6.0)
# Upper bound on score * factor, whose rounding error must not take a weight past 448. Such rows are one-hot anyway.
_LARGEST_TERM = gl.constexpr(2.0**20)


class Exponents(NamedTuple):
    """A weight's base-2 exponent is score * factor + offset. Both are [rows, 4], with an entry for each thread."""

    factor: gl.tensor
    offset: gl.tensor
    block_max: gl.tensor


@gluon.jit
def find_exponents(scores: gl.tensor, slopes: gl.tensor) -> Exponents:
    """`slopes` turn a thread's scores into natural logits, and are positive. Integer scores are `biased` later."""
    top = thread_maxima(scores)
    if scores.dtype == gl.int32:
        top = biased(top)
        logit, limit = (top - BIAS) * slopes, _LARGEST_TERM / BIAS
        top = gl.maximum(top, 0.0)
    else:
        logit, top = top * slopes, gl.maximum(top, NO_KEY_YET)
        limit = _LARGEST_TERM / gl.abs(top)
    block_max = gl.maximum(gl.max(logit, 1), NO_KEY_YET)
    factor = gl.minimum(slopes * LOG2_E, limit)
    offset = fma(logit - block_max[:, None], gl.to_tensor(LOG2_E), fma(-top, factor, gl.to_tensor(_HEADROOM)))
    return Exponents(factor, offset, by_row(block_max, scores.type.layout))


@gluon.jit
def compute_p(scores: gl.tensor, exponents: Exponents) -> gl.tuple:
    """P, `in_quads`, and its [rows, 4] sums."""
    if scores.dtype == gl.int32:
        scores = biased(scores)
    p = gl.exp2(fma(scores, over_scores(exponents.factor, scores), over_scores(exponents.offset, scores)))
    return in_quads(p), thread_sums(p)


@gluon.jit
def follow(block_max: gl.tensor, row_max: gl.tensor, opening: gl.tensor) -> gl.tuple:
    """The new `row_max`, the factor that earlier sums then need, and the block's gain."""
    new_row_max = gl.where(opening | (block_max > row_max + _SLACK), block_max, row_max)
    row_scale = gl.where(opening, 1.0, gl.exp2((row_max - new_row_max) * LOG2_E))
    return new_row_max, row_scale, gl.exp2(fma(block_max - new_row_max, gl.to_tensor(LOG2_E), gl.to_tensor(-_HEADROOM)))


@gluon.jit
def add_sums(row_sum: RowSum, row_scale: gl.tensor, sums: gl.tensor, gain: gl.tensor) -> RowSum:
    return RowSum(fma(sums, by_thread(gain), row_sum.exact * by_thread(row_scale)), row_sum.rounding)


@gluon.jit
def finalize(row_max: gl.tensor, row_sum: RowSum) -> gl.tuple:
    """The factor that turns the rows' sums into their output, and their LSE."""
    total = gl.convert_layout(gl.sum(row_sum.exact, 1), row_max.type.layout, assert_trivial=True)
    return softmax_end(row_max, total, None)
