"""Experiments."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_init

from rapt.kernels.gluon.packed_pairs import as_operand, paired, unpaired
from rapt.kernels.gluon.pipeline import SWIZZLED, consumer_release, consumer_wait, producer_acquire, producer_commit
from rapt.kernels.gluon.ptx import hidden_zero, scheduling_fence
from rapt.kernels.gluon.smem_views import columns_of, strip, statistic
from rapt.kernels.hopper.backward import softmax
from rapt.kernels.hopper.backward.mma import accumulator, left_side, no_sums, product, receive, share, stage
from rapt.kernels.hopper.backward.tile_scheduler import BLOCK_M, Block, listed_place, next_place, opening_place
from rapt.runtime.gluon_compat import own_mma_wait, thread_barrier

_RUN = gl.constexpr(16)


@gluon.jit
def _halves(values: gl.tensor) -> gl.tuple:
    return values.reshape([values.shape[0], 2, values.shape[1] // 2]).permute([0, 2, 1]).split()


@gluon.jit
def _runs(values: gl.tensor, SUMS: gl.constexpr) -> gl.tuple:
    """The left side of a product over a tile's tokens, as that of each of its four instructions."""
    first, second = _halves(values)
    return [gl.convert_layout(run, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True) for run in _halves(first) + _halves(second)]


@gluon.jit
def _add(sums: gl.tensor, runs: gl.tuple, right: gl.shared_memory_descriptor, FIRST: gl.constexpr, END: gl.constexpr) -> Any:
    for run in gl.static_range(FIRST, END):
        sums = warpgroup_mma(runs[run], right.slice(run * _RUN, _RUN), sums, is_async=True)
    return sums


