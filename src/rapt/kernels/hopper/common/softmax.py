"""A warpgroup's online softmax, from a block of scores to P, which the forward kernels share.

It is optimistic. `row_max` is the maximum of a row's first block, and later blocks use it with no look at their own,
which leaves little in a step but its exponentials. Two rare events need more:

- A weight nears overflow. The block is done again, with a higher `row_max`.
- A weight *saturates* its row: the earlier keys' sum would round away beside it. P V takes weights rounded to 16 bits,
  so over the exact `row_sum`, the output would miss that key's value by a rounding error. The backward pass subtracts
  one from the other, and that error would swamp dQ and dK. So it is counted, and the output is divided by the sum
  with it. The LSE stays exact. A weight at `row_max` needs none of this, as it rounds to itself.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.dropout import Dropout, column_codes, row_codes
from rapt.kernels.common.results import tile_rows
from rapt.kernels.common.softmax import NO_KEY_YET, Unit, fma, softmax_end, softmax_step, unit_at
from rapt.kernels.common.tile_scheduler import WorkTile
from rapt.kernels.gluon.packed_pairs import as_floats, paired
from rapt.kernels.gluon.ptx import any_in_warp_above, hidden_zero
from rapt.kernels.hopper.common.dropout import where_kept
from rapt.kernels.hopper.common.int8 import BIAS, LEAST_FACTOR, biased
from rapt.kernels.hopper.common.mask_bits import key_origin
from rapt.kernels.hopper.common.scoring import Scoring


class Place(NamedTuple):
    """Where a block of scores lies, for dropout and for functions."""

    tile: WorkTile
    keys: gl.tuple  # see `key_origin`
    first_row: gl.tensor  # in the tile


class RowSum(NamedTuple):
    """Row sums of P, [rows, 4]: one for each of the threads that share a row's columns."""

    exact: gl.tensor
    rounding: gl.tensor  # what rounding added to the weights of blocks that saturate


BY_THREAD = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)


@gluon.constexpr_function
def _headroom(dtype: gl.dtype) -> int:
    """A score at `row_max` weighs 2 to minus this power: bf16 values fill fp32's range, and their sums must fit it."""
    return 0 if dtype == gl.float16 else 20


@gluon.constexpr_function
def _ceiling(dtype: gl.dtype) -> float:
    """Upper bound on a thread's sum of one block's weights."""
    return 2.0**15 if dtype == gl.float16 else 2.0**10


