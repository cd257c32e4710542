"""The steps of the warpgroup that turns queries and keys into softmax weights."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from rapt.kernels.common.results import conclude, store_partial_lse
from rapt.kernels.common.softmax import NO_KEY_YET, fma, softmax_step
from rapt.kernels.common.tile_scheduler import NONE
from rapt.kernels.gluon.pipeline import buffer, publish, release, wait_empty, wait_full
from rapt.kernels.gluon.ptx import pinned
from rapt.kernels.hopper.common.accumulator import SLACK, accumulator_layout
from rapt.kernels.hopper.common.scoring import Scoring, cap
from rapt.kernels.hopper.mla.common.buffers import KEYS, ROWS, Buffers
from rapt.runtime.gluon_compat import own_mma_wait, thread_barrier

_SCORES = gl.constexpr(accumulator_layout(KEYS.value))
SCORED_ROW = gl.constexpr(gl.SliceLayout(1, _SCORES.value))


class Destination(NamedTuple):
    """Where a job's rows go: to a slot of the partial results, or with none to the caller."""

    results: Any
    request: Any
    sequence: Any
    rows: Any
    partials: Any
    slot: Any


@gluon.jit
def start_rows(buffers: Buffers, job: gl.tensor) -> gl.tuple:
    """Waits for the queries. Returns the rows' peaks and totals."""
    peak, total = gl.full([ROWS], NO_KEY_YET, gl.float32, SCORED_ROW), gl.zeros([ROWS], gl.float32, SCORED_ROW)
    wait_full(buffers.queries[0], job)
    return peak, total


@gluon.jit
def score_block(buffers: Buffers, scoring: Scoring, count: gl.tensor, job: gl.tensor, is_last: gl.tensor) -> gl.tensor:
    wait_full(buffers.keys[0], count)
    fence_async_shared()  # the copies were not TMA's, so the tensor cores would not otherwise be sure to see them
    products = gl.zeros([ROWS, KEYS], gl.float32, _SCORES)
    only_stage = pinned(0)  # as `hidden_zero`, which the compiler would see through here
    for chunk in gl.static_range(len(buffers.keys)):
        keys = buffer(buffers.keys[chunk], count).permute((1, 0))
        queries = buffers.queries[chunk].buffers.index(only_stage)
        products = warpgroup_mma(queries, keys, products, use_acc=chunk > 0, is_async=True)
    scores = cap(own_mma_wait(0, deps=[products]), scoring)
    if is_last:
        thread_barrier()
        release(buffers.queries[0], job)
    return scores


@gluon.jit
def pass_weights(
    buffers: Buffers, scoring: Scoring, count: gl.tensor, scores: gl.tensor, peak: gl.tensor, total: gl.tensor
) -> gl.tuple:
    """Returns the new peaks and totals."""
    exponents, decay, peak = softmax_step(scores, gl.max(scores, 1), peak, scoring.unit, SLACK)
    weights = gl.exp2(exponents)
    wait_empty(buffers.weights, count)
    buffer(buffers.weights, count).store(weights.to(buffers.weights.buffers.dtype))
    buffer(buffers.decays, count).store(decay)
    fence_async_shared()
    thread_barrier()
    publish(buffers.weights, count)
    return peak, fma(total, decay, gl.sum(weights, 1))


@gluon.jit
def pass_factors(buffers: Buffers, job: gl.tensor, factors: gl.tensor, lse: gl.tensor, to: Destination) -> None:
    """Ends a job: stores its rows' LSEs, and passes on the factors that turn their sums into results."""
    if to.slot == NONE:
        factors = gl.sum(factors[:, None] * conclude(to.results, to.request, to.sequence, to.rows, lse), 1)
    else:
        store_partial_lse(to.partials, to.slot, to.rows, lse)
    wait_empty(buffers.factors, job)
    buffer(buffers.factors, job).store(factors)
    thread_barrier()
    publish(buffers.factors, job)