@gluon.jit
def mainloop(block, sight, scoring, pipelines, WINDOWED: gl.constexpr, X: gl.constexpr) -> gl.tuple:
    keys, queries, d_q_store, stats = pipelines.k[0], pipelines.q[0], pipelines.d_q[0], pipelines.stats
    DP: gl.constexpr = X >> 12 & 1
    HALF: gl.constexpr = X >> 11 & 1
    DV: gl.constexpr = X >> 16 & 3
    K1: gl.constexpr = X >> 20 & 3
    K2: gl.constexpr = K1 + (X >> 24 & 3)
    K3: gl.constexpr = 4 if K2 > 2 else 3
    LATE: gl.constexpr = X >> 13 & 1
    BAR: gl.constexpr = X >> 14 & 3
    BLOCK_N: gl.constexpr = keys.buffers.shape[1]
    DTYPE: gl.constexpr = keys.buffers.dtype
    SCORES: gl.constexpr = accumulator(BLOCK_N, BLOCK_M, gl.num_warps())
    shared = gl.allocate_shared_memory(DTYPE, [1, BLOCK_N, BLOCK_M], SWIZZLED)
    d_k, d_v = no_sums(keys, BLOCK_N), no_sums(pipelines.v, BLOCK_N)
    SUMS: gl.constexpr = d_k.type.layout
    pending_d_k, d_scores = warpgroup_mma_init(d_k), paired(gl.zeros([BLOCK_N, BLOCK_M], gl.float32, SCORES), DTYPE)
    first = block.first_step

    offsets = softmax.load_offsets(stats, first, first < block.end_step, BLOCK_N)
    deltas = softmax.load_deltas(stats, first, BLOCK_N)
    place = listed_place(block, opening_place(block), pipelines.entries, first)
    thread_barrier()
    for step in range(first, block.end_step):
        fixed, store, is_last = hidden_zero(place.head), step + block.lead, step + 1 == block.end_step
        q = receive(queries, step)
        pending_scores = product(keys.buffers.index(fixed), q.permute((1, 0)))  # S^T = K Q^T
        if LATE:
            offsets = statistic(stats, step, 0, BLOCK_M).load(offsets.type.layout)
        d_k, d_scores = own_mma_wait(1, deps=[pending_d_k, d_scores])
        consumer_release(queries, step - 1, step > first)
        d_out = receive(pipelines.d_out[0], step)
        if DP:
            pending_d_p = softmax.start_d_p(strip(pipelines.v, fixed, 0, fixed, BLOCK_N), columns_of(pipelines.d_out[0], step, 0, 64), deltas, fixed, scoring)
        hidden, offsets = softmax.find_hidden(scoring, block, sight, place, offsets, stats, step, BLOCK_N, BLOCK_N)

        scores = own_mma_wait(DP, deps=[pending_scores])
        scores = softmax.seen_scores(scores, hidden, scoring, block, sight, place, WINDOWED)
        if HALF and not DP:
            pending_d_p = softmax.start_d_p(strip(pipelines.v, fixed, 0, fixed, BLOCK_N), columns_of(pipelines.d_out[0], step, 0, 64), deltas, fixed, scoring)
        elif DP:
            pending_d_p = warpgroup_mma(strip(pipelines.v, fixed, 1, fixed, BLOCK_N), columns_of(pipelines.d_out[0], step, 1, 64).permute((1, 0)), pending_d_p, is_async=True)
        else:
            pending_d_p = softmax.start_d_p(pipelines.v.buffers.index(fixed), d_out, deltas, fixed, scoring)
        exponents, scaled = softmax.find_exponents(scores, offsets, scoring, block, sight, place, pipelines, step)
        early, late = _halves(exponents)
        early = softmax.weights(early)
        if HALF:
            scheduling_fence(step)
            if DP:
                pending_d_v = _add(d_v, [gl.convert_layout(run, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True) for run in _halves(early.to(DTYPE))], d_out, 0, 2)
            else:
                pending_d_p = warpgroup_mma(strip(pipelines.v, fixed, 1, fixed, BLOCK_N), columns_of(pipelines.d_out[0], step, 1, 64).permute((1, 0)), pending_d_p, is_async=True)
        p = gl.convert_layout(gl.join(early, softmax.weights(late)).permute([0, 2, 1]).reshape(scores.shape), SCORES, assert_trivial=True)
        p, slopes = softmax.with_slopes(p, scores, scaled, scoring, block, sight, place)
        weights = _runs(p.to(DTYPE), SUMS)
        if HALF and DP:
            pending_d_v = _add(pending_d_v, weights, d_out, 2, DV)
        else:
            pending_d_v = _add(d_v, weights, d_out, 0, DV)

        d_p = own_mma_wait(DV, deps=[pending_d_p])
        if BAR == 0:
            thread_barrier()
        pending_d_v = _add(pending_d_v, weights, d_out, DV, 4)
        d_scores = paired(softmax.compute_d_scores(d_p, slopes, scoring, stats, step), DTYPE)
        left = shared.index(fixed)
        if BAR == 1:
            thread_barrier()
        left.store(unpaired(d_scores, DTYPE, SCORES))
        runs = _runs(unpaired(d_scores, DTYPE, SCORES), SUMS)
        started = _add(d_k, runs, q, 0, K1)
        fence_async_shared()
        thread_barrier()
        pending_d_q = product(left.permute((1, 0)), keys.buffers.index(fixed))  # dQ = dS K
        d_v = own_mma_wait(1 + K1, deps=[pending_d_v, weights[0], weights[1], weights[2], weights[3]])[0]
        consumer_release(pipelines.d_out[0], step)
        consumer_release(stats, step)
        consumer_release(pipelines.v, step, is_last)
        producer_acquire(d_q_store, store)
        started = _add(started, runs, q, K1, K2)
        consumer_wait(stats, step + 1, ~is_last)

        d_q = own_mma_wait(K2 - K1, deps=[pending_d_q])
        if BAR == 2:
            thread_barrier()
        consumer_release(keys, step, is_last)
        stage(d_q_store, store, d_q)
        started = _add(started, runs, q, K2, K3)
        producer_commit(d_q_store, store)
        deltas = softmax.load_deltas(stats, step + 1, BLOCK_N)
        pending_d_k = _add(started, runs, q, K3, 4)
        if not LATE:
            offsets = statistic(stats, step + 1, 0, BLOCK_M).load(offsets.type.layout)
        place = listed_place(block, next_place(block, place), pipelines.entries, step + 1)
    d_k, d_scores = own_mma_wait(0, deps=[pending_d_k, d_scores])
    consumer_release(queries, block.end_step - 1, first < block.end_step)
    return (d_k,), d_v
