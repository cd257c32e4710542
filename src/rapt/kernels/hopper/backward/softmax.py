"""A step's arithmetic between the products: from scores to weights, and from their gradient to that of the scores."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from rapt.kernels.common.arguments import Reach
from rapt.kernels.common.dropout import column_codes, kept, row_codes
from rapt.kernels.common.mask import Sequence, end_token, first_token
from rapt.kernels.common.softmax import fma
from rapt.kernels.gluon.pipeline import Channel, wait_full
from rapt.kernels.gluon.ptx import hidden_zero
from rapt.kernels.gluon.smem_views import statistic
from rapt.kernels.hopper.backward.mma import accumulator, product
from rapt.kernels.hopper.backward.postprocess import top_row
from rapt.kernels.hopper.backward.tile_scheduler import TOKENS, Block, Place
from rapt.kernels.hopper.common.scoring import Scoring, cap


class Sight(NamedTuple):
    """Which tokens see a block's keys."""

    window: Any
    top_key: Any
    inner_first: Any  # of the tokens that see them all
    inner_end: Any


@gluon.jit
def sight_of(block: Block, window: Reach, KEYS: gl.constexpr) -> Sight:
    sequence = block.sequence
    top_key = top_row(block.key, sequence.kv_len, KEYS)
    return Sight(
        window, top_key, first_token(top_key + KEYS - 1, sequence, window), end_token(block.key, sequence, window)
    )


@gluon.jit
def load_offsets(stats: Channel, step: gl.tensor, exists: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    """Waits for a step's statistics. Returns its negated base-2 LSEs."""
    wait_full(stats, step, exists)
    return statistic(stats, step, 0).load(gl.SliceLayout(0, accumulator(KEYS, TOKENS, gl.num_warps())))


@gluon.jit
def load_deltas(stats: Channel, step: gl.tensor, fixed: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    """A step's negated deltas, as the start of the weights' gradient."""
    LAYOUT: gl.constexpr = accumulator(KEYS, TOKENS, gl.num_warps())
    deltas = statistic(stats, step, 1).load(gl.SliceLayout(0, LAYOUT))
    # Zeros that seem to differ by row: ptxas serialises every product if it has to copy one register into two.
    zeros = (gl.arange(0, KEYS, gl.SliceLayout(1, LAYOUT)) & fixed).to(gl.float32, bitcast=True)
    return deltas[None, :] + zeros[:, None]


@gluon.jit
def start_weight_gradients(
    v: gl.shared_memory_descriptor | gl.tensor, d_out: gl.shared_memory_descriptor, deltas: gl.tensor, scoring: Scoring
) -> Any:
    """Less the deltas, unless dropout has to come between."""
    if scoring.dropout.seed is None:
        return warpgroup_mma(v, d_out.permute((1, 0)), deltas, is_async=True)
    else:
        return product(v, d_out.permute((1, 0)))


@gluon.jit
def score_gradients(
    d_weights: gl.tensor, slopes: gl.tensor, scoring: Scoring, stats: Channel, step: gl.tensor
) -> gl.tensor:
    if scoring.dropout.seed is not None:
        d_weights = gl.where(slopes > 0, d_weights * scoring.dropout.gain, 0.0)
        d_weights += statistic(stats, step, 1).load(gl.SliceLayout(0, d_weights.type.layout))[None, :]
        slopes = gl.abs(slopes)
    return slopes * d_weights


@gluon.jit
def seen_scores(
    products: gl.tensor, scoring: Scoring, block: Block, sight: Sight, place: Place, WINDOWED: gl.constexpr
) -> gl.tensor:
    """Capped, and masked."""
    scores = cap(products, scoring)
    top_token = top_row(place.token, block.sequence.q_len, TOKENS)
    if (place.token < sight.inner_first) | (WINDOWED and top_token + TOKENS > sight.inner_end):
        top_key = sight.top_key + hidden_zero(place.head)
        scores = _mask(scores, top_key, block.sequence, sight.window, top_token, WINDOWED)
    return scores


@gluon.jit
def _mask(
    scores: gl.tensor,
    first_key: gl.tensor,
    sequence: Sequence,
    window: Reach,
    token: gl.tensor,
    WINDOWED: gl.constexpr,
) -> gl.tensor:
    LAYOUT: gl.constexpr = scores.type.layout
    key = first_key + gl.arange(0, scores.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, TOKENS, gl.SliceLayout(0, LAYOUT))[None, :]
    # Bits 1 and 2 of a column come from the lane. Without them it is an immediate, and takes no register.
    column, origin = column & ~6, token + (column & 6)
    seen = column >= first_token(key, sequence, window) - origin
    if WINDOWED:
        seen = seen & (column < end_token(key, sequence, window) - origin)
    return gl.where(seen, scores, float("-inf"))


@gluon.jit
def weigh(
    scores: gl.tensor, offsets: gl.tensor, scoring: Scoring, block: Block, sight: Sight, place: Place
) -> gl.tuple:
    """The weights that met V, and each weight's slope against its product, negated where it was dropped."""
    LAYOUT: gl.constexpr = scores.type.layout
    # Rounding in huge scores, and the zeros above a partial block of keys, can exceed the LSE.
    weights = gl.exp2(fma(scores, scoring.unit.exact, offsets[None, :]))
    weights = gl.inline_asm_elementwise("cvt.sat.f32.f32 $0, $1;", "=f,f", [weights], gl.float32, True, 1)
    slopes = weights
    if scoring.tanh_scale is not None:
        # weight * (1 - tanh²), saturated so that a masked score's is 0. Not pure, or LLVM would put it off until its
        # use, and keep both factors in registers.
        SLOPE: gl.constexpr = "{ .reg .f32 t; neg.f32 t, $1; fma.rn.sat.f32 t, t, $1, 1.0; mul.rn.f32 $0, t, $2; }"
        slopes = gl.inline_asm_elementwise(SLOPE, "=f,f,f", [scores, weights], gl.float32, False, 1)
    if scoring.dropout.seed is not None:
        token = top_row(place.token, block.sequence.q_len, TOKENS) + gl.arange(0, TOKENS, gl.SliceLayout(0, LAYOUT))
        tokens = row_codes(scoring.dropout, block.request, place.head, token)
        key = sight.top_key + gl.arange(0, scores.shape[0], gl.SliceLayout(1, LAYOUT))
        keep = kept(scoring.dropout, tokens[None, :], column_codes(scoring.dropout, block.request, key)[:, None])
        weights, slopes = gl.where(keep, weights, 0.0), gl.where(keep, slopes, -slopes)
    return weights, slopes
