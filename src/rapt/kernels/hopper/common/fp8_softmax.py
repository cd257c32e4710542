"""A warpgroup's online softmax for a P V in FP8. `row_max` is a natural logit.

It looks at each block's maxima first, so it need not keep the scores, and a block can be wider.

- **No exponentials.** The bits of an e4m3 number, its *code*, are 8 times its base-2 logarithm plus a constant, to
  within a third of a code. So a weight is one multiply-add, rounded to a byte. It errs by 3.1%, where a rounded
  exponential errs by 2.7%. The tensor cores add up these same weights for the divisor. An LSE that the caller asks
  for comes from true exponentials.
- **A scale for each row and block.** e4m3 spans 10 nats, so weights are relative to the row's maximum in their block.
- **Sums in fp32.** FP8 tensor cores keep about 14 bits of a sum. So each block's product starts from 0, and is added
  to the output times the row's *gain*.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.softmax import LOG2_E, NO_KEY_YET, fma, softmax_end
from rapt.kernels.gluon.ptx import reciprocal
from rapt.kernels.hopper.common.int8 import BIAS, biased
from rapt.kernels.hopper.common.softmax import (
    BY_THREAD,
    by_row,
    by_thread,
    over_scores,
    thread_maxima,
    thread_sums,
)

_CODES_PER_NAT = gl.constexpr(8 * math.log2(math.e))
# A block's largest weight. Its code lies as far from its logarithm as the mean code does, so the others have no bias.
_TOP_CODE, _TOP_WEIGHT = gl.constexpr(126.0), gl.constexpr(448.0)
# A block at `row_max` has a gain of 2 to minus this power, which leaves large values room.
_HEADROOM = gl.constexpr(8.0)
# `row_max` may lag by this many nats, so that rescaling the output is rare.
_SLACK = gl.constexpr(6.0)
# Upper bound on score * factor, whose rounding error must not reach the next code, NaN. Such rows are one-hot anyway.
_LARGEST_TERM = gl.constexpr(2.0**20)


class RowSum(NamedTuple):
    """[rows, 4], with an entry for each of the threads that share a row."""

    rounded: gl.tensor  # of the whole row's FP8 weights
    exact: gl.tensor  # of the thread's own exponentials


@gluon.jit
def zero_row_sum() -> RowSum:
    return RowSum(gl.zeros([64, 4], gl.float32, BY_THREAD), gl.zeros([64, 4], gl.float32, BY_THREAD))


@triton.jit
def _max_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Rounding to a byte would lose a NaN, so the block's maximum carries it to the gain."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@gluon.jit
def _thread_maxima_or_nan(scores: gl.tensor) -> gl.tensor:
    ROWS: gl.constexpr = scores.shape[0]
    first, second = scores.reshape([ROWS, scores.shape[1] // 8, 4, 2]).split()
    return gl.convert_layout(gl.reduce(_max_or_nan(first, second), 1, _max_or_nan), BY_THREAD, assert_trivial=True)


@gluon.jit
def find_codes(scores: gl.tensor, slopes: gl.tensor) -> gl.tuple:
    """The weights' unrounded codes, and the rows' largest logits. Positive [rows, 4] `slopes` make scores logits."""
    SCORES: gl.constexpr = scores.type.layout
    top = biased(thread_maxima(scores)) if scores.dtype == gl.int32 else _thread_maxima_or_nan(scores)
    slopes = gl.where(top == float("-inf"), 1.0, slopes)  # a NaN query's must not reach a row without keys
    if scores.dtype == gl.int32:
        scores = biased(scores)
        logit, limit = (top - BIAS) * slopes, gl.to_tensor(_LARGEST_TERM / BIAS)
        top = gl.maximum(top, 0.0)
    else:
        logit, top = top * slopes, gl.maximum(top, NO_KEY_YET)
        limit = reciprocal(gl.abs(top) * (1 / _LARGEST_TERM))
    block_max = gl.reduce(_max_or_nan(logit, NO_KEY_YET), 1, _max_or_nan)
    factor = gl.minimum(slopes * _CODES_PER_NAT, limit)
    offset = fma(logit - block_max[:, None], gl.to_tensor(_CODES_PER_NAT), fma(-top, factor, gl.to_tensor(_TOP_CODE)))
    return fma(scores, over_scores(factor, scores), over_scores(offset, scores)), by_row(block_max, SCORES)


@gluon.jit
def exact_sums(codes: gl.tensor) -> gl.tensor:
    return thread_sums(gl.exp2(codes * 0.125)) * (_TOP_WEIGHT / 2.0 ** (_TOP_CODE / 8))


@gluon.jit
def follow(block_max: gl.tensor, row_max: gl.tensor, opening: gl.tensor) -> gl.tuple:
    """The new `row_max`, the factor that earlier sums then need, and the block's gain."""
    new_row_max = gl.where(opening | (block_max > row_max + _SLACK), block_max, row_max)
    row_scale = gl.where(opening, 1.0, gl.exp2((row_max - new_row_max) * LOG2_E))
    return new_row_max, row_scale, gl.exp2(fma(block_max - new_row_max, gl.to_tensor(LOG2_E), gl.to_tensor(-_HEADROOM)))


@gluon.jit
def add_rounded(row_sum: RowSum, sums: gl.tensor, gain: gl.tensor) -> RowSum:
    """`sums` is the product of P and 8 columns of ones."""
    own = gl.convert_layout(sums.reshape([sums.shape[0], 4, 2]).split()[0], BY_THREAD, assert_trivial=True)
    return RowSum(fma(own, by_thread(gain), row_sum.rounded), row_sum.exact)


@gluon.jit
def add_exact(row_sum: RowSum, sums: gl.tensor, gain: gl.tensor) -> RowSum:
    return RowSum(row_sum.rounded, fma(sums, by_thread(gain), row_sum.exact))


@gluon.jit
def rescale_sums(row_sum: RowSum, row_scale: gl.tensor) -> RowSum:
    return RowSum(row_sum.rounded * by_thread(row_scale), row_sum.exact * by_thread(row_scale))


@gluon.jit
def finalize(row_max: gl.tensor, row_sum: RowSum, HAS_EXACT: gl.constexpr) -> gl.tuple:
    """The factor that turns the rows' sums into their output, and their LSE."""
    exact = gl.convert_layout(gl.sum(row_sum.exact, 1), row_max.type.layout, assert_trivial=True)
    divisor = gl.convert_layout(gl.sum(row_sum.rounded, 1) * 0.25, row_max.type.layout, assert_trivial=True)
    total = (exact if HAS_EXACT else divisor) * (2.0**_HEADROOM / _TOP_WEIGHT)
    return softmax_end(row_max, divisor, None)[0], softmax_end(row_max, total, None)[1]
