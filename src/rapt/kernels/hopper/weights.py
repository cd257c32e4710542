"""A warpgroup's steps from a block of scores to its weights, which the forward kernels share.

The softmax is optimistic. A row's *peak* is the maximum of its first block, and later blocks are weighed against that
with no look at their own. Only if a weight comes near overflow is the block done again, with a higher peak. That leaves
little in a step but its exponentials.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.dropout import Dropout, column_codes, kept, row_codes
from rapt.kernels.common.results import tile_rows
from rapt.kernels.common.softmax import NO_KEY_YET, softmax_end, softmax_step
from rapt.kernels.hopper.pairs import paired
from rapt.kernels.hopper.scoring import Scoring
from rapt.kernels.hopper.steering import any_in_warp_above, hidden_zero


class Place(NamedTuple):
    """Of a block of scores, for dropout."""

    job: Any
    block: Any
    first_row: Any  # in the tile


@gluon.constexpr_function
def _slack(dtype: gl.dtype) -> int:
    """Weights may reach 2 to this power."""
    return 15 if dtype == gl.float16 else 30


@gluon.jit
def first_peak(scores: gl.tensor, scoring: Scoring) -> gl.tensor:
    top = _row_maxima(scores)
    return softmax_step(scores, top, gl.full(top.shape, NO_KEY_YET, gl.float32, top.type.layout), scoring.unit)[2]


@gluon.jit
def weigh(
    scores: gl.tensor, peak: gl.tensor, scoring: Scoring, place: Place, DTYPE: gl.constexpr, G: gl.constexpr
) -> gl.tuple:
    """The weights, `paired`, and their [rows, 8] sums: each thread adds its own columns."""
    no_top = gl.full(peak.shape, float("-inf"), gl.float32, peak.type.layout)
    weights = gl.exp2(softmax_step(scores, no_top, peak, scoring.unit)[0])
    sums = gl.sum(weights.reshape([weights.shape[0], weights.shape[1] // 8, 8]), 1)
    sums = gl.convert_layout(sums, weights.type.layout, assert_trivial=True)
    if scoring.dropout.seed is not None:
        weights = _drop(weights, scoring.dropout, place, G)
    return paired(weights, DTYPE), sums


@gluon.jit
def copied(weighed: gl.tuple, not_negative: gl.tensor) -> gl.tuple:
    """For weights made while the last ones were multiplied. Sharing their registers, ptxas would serialise that."""
    return weighed[0] | hidden_zero(not_negative), weighed[1]


@gluon.jit
def no_weights(LAYOUT: gl.constexpr, ROWS: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, G.KEYS], gl.int32, LAYOUT).reshape([ROWS, G.KEYS // 2, 2]).split()[0]


@gluon.jit
def settle(
    scores: gl.tensor,
    weighed: gl.tuple,
    out: gl.tensor,
    peak: gl.tensor,
    totals: gl.tensor,
    scoring: Scoring,
    place: Place,
    DTYPE: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """Counts a weighed block, after doing it again if it must. Returns the weights, `out`, the peak and the totals.

    Each warp decides for itself. A row's peak moves only if its own weight is too large, which always sets off the
    test, so its bits do not depend on the other rows.
    """
    weights, sums = weighed
    if any_in_warp_above(sums, _slack(DTYPE) - 1):
        out, peak, totals = _follow_maxima(scores, out, peak, totals, scoring, DTYPE)
        weights, sums = weigh(scores, peak, scoring, place, DTYPE, G)
    return weights, out, peak, totals + sums


@gluon.jit
def weigh_carefully(
    scores: gl.tensor,
    out: gl.tensor,
    peak: gl.tensor,
    totals: gl.tensor,
    scoring: Scoring,
    place: Place,
    DTYPE: gl.constexpr,
    G: gl.constexpr,
) -> gl.tuple:
    """Like `weigh` and `settle`, but it looks at the maxima first, and so need not keep the scores."""
    out, peak, totals = _follow_maxima(scores, out, peak, totals, scoring, DTYPE)
    weights, sums = weigh(scores, peak, scoring, place, DTYPE, G)
    return weights, out, peak, totals + sums


@gluon.jit
def _follow_maxima(
    scores: gl.tensor, out: gl.tensor, peak: gl.tensor, totals: gl.tensor, scoring: Scoring, DTYPE: gl.constexpr
) -> gl.tuple:
    """Raises the peaks that this block would overflow, and brings the sums to their scale."""
    decay, peak = softmax_step(scores, _row_maxima(scores), peak, scoring.unit, _slack(DTYPE))[1:]
    return out * gl.convert_layout(decay, gl.SliceLayout(1, out.type.layout))[:, None], peak, totals * decay[:, None]


@gluon.jit
def end_of_rows(peak: gl.tensor, totals: gl.tensor, scoring: Scoring) -> gl.tuple:
    """The factor that turns the rows' sums into their output, and their LSE."""
    normaliser, lse = softmax_end(peak, gl.sum(totals, 1), scoring.unit)
    if scoring.dropout.seed is not None:
        normaliser *= scoring.dropout.gain
    return normaliser, lse


@gluon.jit
def _row_maxima(scores: gl.tensor) -> gl.tensor:
    """In two stages, since one would be a single chain of dependent instructions for each row."""
    maxima = gl.max(gl.max(scores.reshape([scores.shape[0], scores.shape[1] // 16, 16]), 1), 1)
    return gl.convert_layout(maxima, gl.SliceLayout(1, scores.type.layout), assert_trivial=True)


@gluon.jit
def _drop(weights: gl.tensor, dropout: Dropout, place: Place, G: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = weights.type.layout
    job = place.job
    in_tile = place.first_row + gl.arange(0, weights.shape[0], gl.SliceLayout(1, LAYOUT))
    rows = tile_rows(job.row, in_tile, job.head, job.sequence, G)
    keys = column_codes(dropout, job.request, place.block * G.KEYS + gl.arange(0, G.KEYS, gl.SliceLayout(0, LAYOUT)))
    tokens = row_codes(dropout, job.request, rows.head, rows.token)
    return gl.where(kept(dropout, tokens[:, None], keys[None, :]), weights, 0.0)
