"""The warpgroup that turns queries and rows into softmax weights, for the two that multiply them by the values."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from rapt.kernels.common.results import conclude, store_partial_lse
from rapt.kernels.common.softmax import NO_KEY_YET, fma, softmax_end, softmax_step
from rapt.kernels.common.sparse_rows import SparseCall, all_tokens, head_rows, is_row, listed
from rapt.kernels.common.sparse_work import Part, Shares, Stretch, part_of
from rapt.kernels.common.work import NONE
from rapt.kernels.hopper.accumulator import SLACK, accumulator_layout
from rapt.kernels.hopper.channel import buffer, publish, release, wait_empty, wait_full
from rapt.kernels.hopper.compat import own_mma_wait, thread_barrier
from rapt.kernels.hopper.scoring import Scoring, cap
from rapt.kernels.hopper.sparse.buffers import Buffers
from rapt.kernels.hopper.steering import pinned


@gluon.jit
def score(
    call: SparseCall,
    shares: Shares,
    scoring: Scoring,
    stretch: Stretch,
    first_head: gl.tensor,
    buffers: Buffers,
    G: gl.constexpr,
) -> None:
    SCORES: gl.constexpr = accumulator_layout(G.KEYS)
    ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    count = 0
    for token in range(stretch.first_token, stretch.end_token):
        number = token - stretch.first_token
        part = part_of(call.lists, shares, stretch, token, G)
        peak, total = gl.full([G.HEADS], NO_KEY_YET, gl.float32, ROW), gl.zeros([G.HEADS], gl.float32, ROW)
        wait_full(buffers.queries[0], number)
        for block in range(part.first_block, part.end_block):
            gaps = _gaps(call, token, part, block * G.KEYS), _gaps(call, token, part, block * G.KEYS + 32)
            scores = cap(_products(buffers, count, SCORES, G), scoring)
            if block == part.end_block - 1:
                thread_barrier()
                release(buffers.queries[0], number)
            if (gaps[0] | gaps[1]) != 0:
                scores = _hide(scores, gaps)
            exponents, decay, peak = softmax_step(scores, gl.max(scores, 1), peak, scoring.unit, SLACK)
            weights = gl.exp2(exponents)
            _pass_on(buffers, count, weights, decay)
            total = fma(total, decay, gl.sum(weights, 1))
            count += 1

        factors, lse = softmax_end(peak, total, scoring.unit)
        heads = head_rows(call, token, first_head + gl.arange(0, G.HEADS, ROW))
        if part.slot == NONE:
            factors = gl.sum(factors[:, None] * conclude(call.results, 0, all_tokens(), heads, lse), 1)
        else:
            store_partial_lse(shares.partials, part.slot, heads, lse)
        wait_empty(buffers.factors, number)
        buffer(buffers.factors, number).store(factors)
        thread_barrier()
        publish(buffers.factors, number)


@gluon.jit
def _gaps(call: SparseCall, token: gl.tensor, part: Part, first: gl.tensor) -> gl.tensor:
    """A bit for each of 32 places that names no row. Reading them again, from L1, spares the gatherer a signal."""
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0]))
    index = listed(call.lists, token, part.start, part.length, first, lanes)
    return gl.sum(gl.where(is_row(call.pool, index), 0, 1 << lanes))


@gluon.jit
def _hide(scores: gl.tensor, gaps: gl.tuple) -> gl.tensor:
    column = gl.arange(0, 64, gl.SliceLayout(0, scores.type.layout))
    # Bits 1 and 2 of a column come from the lane. Without them it is an immediate, and takes no register.
    bits = gl.where((column & 32) == 0, gaps[0], gaps[1]) >> (column & 6)
    return gl.where((bits & (1 << (column & 25)))[None, :] == 0, scores, float("-inf"))


@gluon.jit
def _products(buffers: Buffers, count: gl.tensor, LAYOUT: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    wait_full(buffers.rows[0], count)
    fence_async_shared()  # the copies were not TMA's, so the tensor cores would not otherwise be sure to see them
    products = gl.zeros([G.HEADS, G.KEYS], gl.float32, LAYOUT)
    only_stage = pinned(0)  # as `hidden_zero`, which the compiler would see through here
    for chunk in gl.static_range(len(buffers.rows)):
        keys = buffer(buffers.rows[chunk], count).permute((1, 0))
        queries = buffers.queries[chunk].buffers.index(only_stage)
        products = warpgroup_mma(queries, keys, products, use_acc=chunk > 0, is_async=True)
    return own_mma_wait(0, deps=[products])


@gluon.jit
def _pass_on(buffers: Buffers, count: gl.tensor, weights: gl.tensor, decay: gl.tensor) -> None:
    wait_empty(buffers.weights, count)
    buffer(buffers.weights, count).store(weights.to(buffers.weights.buffers.dtype))
    buffer(buffers.decays, count).store(decay)
    fence_async_shared()
    thread_barrier()
    publish(buffers.weights, count)
