"""The end of an invariant call's work tile, whose result is combined with that of the segments before.

Its bits must be those of the combine kernel, so each factor is applied by itself: the normaliser, the two shares, and
what a sink leaves.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.results import Rows, conclude, load_partial_lse, store_partial_lse
from rapt.kernels.common.softmax import combine_weights
from rapt.kernels.common.tile_scheduler import NONE, Partials
from rapt.kernels.gluon.pipeline import Pipeline, consumer_release, producer_acquire, producer_commit
from rapt.kernels.gluon.smem_views import statistic
from rapt.kernels.hopper.common.accumulator import add_earlier
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, V_DIM
from rapt.kernels.hopper.mla.common.pv import SUMMED_ROW
from rapt.kernels.hopper.mla.common.softmax import Destination
from rapt.runtime.gluon_compat import thread_barrier

INVARIANT_FACTORS = gl.constexpr(4)


@gluon.jit
def commit_each_factor(
    factors: Pipeline, tile_id: gl.tensor, normaliser: gl.tensor, lse: gl.tensor, source: gl.tensor, to: Destination
) -> None:
    ones = gl.where(to.rows.real, 1.0, 1.0)
    earlier_share, share, kept = ones, ones, ones
    if source != NONE:
        earlier_share, share, lse = combine_weights(load_partial_lse(to.partials, source, to.rows), lse)
        thread_barrier()  # all have read the LSE that is overwritten below
    if to.slot == NONE:
        kept = gl.sum(ones[:, None] * conclude(to.results, to.request, to.sequence, to.rows, lse), 1)
    else:
        store_partial_lse(to.partials, to.slot, to.rows, lse)
    producer_acquire(factors, tile_id)
    values = normaliser, earlier_share, share, kept
    for which in gl.static_range(INVARIANT_FACTORS):
        statistic(factors, tile_id, which, BLOCK_M).store(values[which])
    thread_barrier()
    producer_commit(factors, tile_id)


@gluon.jit
def apply_other_factors(
    out: gl.tensor,
    factors: Pipeline,
    tile_id: gl.tensor,
    partials: Partials,
    source: gl.tensor,
    rows: Rows,
    HALF: gl.constexpr,
) -> gl.tensor:
    if source != NONE:
        shares = [statistic(factors, tile_id, which, BLOCK_M).load(SUMMED_ROW) for which in (1, 2)]
        out = add_earlier(out, shares, partials, source, rows, HALF * out.shape[1], 16, V_DIM)
    out *= statistic(factors, tile_id, 3, BLOCK_M).load(SUMMED_ROW)[:, None]
    thread_barrier()
    consumer_release(factors, tile_id)
    return out
