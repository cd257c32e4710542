"""Online softmax, and the combining of results over disjoint keys.

Kernels compile with multiply-add fusion off and name each fused operation, so that the same formula gives the same
bits in every kernel.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import Scalar
from rapt.runtime.replay.symbols import untraced

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
# A row's running maximum starts at the least finite float, so that no step meets -inf minus -inf.
NO_KEY_YET = tl.constexpr(-3.4028234663852886e38)
# From here on, the rounding error of score * unit exceeds 1.
_COARSE = tl.constexpr(2.0**24)


class Unit(NamedTuple):
    """What turns a raw score into a base-2 exponent: a positive factor, and the next power of two above it."""

    exact: Scalar
    coarse: Scalar
    ratio: Scalar  # exact / coarse


@untraced
def score_unit(factor: float) -> Unit:
    exact = factor * math.log2(math.e)
    ratio, exponent = math.frexp(exact)
    return Unit(exact, math.ldexp(1.0, exponent), ratio)


@triton.jit
def unit_at(exponent: tl.tensor, unit: Unit) -> tl.tensor:
    return tl.where(tl.abs(exponent) < _COARSE, unit.exact, unit.coarse)


@triton.jit
def softmax_step(
    scores: tl.tensor,
    block_max: tl.tensor,
    row_max: tl.tensor,
    unit: Unit | None,
    SLACK: tl.constexpr = 0,
    HEADROOM: tl.constexpr = 0,
) -> tl.tuple:
    """Online softmax of [rows, keys] scores: P's base-2 exponents, `row_scale` for earlier sums, and the new `row_max`.

    With a unit, scores are raw, `row_max` is a base-2 exponent and a weight costs one multiply-add. That leaves the
    product's rounding error in the exponent, which for huge scores would overflow; those rows use a power of two for
    a unit, which is exact, and are one-hot either way. `row_max` may lag by SLACK, so that `row_scale` is mostly 1.
    Without a unit, scores and `row_max` are natural logits. A score at `row_max` weighs 2**-HEADROOM.
    """
    if unit is None:
        new_row_max = tl.maximum(row_max, block_max)
        logits = scores - new_row_max[:, None]
        exponents = (
            fma(logits, tl.cast(LOG2_E, tl.float32), tl.cast(-HEADROOM, tl.float32)) if HEADROOM else logits * LOG2_E
        )
        row_scale = tl.exp2((row_max - new_row_max) * LOG2_E)
    else:
        block_max = block_max * unit_at(block_max * unit.exact, unit)
        new_row_max = tl.where(block_max > row_max + SLACK, block_max, row_max)
        origin = new_row_max + HEADROOM if HEADROOM else new_row_max
        exponents = fma(scores, unit_at(new_row_max, unit)[:, None], -origin[:, None])
        row_scale = tl.exp2(row_max - new_row_max)
    return exponents, row_scale, new_row_max


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`tl.fma`, which does not broadcast by itself."""
    a, b = tl.broadcast(a, b)
    a, c = tl.broadcast(a, c)
    a, b = tl.broadcast(a, b)
    return tl.fma(a, b, c)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Never overflows. Near zero, where the exponential form cancels, a series takes over."""
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    far = (1 - decay) / (1 + decay)
    square = x * x
    series = ((62 / 2835 * square - 17 / 315) * square + 2 / 15) * square - 1 / 3
    return tl.where(square < 0.0625, fma(x * square, series, x), tl.where(x < 0, -far, far))


@triton.jit
def softmax_end(row_max: tl.tensor, row_sum: tl.tensor, unit: Unit | None) -> tl.tuple:
    """The factor that normalises a row's output, and its natural-log LSE: -inf where it saw no key."""
    if unit is not None:
        row_max = tl.where(tl.abs(row_max) < _COARSE, row_max, row_max * unit.ratio) * LN_2
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    return 1.0 / row_sum, tl.where(empty, float("-inf"), row_max + tl.log2(row_sum) * LN_2)


@triton.jit
def combine_weights(lse: tl.tensor, other: tl.tensor) -> tl.tuple:
    """The shares of two results over disjoint keys, and their joint LSE. An empty result changes no bit."""
    row_max = tl.maximum(tl.maximum(lse, other), NO_KEY_YET)
    weight, other_weight = tl.exp2((lse - row_max) * LOG2_E), tl.exp2((other - row_max) * LOG2_E)
    normaliser, joint = softmax_end(row_max, weight + other_weight, None)
    return weight * normaliser, other_weight * normaliser, joint


@triton.jit
def combine_pair(out: tl.tensor, lse: tl.tensor, other_out: tl.tensor, other_lse: tl.tensor) -> tl.tuple:
    share, other_share, joint = combine_weights(lse, other_lse)
    return fma(other_out, other_share[:, None], out * share[:, None]), joint