@gluon.jit
def _saturation(row_sum: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The weight beside which a row's sum rounds away, given a lower bound on it. The top weight is another."""
    return gl.maximum(row_sum, 2.0 ** -_headroom(DTYPE)) * 2.0 ** (DTYPE.fp_mantissa_width + 1)


@gluon.jit
def thread_sums(p: gl.tensor) -> gl.tensor:
    sums = gl.sum(gl.sum(p.reshape([p.shape[0], p.shape[1] // 8, 4, 2]), 1), 2)
    return gl.convert_layout(sums, BY_THREAD, assert_trivial=True)


@gluon.jit
def thread_maxima(scores: gl.tensor) -> gl.tensor:
    maxima = gl.max(gl.max(scores.reshape([scores.shape[0], scores.shape[1] // 8, 4, 2]), 1), 2)
    return gl.convert_layout(maxima, BY_THREAD, assert_trivial=True)


@gluon.jit
def by_thread(of_rows: gl.tensor) -> gl.tensor:
    return gl.convert_layout(of_rows, gl.SliceLayout(1, BY_THREAD), assert_trivial=True)[:, None]


@gluon.jit
def by_row(of_rows: gl.tensor, SCORES: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(of_rows, gl.SliceLayout(1, SCORES), assert_trivial=True)


@gluon.jit
def over_scores(of_threads: gl.tensor, scores: gl.tensor) -> gl.tensor:
    """[rows, 4] values, each repeated over the columns that its thread holds."""
    cut = scores.reshape([scores.shape[0], scores.shape[1] // 8, 4, 2])
    own = gl.convert_layout(of_threads, gl.SliceLayout(2, gl.SliceLayout(1, cut.type.layout)), assert_trivial=True)
    repeated = gl.broadcast(gl.expand_dims(gl.expand_dims(own, 2), 1), cut)[0]
    return gl.convert_layout(repeated.reshape(scores.shape), scores.type.layout, assert_trivial=True)


@gluon.jit
def zero_row_sum() -> RowSum:
    return RowSum(gl.zeros([64, 4], gl.float32, BY_THREAD), gl.zeros([64, 4], gl.float32, BY_THREAD))


@gluon.jit
def first_row_max(scores: gl.tensor, scoring: Scoring) -> gl.tensor:
    block_max = _row_maxima(scores)
    return softmax_step(
        scores, block_max, gl.full(block_max.shape, NO_KEY_YET, gl.float32, block_max.type.layout), scoring.unit
    )[2]


@gluon.jit
def compute_p(
    scores: gl.tensor, row_max: gl.tensor, scoring: Scoring, place: Place, DTYPE: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    """P, `paired`, and its [rows, 4] sums: each thread adds its own columns."""
    no_block_max = gl.full(row_max.shape, float("-inf"), gl.float32, row_max.type.layout)
    p = gl.exp2(softmax_step(scores, no_block_max, row_max, scoring.unit, HEADROOM=_headroom(DTYPE))[0])
    sums = thread_sums(p)
    if scoring.dropout.seed is not None:
        p = _drop(p, scoring.dropout, place, G)
    return paired(p, DTYPE), sums


@gluon.jit
def compute_p_of_integers(
    products: gl.tensor, key_scales: gl.tensor, row_max: gl.tensor, unit: Unit, DTYPE: gl.constexpr
) -> gl.tuple:
    """`compute_p` of INT8 products, whose [rows, 4] scales go into the same multiply-add.

    Taking the bias off rounds by up to one unit of the products. Two are added, so that the error never makes a row
    underflow: where it is large, it sets off the test for overflow.
    """
    factor = fma(by_thread(unit_at(row_max, unit)), key_scales, gl.to_tensor(LEAST_FACTOR))
    offset = fma(factor, gl.to_tensor(2 - BIAS), -by_thread(row_max + _headroom(DTYPE)))
    scores = biased(products)
    p = gl.exp2(fma(scores, over_scores(factor, scores), over_scores(offset, scores)))
    return paired(p, DTYPE), thread_sums(p)


@gluon.jit
def copied(block_p: gl.tuple, not_negative: gl.tensor) -> gl.tuple:
    """A copy of a P that was made while the last was multiplied. In the same registers, ptxas would serialise that."""
    return block_p[0] | hidden_zero(not_negative), block_p[1]


@gluon.jit
def zero_p(LAYOUT: gl.constexpr, ROWS: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, G.BLOCK_N], gl.int32, LAYOUT).reshape([ROWS, G.BLOCK_N // 2, 2]).split()[0]


@gluon.jit
def rescale_if_needed(
    scores: gl.tensor,
    block_p: gl.tuple,
    out: gl.tensor,
    row_max: gl.tensor,
    row_sum: RowSum,
    scoring: Scoring,
    place: Place,
    DTYPE: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """Adds P to `row_sum`, after redoing it with a higher `row_max` if it must. Returns P, `out` and those two.

    Each warp decides for itself, first by each thread's own sum, which takes no shuffle. A row changes only if its
    own sums are too large, which always sets off the tests, so its bits do not depend on the other rows.
    """
    SCORES: gl.constexpr = scores.type.layout
    p, sums = block_p
    ceiling = gl.full(sums.shape, _ceiling(DTYPE), gl.float32, BY_THREAD)
    if any_in_warp_above(sums, gl.minimum(_saturation(row_sum.exact, DTYPE), ceiling)):
        if any_in_warp_above(sums, ceiling):
            overflows = gl.convert_layout(gl.max(sums, 1) > _ceiling(DTYPE), row_max.type.layout, assert_trivial=True)
            block_max = gl.where(overflows, _row_maxima(scores), float("-inf"))
            out, row_max, row_sum = _raise_row_max(scores, block_max, out, row_max, row_sum, scoring)
            p, sums = compute_p(scores, row_max, scoring, place, DTYPE, G)
        limit = _saturation(gl.sum(row_sum.exact, 1)[:, None], DTYPE)
        if any_in_warp_above(sums, limit):
            rounding = thread_sums(as_floats(p, DTYPE, SCORES)) - sums
            row_sum = RowSum(row_sum.exact, row_sum.rounding + gl.where(sums > limit, rounding, 0.0))
    return p, out, row_max, RowSum(row_sum.exact + sums, row_sum.rounding)


@gluon.jit
def rescale_and_compute_p(
    scores: gl.tensor,
    out: gl.tensor,
    row_max: gl.tensor,
    row_sum: RowSum,
    scoring: Scoring,
    place: Place,
    DTYPE: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """The classic online softmax step. It looks at the maxima first, and so need not keep the scores."""
    out, row_max, row_sum = _raise_row_max(scores, _row_maxima(scores), out, row_max, row_sum, scoring)
    p, sums = compute_p(scores, row_max, scoring, place, DTYPE, G)
    return p, out, row_max, RowSum(row_sum.exact + sums, row_sum.rounding)


@gluon.jit
def _raise_row_max(
    scores: gl.tensor, block_max: gl.tensor, out: gl.tensor, row_max: gl.tensor, row_sum: RowSum, scoring: Scoring
) -> gl.tuple:
    """Raises `row_max` where it is below `block_max`, and rescales `out` and `row_sum`."""
    row_scale, row_max = softmax_step(scores, block_max, row_max, scoring.unit)[1:]
    out *= gl.convert_layout(row_scale, gl.SliceLayout(1, out.type.layout))[:, None]
    row_scale = by_thread(row_scale)
    return out, row_max, RowSum(row_sum.exact * row_scale, row_sum.rounding * row_scale)


@gluon.jit
def finalize(row_max: gl.tensor, row_sum: RowSum, scoring: Scoring, DTYPE: gl.constexpr) -> gl.tuple:
    """The factor that turns the rows' sums into their output, and their LSE."""
    exact = gl.convert_layout(gl.sum(row_sum.exact, 1), row_max.type.layout, assert_trivial=True)
    rounded = gl.convert_layout(gl.sum(row_sum.exact + row_sum.rounding, 1), row_max.type.layout, assert_trivial=True)
    normaliser = softmax_end(row_max, rounded, scoring.unit)[0]
    lse = softmax_end(row_max, exact * 2.0 ** _headroom(DTYPE), scoring.unit)[1]
    if scoring.dropout.seed is not None:
        normaliser *= scoring.dropout.gain
    return normaliser, lse


@gluon.jit
def _row_maxima(scores: gl.tensor) -> gl.tensor:
    """Row maxima in two stages, since one would be a single chain of dependent instructions for each row."""
    maxima = gl.max(gl.max(scores.reshape([scores.shape[0], scores.shape[1] // 16, 16]), 1), 1)
    return gl.convert_layout(maxima, gl.SliceLayout(1, scores.type.layout), assert_trivial=True)


@gluon.jit
def _drop(p: gl.tensor, dropout: Dropout, place: Place, G: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = p.type.layout
    tile = place.tile
    in_tile = place.first_row + gl.arange(0, p.shape[0], gl.SliceLayout(1, LAYOUT))
    rows = tile_rows(tile.row, in_tile, tile.head, tile.sequence, G)
    # A thread hashes one key. In P's layout it would hash a quarter of them.
    column = gl.arange(0, G.BLOCK_N, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    keys = column_codes(dropout, tile.request, key_origin(place.keys, column) + column)
    tokens = row_codes(dropout, tile.request, rows.head, rows.token)
    return where_kept(dropout, tokens[:, None] * gl.convert_layout(keys, gl.SliceLayout(0, LAYOUT))[None, :], p, 0.0)
