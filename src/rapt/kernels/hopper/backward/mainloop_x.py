"""Experiments."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_init, warpgroup_mma, fence_async_shared

from rapt.kernels.gluon.pipeline import SWIZZLED, consumer_release, producer_acquire, producer_commit, consumer_wait
from rapt.kernels.gluon.packed_pairs import paired, as_operand
from rapt.kernels.gluon.ptx import hidden_zero
from rapt.kernels.gluon.smem_views import columns_of, statistic, strip
from rapt.kernels.hopper.backward.mainloop_pp import ones, DM, LM
from rapt.kernels.hopper.backward import softmax
from rapt.kernels.hopper.backward.mma import left_side, no_sums, product, receive, share, stage, accumulator
from rapt.kernels.hopper.backward.postprocess import register_order
from rapt.kernels.hopper.backward.tile_scheduler import BLOCK_M, Block, next_place, opening_place
from rapt.runtime.gluon_compat import own_mma_wait, thread_barrier


@gluon.jit
def mainloop(block, sight, scoring, pipelines, raw, WINDOWED: gl.constexpr, X: gl.constexpr) -> gl.tuple:
    keys, queries, d_q_store = pipelines.k[0], pipelines.q[0], pipelines.d_q[0]
    BLOCK_N: gl.constexpr = keys.buffers.shape[1]
    DTYPE: gl.constexpr = keys.buffers.dtype
    LAYOUT: gl.constexpr = accumulator(BLOCK_N, BLOCK_M, gl.num_warps())
    shared = gl.allocate_shared_memory(DTYPE, [1, BLOCK_N, BLOCK_M], SWIZZLED)
    d_k, d_v = no_sums(keys, BLOCK_N), no_sums(pipelines.v, BLOCK_N)
    place, first = opening_place(block), block.first_step
    if X & DM:
        one = ones(BLOCK_N, hidden_zero(place.head), DTYPE)
    if X & 2048:
        held = columns_of(pipelines.v, hidden_zero(first), 0, 64).load(gl.DotOperandLayout(0, LAYOUT, 2))
    if X & 8192:
        held = columns_of(keys, hidden_zero(first), 0, 64).load(gl.DotOperandLayout(0, LAYOUT, 2))

    offsets = softmax.load_offsets(pipelines.stats, first, first < block.end_step, BLOCK_N)
    if X & 32:
        deltas = statistic(pipelines.stats, first, 1, BLOCK_M).load(gl.SliceLayout(0, LAYOUT))
    else:
        deltas = softmax.load_deltas(pipelines.stats, first, hidden_zero(place.head), BLOCK_N)
    if X & 65536:
        pending_d_k = warpgroup_mma_init(d_k)
    thread_barrier()
    for step in range(block.first_step, block.end_step):
        fixed = hidden_zero(place.head)
        q = receive(queries, step)
        if X & DM:
            deltas2 = product(one, strip(queries, step, 0, 0, 16))
        if X & LM:
            pending_scores = warpgroup_mma(keys.buffers.index(fixed), q.permute((1, 0)), product(one, strip(queries, step, 0, 1, 16)), is_async=True)
        elif X & 8192:
            pending_scores = product(held, columns_of(queries, step, 0, 64).permute((1, 0)))
            pending_scores = warpgroup_mma(strip(keys, fixed, 1, fixed, 128), columns_of(queries, step, 1, 64).permute((1, 0)), pending_scores, is_async=True)
        else:
            pending_scores = product(keys.buffers.index(fixed), q.permute((1, 0)))  # S^T = K Q^T
        if X & 65536:
            d_k = own_mma_wait(1, deps=[pending_d_k])
            consumer_release(queries, step - 1, step > block.first_step)
        d_out = receive(pipelines.d_out[0], step)
        if X & DM:
            start = deltas2
        elif X & 32:
            start = deltas[None, :] + (gl.arange(0, BLOCK_N, gl.SliceLayout(1, LAYOUT)) & fixed).to(gl.float32, bitcast=True)[:, None]
        else:
            start = deltas
        if X & 2048:
            pending_d_p = warpgroup_mma(held, columns_of(pipelines.d_out[0], step, 0, 64).permute((1, 0)), start, use_acc=(X & 4) == 0, is_async=True)
            pending_d_p = warpgroup_mma(strip(pipelines.v, fixed, 1, fixed, 128), columns_of(pipelines.d_out[0], step, 1, 64).permute((1, 0)), pending_d_p, is_async=True)
        elif X & 4:
            pending_d_p = product(pipelines.v.buffers.index(fixed), d_out.permute((1, 0)))
        else:
            pending_d_p = softmax.start_d_p(pipelines.v.buffers.index(fixed), d_out, start, scoring)  # dP^T = V dO^T
        hidden = softmax.find_hidden(scoring, block, sight, place, BLOCK_N, BLOCK_N)

        if X & DM:
            scores = own_mma_wait(2 if X & 2048 else 1, deps=[pending_scores])
        else:
            scores = own_mma_wait(2 if X & 2048 else 1, deps=[pending_scores])
        scores = softmax.seen_scores(scores, hidden, scoring, block, sight, place, WINDOWED)
        if X & (8 | LM):
            offsets = gl.full([BLOCK_M], -12.7, gl.float32, gl.SliceLayout(0, LAYOUT))
        p, slopes = softmax.compute_p(scores, offsets, scoring, block, sight, place, pipelines, step)
        p = left_side(p.to(DTYPE), d_v)
        pending_d_v = warpgroup_mma(p, d_out, d_v, is_async=True)  # dV += P^T dO

        d_p = own_mma_wait(1, deps=[pending_d_p])
        d_scores = softmax.compute_d_scores(d_p, slopes, scoring, pipelines.stats, step).to(DTYPE)
        if X & 4096:
            left = shared.index(fixed)
            left.store(d_scores)
            fence_async_shared()
            thread_barrier()
        else:
            left = share(shared.index(fixed), d_scores)
        k = keys.buffers.index(fixed)
        pending_d_q = product(left.permute((1, 0)), k)  # dQ = dS K
        d_v, p = own_mma_wait(1, deps=[pending_d_v, p])
        operand = left_side(d_scores, d_k)
        pending_d_k = warpgroup_mma(operand, q, d_k, is_async=True)  # dK += dS^T Q
        consumer_release(pipelines.d_out[0], step)
        consumer_release(pipelines.stats, step)
        producer_acquire(d_q_store, step)
        d_q = own_mma_wait(1, deps=[pending_d_q])
        if X & 16:
            flat = register_order(d_q)
            own = (place.head * 256 + block.first_place + place.token // 64).to(gl.int64) * 8192
            gl.atomic_add(raw + own + gl.arange(0, 8192, flat.type.layout), flat, sem="relaxed")
        elif X & 2:
            if fixed != 0:
                stage(d_q_store, step, d_q)
        else:
            stage(d_q_store, step, d_q)
        if X & (8 | LM):
            consumer_wait(pipelines.stats, step + 1, step + 1 < block.end_step)
        else:
            offsets = softmax.load_offsets(pipelines.stats, step + 1, step + 1 < block.end_step, BLOCK_N)
        if X & 32:
            deltas = statistic(pipelines.stats, step + 1, 1, BLOCK_M).load(gl.SliceLayout(0, LAYOUT))
        elif not X & (4 | DM):
            deltas = softmax.load_deltas(pipelines.stats, step + 1, fixed, BLOCK_N)
        place = next_place(block, place)
        producer_commit(d_q_store, step)
        if not X & 65536:
            d_k, operand = own_mma_wait(0, deps=[pending_d_k, operand])
            consumer_release(queries, step)
    if X & 65536:
        d_k = own_mma_wait(0, deps=[pending_d_k])
        consumer_release(queries, block.end_step - 1, block.end_step > block.first_step)
    return (d_k,), d_v
