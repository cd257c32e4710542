"""Experiments."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_init

from rapt.kernels.common.softmax import fma
from rapt.kernels.gluon.packed_pairs import as_operand, paired, unpaired
from rapt.kernels.gluon.pipeline import SWIZZLED, consumer_release, consumer_wait, producer_acquire, producer_commit, buffer
from rapt.kernels.gluon.ptx import hidden_zero, scheduling_fence
from rapt.kernels.gluon.smem_views import columns_of, statistic, strip
from rapt.kernels.hopper.backward import softmax
from rapt.kernels.hopper.backward.mma import accumulator, left_side, no_sums, product, receive, share, stage
from rapt.kernels.hopper.backward.tile_scheduler import BLOCK_M, next_place, opening_place
from rapt.runtime.gluon_compat import own_mma_wait, thread_barrier

SPLIT, HK, HV, EARLY, DKHALF, DKFIRST, G, STAMP, SFIRST, NODEFER, DSPLIT = (gl.constexpr(1 << n) for n in (11, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25))


@gluon.jit
def stamp(out, step, N: gl.constexpr, X: gl.constexpr):
    if X & STAMP:
        ASM: gl.constexpr = ("{ .reg .pred p; .reg .u32 t, c, b; .reg .u64 a; mov.u32 c, %clock; sub.u32 t, $2, 95; setp.lt.u32 p, t, 3; "
            "mov.u32 b, %ctaid.x; setp.eq.and.u32 p, b, 0, p; mov.u32 b, %tid.x; shr.u32 b, b, 7; mad.lo.u32 t, t, 2, b; mad.lo.u32 t, t, 64, $3; cvt.u64.u32 a, t; add.u64 a, a, $1; @p st.global.u32 [a+64], c; mov.u32 $0, 0; }")
        gl.inline_asm_elementwise(ASM, "=r,l,r,r", [out, step, gl.to_tensor(4 * N)], gl.int32, False, 1)


@gluon.jit
def ones(fixed, DTYPE: gl.constexpr):
    HELD: gl.constexpr = gl.DotOperandLayout(0, accumulator(128, BLOCK_M, 8), 2)
    k = gl.arange(0, 16, gl.SliceLayout(0, HELD))[None, :] + (gl.arange(0, 128, gl.SliceLayout(1, HELD))[:, None] + 1) * fixed
    return gl.where(k < 3, 1.0, 0.0).to(DTYPE)


@gluon.jit
def row(pipelines, step, WHICH: gl.constexpr):
    return statistic(pipelines.stats, step, WHICH, BLOCK_M).load(gl.SliceLayout(0, accumulator(128, BLOCK_M, 8)))


@gluon.jit
def spread(deltas, fixed):
    return deltas[None, :] + (gl.arange(0, 128, gl.SliceLayout(1, accumulator(128, BLOCK_M, 8))) & fixed).to(gl.float32, bitcast=True)[:, None]


@gluon.jit
def halves(x):
    return gl.split(x.reshape([128, 2, 32]).permute([0, 2, 1]))


@gluon.jit
def operand_of(x, sums):
    return gl.convert_layout(x, gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True)


@gluon.jit
def waits(pipelines, step, store, is_last):
    producer_acquire(pipelines.d_q[0], store)
    if ~is_last:
        consumer_wait(pipelines.stats, step + 1)
        consumer_wait(pipelines.q[0], step + 1)
        consumer_wait(pipelines.d_out[0], step + 1)


@gluon.jit
def mainloop(block, sight, scoring, pipelines, out, WINDOWED: gl.constexpr, X: gl.constexpr):
    keys, queries, d_q_store = pipelines.k[0], pipelines.q[0], pipelines.d_q[0]
    DTYPE: gl.constexpr = keys.buffers.dtype
    LAYOUT: gl.constexpr = accumulator(128, BLOCK_M, 8)
    OFF: gl.constexpr = (X >> 12) & 3
    DEL: gl.constexpr = (X >> 14) & 3
    W: gl.constexpr = (X >> 23) & 3
    shared = gl.allocate_shared_memory(DTYPE, [1, 128, BLOCK_M], SWIZZLED)
    d_k, d_v = no_sums(keys, 128), no_sums(pipelines.v, 128)
    WIDE: gl.constexpr = d_k.type.layout
    place, first = opening_place(block), block.first_step
    if DEL == 3:
        one = ones(hidden_zero(place.head), DTYPE)
    if X & HV:
        held = columns_of(pipelines.v, hidden_zero(first), 0, 64).load(gl.DotOperandLayout(0, LAYOUT, 2))
    if X & HK:
        held = columns_of(keys, hidden_zero(first), 0, 64).load(gl.DotOperandLayout(0, LAYOUT, 2))
    offsets = softmax.load_offsets(pipelines.stats, first, first < block.end_step, 128)
    deltas = row(pipelines, first, 1)
    if W:
        consumer_wait(queries, first, first < block.end_step)
        consumer_wait(pipelines.d_out[0], first, first < block.end_step)
    pending_d_k = warpgroup_mma_init(d_k)
    pairs = paired(gl.zeros([128, BLOCK_M], gl.float32, LAYOUT), DTYPE)
    thread_barrier()
    for step in range(block.first_step, block.end_step):
        fixed, store, is_last = hidden_zero(place.head), step + block.lead, step + 1 == block.end_step
        stamp(out, step, 0, X)
        q = buffer(queries, step) if W else receive(queries, step)
        if DEL == 3:
            start = product(one, strip(queries, step, 0, 0, 16))
        if X & HK:
            pending_scores = product(held, columns_of(queries, step, 0, 64).permute((1, 0)))
            pending_scores = warpgroup_mma(strip(keys, fixed, 1, fixed, 128), columns_of(queries, step, 1, 64).permute((1, 0)), pending_scores, is_async=True)
        else:
            pending_scores = product(keys.buffers.index(fixed), q.permute((1, 0)))
        stamp(out, step, 1, X)
        if DEL == 1:
            deltas = row(pipelines, step, 1)
        if OFF == 1:
            offsets = row(pipelines, step, 0)
        d_k, pairs = own_mma_wait(2 if X & HK else 1, deps=[pending_d_k, pairs])
        stamp(out, step, 2, X)
        consumer_release(queries, step - 1, step > block.first_step)
        d_out = buffer(pipelines.d_out[0], step) if W else receive(pipelines.d_out[0], step)
        if DEL != 3:
            start = spread(deltas, fixed)
        if X & HV:
            pending_d_p = warpgroup_mma(held, columns_of(pipelines.d_out[0], step, 0, 64).permute((1, 0)), start, is_async=True)
            pending_d_p = warpgroup_mma(strip(pipelines.v, fixed, 1, fixed, 128), columns_of(pipelines.d_out[0], step, 1, 64).permute((1, 0)), pending_d_p, is_async=True)
        else:
            pending_d_p = warpgroup_mma(pipelines.v.buffers.index(fixed), d_out.permute((1, 0)), start, is_async=True)
        if OFF == 3:
            offsets = row(pipelines, step, 0)
        stamp(out, step, 3, X)
        if X & EARLY:
            thread_barrier()
        scores = own_mma_wait(2 if X & HV else 1, deps=[pending_scores])
        stamp(out, step, 4, X)
        scores = softmax.seen_scores(scores, (), scoring, block, sight, place, WINDOWED)
        exponents = fma(scores, scoring.unit.exact, offsets[None, :])
        if X & (1 << 26):
            slopes = softmax._weights(exponents)
            s0, s1 = halves(slopes)
            a, b = gl.split(s0.reshape([128, 2, 16]).permute([0, 2, 1]))
            p0, pb = operand_of(a.to(DTYPE), d_v), operand_of(b.to(DTYPE), d_v)
            pending_d_v = warpgroup_mma(p0, d_out.slice(0, 16, 0), d_v, is_async=True)
            pending_d_v = warpgroup_mma(pb, d_out.slice(16, 16, 0), pending_d_v, is_async=True)
            a, b = gl.split(s1.reshape([128, 2, 16]).permute([0, 2, 1]))
            p, pb = operand_of(a.to(DTYPE), d_v), operand_of(b.to(DTYPE), d_v)
            pending_d_v = warpgroup_mma(p, d_out.slice(32, 16, 0), pending_d_v, is_async=True)
            pending_d_v = warpgroup_mma(pb, d_out.slice(48, 16, 0), pending_d_v, is_async=True)
        elif X & DSPLIT:
            slopes = softmax._weights(exponents)
            s0, s1 = halves(slopes)
            p0 = operand_of(s0.to(DTYPE), d_v)
            pending_d_v = warpgroup_mma(p0, d_out.slice(0, 32, 0), d_v, is_async=True)
            p = operand_of(s1.to(DTYPE), d_v)
            pending_d_v = warpgroup_mma(p, d_out.slice(32, 32, 0), pending_d_v, is_async=True)
        elif X & SPLIT:
            x0, x1 = halves(exponents)
            s0 = softmax._weights(x0)
            p0 = operand_of(s0.to(DTYPE), d_v)
            pending_d_v = warpgroup_mma(p0, d_out.slice(0, 32, 0), d_v, is_async=True)
            s1 = softmax._weights(gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x1], gl.float32, False, 1))
            p = operand_of(s1.to(DTYPE), d_v)
            pending_d_v = warpgroup_mma(p, d_out.slice(32, 32, 0), pending_d_v, is_async=True)
            slopes = gl.convert_layout(gl.join(s0, s1).permute([0, 2, 1]).reshape([128, 64]), LAYOUT, assert_trivial=True)
        else:
            slopes = softmax._weights(exponents)
            p = left_side(slopes.to(DTYPE), d_v)
            pending_d_v = warpgroup_mma(p, d_out, d_v, is_async=True)
        stamp(out, step, 5, X)
        if W == 2:
            waits(pipelines, step, store, is_last)
        d_p = own_mma_wait(4 if X & (1 << 26) else 2 if X & SPLIT else 1, deps=[pending_d_p])
        stamp(out, step, 6, X)
        pairs = paired(slopes * d_p, DTYPE)
        d_scores = unpaired(pairs, DTYPE, LAYOUT)
        left, k = shared.index(fixed), keys.buffers.index(fixed)
        if X & DKFIRST:
            pending_d_k = warpgroup_mma(as_operand(pairs, DTYPE, WIDE), q, d_k, is_async=True)
        if not X & EARLY:
            thread_barrier()
        left.store(d_scores)
        if X & DKHALF:
            first_half, second_half = halves(d_scores)
            pending_d_k = warpgroup_mma(operand_of(first_half, d_k), q.slice(0, 32, 0), d_k, is_async=True)
        fence_async_shared()
        stamp(out, step, 7, X)
        thread_barrier()
        stamp(out, step, 8, X)
        pending_d_q = product(left.permute((1, 0)), k)
        stamp(out, step, 9, X)
        if W == 3:
            waits(pipelines, step, store, is_last)
        if X & SPLIT:
            d_v, p, p0 = own_mma_wait(2 if X & (DKHALF | DKFIRST) else 1, deps=[pending_d_v, p, p0])
        else:
            d_v, p = own_mma_wait(2 if X & (DKHALF | DKFIRST) else 1, deps=[pending_d_v, p])
        if X & DKHALF:
            pending_d_k = warpgroup_mma(operand_of(second_half, d_k), q.slice(32, 32, 0), pending_d_k, is_async=True)
        elif not X & DKFIRST:
            pending_d_k = warpgroup_mma(as_operand(pairs, DTYPE, WIDE), q, d_k, is_async=True)
        stamp(out, step, 10, X)
        consumer_release(pipelines.d_out[0], step)
        consumer_release(pipelines.stats, step)
        consumer_release(pipelines.v, step, is_last)
        if W == 1:
            waits(pipelines, step, store, is_last)
        elif W == 0:
            consumer_wait(pipelines.stats, step + 1, ~is_last)
        if DEL == 2:
            deltas = row(pipelines, step + 1, 1)
        if OFF == 2:
            offsets = row(pipelines, step + 1, 0)
        if W == 0:
            producer_acquire(d_q_store, store)
        d_q = own_mma_wait(0 if X & DKFIRST else 1, deps=[pending_d_q])
        stamp(out, step, 11, X)
        consumer_release(keys, step, is_last)
        stage(d_q_store, store, d_q)
        if DEL == 0:
            deltas = row(pipelines, step + 1, 1)
        if OFF == 0:
            offsets = row(pipelines, step + 1, 0)
        place = next_place(block, place)
        producer_commit(d_q_store, store)
    d_k, pairs = own_mma_wait(0, deps=[pending_d_k, pairs])
    consumer_release(queries, block.end_step - 1, block.end_step > block.first_step)
    return (d_k,), d_v


@gluon.jit
def _second_half(block, sight, scoring, pipelines, place, step, scores, offsets, d_v, WINDOWED: gl.constexpr):
    scores = softmax.seen_scores(scores, (), scoring, block, sight, place, WINDOWED)
    slopes = softmax._weights(fma(scores, scoring.unit.exact, offsets[None, :]))
    p = left_side(slopes.to(pipelines.v.buffers.dtype), d_v)
    return slopes, p, warpgroup_mma(p, receive(pipelines.d_out[0], step), d_v, is_async=True)


@gluon.jit
def rotated(block, sight, scoring, pipelines, out, WINDOWED: gl.constexpr, X: gl.constexpr):
    """dP | S+1 | dK | dQ | dV+1"""
    keys, queries, d_q_store = pipelines.k[0], pipelines.q[0], pipelines.d_q[0]
    DTYPE: gl.constexpr = keys.buffers.dtype
    shared = gl.allocate_shared_memory(DTYPE, [1, 128, BLOCK_M], SWIZZLED)
    d_k, d_v = no_sums(keys, 128), no_sums(pipelines.v, 128)
    place, first = opening_place(block), block.first_step
    if first < block.end_step:
        pending_scores = product(keys.buffers.index(hidden_zero(first)), receive(queries, first).permute((1, 0)))
        offsets = softmax.load_offsets(pipelines.stats, first, True, 128)
        slopes, p, pending_d_v = _second_half(block, sight, scoring, pipelines, place, first, own_mma_wait(0, deps=[pending_scores]), offsets, d_v, WINDOWED)
        d_v, p = own_mma_wait(0, deps=[pending_d_v, p])
        pending_d_v = warpgroup_mma_init(d_v)
        thread_barrier()
        for step in range(first, block.end_step - 1):
            fixed, store = hidden_zero(place.head), step + block.lead
            pending_d_p = warpgroup_mma(pipelines.v.buffers.index(fixed), buffer(pipelines.d_out[0], step).permute((1, 0)), spread(row(pipelines, step, 1), fixed), is_async=True)
            consumer_release(pipelines.stats, step)
            d_v = own_mma_wait(1, deps=[pending_d_v])
            pending_scores = product(keys.buffers.index(fixed), receive(queries, step + 1).permute((1, 0)))
            d_p = own_mma_wait(1, deps=[pending_d_p])
            consumer_release(pipelines.d_out[0], step)
            d_scores = (slopes * d_p).to(DTYPE)
            operand = left_side(d_scores, d_k)
            pending_d_k = warpgroup_mma(operand, buffer(queries, step), d_k, is_async=True)
            left = share(shared.index(fixed), d_scores)
            offsets = softmax.load_offsets(pipelines.stats, step + 1, True, 128)
            pending_d_q = product(left.permute((1, 0)), keys.buffers.index(fixed))
            scores, d_k, operand = own_mma_wait(1, deps=[pending_scores, pending_d_k, operand])
            consumer_release(queries, step)
            place = next_place(block, place)
            slopes, p, pending_d_v = _second_half(block, sight, scoring, pipelines, place, step + 1, scores, offsets, d_v, WINDOWED)
            producer_acquire(d_q_store, store)
            stage(d_q_store, store, own_mma_wait(1, deps=[pending_d_q]))
            producer_commit(d_q_store, store)
        last = block.end_step - 1
        zero = hidden_zero(place.head)
        pending_d_p2 = warpgroup_mma(pipelines.v.buffers.index(zero), buffer(pipelines.d_out[0], last).permute((1, 0)), spread(row(pipelines, last, 1), zero), is_async=True)
        consumer_release(pipelines.stats, last)
        d_v, d_p2 = own_mma_wait(0, deps=[pending_d_v, pending_d_p2])
        consumer_release(pipelines.d_out[0], last)
        consumer_release(pipelines.v, last)
        d_scores2 = (slopes * d_p2).to(DTYPE)
        pending_d_q2 = product(share(shared.index(zero), d_scores2).permute((1, 0)), keys.buffers.index(zero))
        operand2 = left_side(d_scores2, d_k)
        pending_d_k2 = warpgroup_mma(operand2, buffer(queries, last), d_k, is_async=True)
        producer_acquire(d_q_store, last + block.lead)
        d_q2 = own_mma_wait(1, deps=[pending_d_q2])
        consumer_release(keys, last)
        stage(d_q_store, last + block.lead, d_q2)
        producer_commit(d_q_store, last + block.lead)
        d_k, operand2 = own_mma_wait(0, deps=[pending_d_k2, operand2])
        consumer_release(queries, last)
    return (d_k,), d_v
