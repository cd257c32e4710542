"""Experiments."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from rapt.kernels.gluon.pipeline import *
from rapt.kernels.gluon.ptx import hidden_zero
from rapt.kernels.gluon.smem_views import columns_of, strip, statistic
from rapt.kernels.hopper.backward import softmax
from rapt.kernels.hopper.backward.mma import accumulator, left_side, no_sums, product, receive, stage
from rapt.kernels.hopper.backward.postprocess import register_order
from rapt.kernels.hopper.backward.tile_scheduler import BLOCK_M, Block, next_place, opening_place
from rapt.runtime.gluon_compat import own_mma_wait, thread_barrier, reinterpret

N = gl.constexpr(64)
PP, ORDER, HALVES, SERIAL = map(gl.constexpr, (1 << 20, 1 << 21, 1 << 22, 1 << 23))
DM, LM = gl.constexpr(1 << 14), gl.constexpr(1 << 15)


@gluon.jit
def ones(ROWS: gl.constexpr, fixed, DTYPE: gl.constexpr):
    HELD: gl.constexpr = gl.DotOperandLayout(0, accumulator(ROWS, BLOCK_M, gl.num_warps()), 2)
    k = gl.arange(0, 16, gl.SliceLayout(0, HELD))[None, :] + (gl.arange(0, ROWS, gl.SliceLayout(1, HELD))[:, None] + 1) * fixed
    return gl.where(k < 3, 1.0, 0.0).to(DTYPE)


@gluon.jit
def _start_d_q(pipelines, pipe, step, fixed, W: gl.constexpr, X: gl.constexpr):
    d_scores = receive(pipe, step + fixed)
    fence_async_shared()
    if X & HALVES:
        return product(d_scores.permute((1, 0)), strip(pipelines.k[0], fixed, W, fixed, 128))
    else:
        return product(d_scores.permute((1, 0)), pipelines.k[0].buffers.index(fixed))


@gluon.jit
def _stage(pipelines, pipe, step, d_q, W: gl.constexpr, X: gl.constexpr):
    store = pipelines.d_q[0]
    if X & HALVES:
        PARTS: gl.constexpr = 2 * store.buffers.shape[0]
        half = reinterpret(store.buffers, (PARTS, gl.constexpr(2), gl.constexpr(8), gl.constexpr(256)), UNSWIZZLED).index(2 * stage_of(store, step) + W)
        half.store(register_order(d_q).reshape(half.shape))
    else:
        stage(store, step, d_q)
    thread_barrier()
    producer_commit(store, step)
    consumer_release(pipe, step)


@gluon.jit
def _whole_d_q(pipelines, pipe, step, fixed, W: gl.constexpr, X: gl.constexpr):
    pending = _start_d_q(pipelines, pipe, step, fixed, W, X)
    producer_acquire(pipelines.d_q[0], step)
    _stage(pipelines, pipe, step, own_mma_wait(0, deps=[pending]), W, X)


@gluon.jit
def _share(pipe, step, d_scores, W: gl.constexpr):
    producer_acquire(pipe, step)
    strip(pipe, step, 0, W, N).store(d_scores)
    thread_barrier()
    producer_commit(pipe, step)


@gluon.jit
def _stats(pipelines, step, exists, fixed, X: gl.constexpr):
    LAYOUT: gl.constexpr = accumulator(N, BLOCK_M, gl.num_warps())
    if X & LM:
        consumer_wait(pipelines.stats, step, exists)
        offsets = gl.full([BLOCK_M], -12.7, gl.float32, gl.SliceLayout(0, LAYOUT))
    else:
        offsets = softmax.load_offsets(pipelines.stats, step, exists, N)
    if X & DM:
        deltas = 0
    else:
        deltas = softmax.load_deltas(pipelines.stats, step, fixed, N)
    return offsets, deltas


@gluon.jit
def mainloop(block, sight, scoring, pipelines, pipe, W: gl.constexpr, WINDOWED: gl.constexpr, X: gl.constexpr):
    keys, queries, d_outs = pipelines.k[0], pipelines.q[0], pipelines.d_out[0]
    DTYPE: gl.constexpr = keys.buffers.dtype
    LAYOUT: gl.constexpr = accumulator(N, BLOCK_M, gl.num_warps())
    d_k, d_v = no_sums(keys, N), no_sums(pipelines.v, N)
    place, first = opening_place(block), block.first_step
    if X & DM:
        one = ones(N, hidden_zero(place.head), DTYPE)
    if X & 2048:
        held = strip(pipelines.v, hidden_zero(first), 0, W, N).load(gl.DotOperandLayout(0, LAYOUT, 2))
    offsets, deltas = _stats(pipelines, first, first < block.end_step, hidden_zero(first), X)
    thread_barrier()
    for step in range(block.first_step, block.end_step):
        fixed = hidden_zero(place.head)
        q = receive(queries, step)
        if X & DM:
            pending_d_p = product(one, strip(queries, step, 0, 0, 16))
        if X & LM:
            pending_scores = product(one, strip(queries, step, 0, 1, 16))
            pending_scores = warpgroup_mma(strip(keys, fixed, 0, W + fixed, N), columns_of(queries, step, 0, 64).permute((1, 0)), pending_scores, is_async=True)
        else:
            pending_scores = product(strip(keys, fixed, 0, W + fixed, N), columns_of(queries, step, 0, 64).permute((1, 0)))
        pending_scores = warpgroup_mma(strip(keys, fixed, 1, W + fixed, N), columns_of(queries, step, 1, 64).permute((1, 0)), pending_scores, is_async=True)
        if not X & DM:
            pending_d_p = deltas
        d_out = receive(d_outs, step)
        if X & 2048:
            pending_d_p = warpgroup_mma(held, columns_of(d_outs, step, 0, 64).permute((1, 0)), pending_d_p, is_async=True)
        else:
            pending_d_p = warpgroup_mma(strip(pipelines.v, fixed, 0, W + fixed, N), columns_of(d_outs, step, 0, 64).permute((1, 0)), pending_d_p, is_async=True)
        pending_d_p = warpgroup_mma(strip(pipelines.v, fixed, 1, W + fixed, N), columns_of(d_outs, step, 1, 64).permute((1, 0)), pending_d_p, is_async=True)
        hidden = softmax.find_hidden(scoring, block, sight, place, N, 2 * N)

        if X & ORDER:
            pingpong_wait(W)
        if X & DM:
            scores = own_mma_wait(2, deps=[pending_scores])
        else:
            scores = own_mma_wait(2, deps=[pending_scores])
        scores = softmax.seen_scores(scores, hidden, scoring, block, sight, place, WINDOWED)
        if X & LM:
            offsets = gl.full([BLOCK_M], -12.7, gl.float32, gl.SliceLayout(0, LAYOUT))
        p, slopes = softmax.compute_p(scores, offsets, scoring, block, sight, place, pipelines, step, W)
        p = left_side(p.to(DTYPE), d_v)
        pending_d_v = warpgroup_mma(p, d_out, d_v, is_async=True)
        if X & ORDER:
            pingpong_arrive(W)
        d_p = own_mma_wait(1, deps=[pending_d_p])
        d_scores = softmax.compute_d_scores(d_p, slopes, scoring, pipelines.stats, step).to(DTYPE)
        consumer_release(pipelines.stats, step)
        operand = left_side(d_scores, d_k)
        is_mine = step > block.first_step
        if not X & HALVES:
            is_mine &= (step & 1) != W
        if X & SERIAL:
            pending_d_k = warpgroup_mma(operand, q, d_k, is_async=True)
            _share(pipe, step, d_scores, W)
            d_v, p = own_mma_wait(1, deps=[pending_d_v, p])
            consumer_release(d_outs, step)
            offsets, deltas = _stats(pipelines, step + 1, step + 1 < block.end_step, fixed, X)
            d_k, operand = own_mma_wait(0, deps=[pending_d_k, operand])
            consumer_release(queries, step)
            if is_mine:
                _whole_d_q(pipelines, pipe, step - 1, fixed, W, X)
        else:
            _share(pipe, step, d_scores, W)
            d_v, p = own_mma_wait(0, deps=[pending_d_v, p])
            consumer_release(d_outs, step)
            if is_mine:
                pending_d_q = _start_d_q(pipelines, pipe, step - 1, fixed, W, X)
                pending_d_k = warpgroup_mma(operand, q, d_k, is_async=True)
                producer_acquire(pipelines.d_q[0], step - 1)
                _stage(pipelines, pipe, step - 1, own_mma_wait(1, deps=[pending_d_q]), W, X)
                offsets, deltas = _stats(pipelines, step + 1, step + 1 < block.end_step, fixed, X)
                d_k, operand = own_mma_wait(0, deps=[pending_d_k, operand])
            else:
                pending_d_k = warpgroup_mma(operand, q, d_k, is_async=True)
                offsets, deltas = _stats(pipelines, step + 1, step + 1 < block.end_step, fixed, X)
                d_k, operand = own_mma_wait(0, deps=[pending_d_k, operand])
            consumer_release(queries, step)
        place = next_place(block, place)
    if block.first_step < block.end_step:
        last = block.end_step - 1
        if ((last & 1) == W) | ((X & HALVES) != 0):
            _whole_d_q(pipelines, pipe, last, hidden_zero(place.head), W, X)
        else:
            consumer_wait(pipe, last)
    return (d_k,), d_v
