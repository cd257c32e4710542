"""A consumer's part: what turns 8-bit products into scores, and their sums into results."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.softmax import LN_2, fma
from rapt.kernels.gluon.pipeline import Pipeline, tile_layout
from rapt.kernels.gluon.smem_scalars import read_word
from rapt.kernels.gluon.smem_views import statistic
from rapt.kernels.hopper.common.int8 import BIAS, LEAST_FACTOR, biased
from rapt.kernels.hopper.common.scoring import Scoring
from rapt.kernels.hopper.common.softmax import BY_THREAD, by_thread, over_scores
from rapt.kernels.hopper.forward.eight_bit.params import FIRST_MEAN, OUTPUT_FACTOR, SCORE_OFFSET, VALUE_SCALE
from rapt.kernels.hopper.forward.tile_scheduler import WARPGROUP_M


@gluon.jit
def make_ones(KEYS: gl.constexpr) -> gl.shared_memory_descriptor:
    ones = gl.allocate_shared_memory(gl.float8e4nv, [8, KEYS], tile_layout(8, KEYS))
    bits = gl.full([8, KEYS], 0x38, gl.int8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    ones.store(bits.to(gl.float8e4nv, bitcast=True))
    return ones


@gluon.jit
def row_terms(terms: Pipeline, number: gl.tensor, WHICH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return statistic(terms, number, WHICH, WARPGROUP_M).load(LAYOUT)


@gluon.jit
def load_key_scales(scales: Pipeline, count: gl.tensor) -> gl.tensor:
    """[rows, 4]: the scale of the keys whose scores each thread holds."""
    own = statistic(scales, count, 0, 4).load(gl.SliceLayout(0, BY_THREAD))
    return gl.broadcast(own[None, :], gl.zeros([WARPGROUP_M, 4], gl.float32, BY_THREAD))[0]


@gluon.jit
def load_value_scale(scales: Pipeline, count: gl.tensor) -> gl.tensor:
    return read_word(scales, count, VALUE_SCALE)


@gluon.jit
def descale_keys(products: gl.tensor, key_scales: gl.tensor) -> gl.tensor:
    """INT8 products as floats, which still lack their rows' factors and offsets. Floats stay as they are."""
    if products.dtype == gl.int32:
        products = fma(biased(products), over_scores(key_scales, products), over_scores(key_scales * -BIAS, products))
    return products


@gluon.jit
def true_products(products: gl.tensor, key_scales: gl.tensor, factors: gl.tensor, offsets: gl.tensor) -> gl.tensor:
    """For a soft cap or a function, which cannot leave the keys' mean to the LSE."""
    return fma(descale_keys(products, key_scales), factors[:, None], offsets[:, None])


@gluon.jit
def slopes_of(scoring: Scoring, factors: gl.tensor, key_scales: gl.tensor, IS_RAW: gl.constexpr) -> gl.tensor:
    """[rows, 4]: what turns a thread's scores into natural logits."""
    slopes = gl.full([WARPGROUP_M, 4], 1.0, gl.float32, BY_THREAD)
    if scoring.unit is not None:
        slopes *= scoring.unit.exact * LN_2
    if IS_RAW:
        slopes = fma(slopes * key_scales, by_thread(factors), gl.to_tensor(LEAST_FACTOR))
    return slopes


@gluon.jit
def restore_rows(
    normaliser: gl.tensor, lse: gl.tensor, scoring: Scoring, terms: Pipeline, number: gl.tensor, S: gl.constexpr
) -> gl.tuple:
    """Gives the output the values' scale, or the LSE the keys' mean."""
    ROW: gl.constexpr = lse.type.layout
    if not S.INT8_SCORES:
        normaliser *= row_terms(terms, number, OUTPUT_FACTOR, ROW)
    elif scoring.unit is not None and scoring.tanh_scale is None:
        restored = fma(row_terms(terms, number, SCORE_OFFSET, ROW), scoring.unit.exact * LN_2, lse)
        lse = gl.where(lse == float("-inf"), lse, restored)
    return normaliser, lse


@gluon.jit
def add_means(out: gl.tensor, lse: gl.tensor, terms: Pipeline, number: gl.tensor) -> gl.tensor:
    """What the normalised output lacks. A row that saw no key lacks nothing."""
    WIDTH: gl.constexpr = out.shape[1]
    means = statistic(terms, number, FIRST_MEAN // WIDTH, WIDTH).load(gl.SliceLayout(0, out.type.layout))
    return gl.where(lse[:, None] == float("-inf"), out, out + means[None, :])
