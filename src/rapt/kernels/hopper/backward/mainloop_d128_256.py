"""Head dims 128 and 256, whose dK and dV take half of the registers: products overlap within a step."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from rapt.kernels.gluon.pipeline import SWIZZLED, hand_back, hand_over, wait_empty
from rapt.kernels.gluon.ptx import hidden_zero
from rapt.kernels.hopper.backward.mma import left_side, no_sums, product, receive, share, stage
from rapt.kernels.hopper.backward.producer import Channels
from rapt.kernels.hopper.backward.softmax import (
    Sight,
    load_deltas,
    load_offsets,
    score_gradients,
    seen_scores,
    start_weight_gradients,
    weigh,
)
from rapt.kernels.hopper.backward.tile_scheduler import TOKENS, Block, next_place, opening_place
from rapt.kernels.hopper.common.scoring import Scoring
from rapt.runtime.gluon_compat import own_mma_wait, thread_barrier


@gluon.jit
def sweep(block: Block, sight: Sight, scoring: Scoring, channels: Channels, WINDOWED: gl.constexpr) -> gl.tuple:
    keys, queries, outlet = channels.k[0], channels.q[0], channels.d_q[0]
    KEYS: gl.constexpr = keys.buffers.shape[1]
    DTYPE: gl.constexpr = keys.buffers.dtype
    # Where the warpgroups share the columns, each needs the other's scores, and takes them from shared memory.
    IN_REGISTERS: gl.constexpr = KEYS == 128
    shared = gl.allocate_shared_memory(DTYPE, [1 if IN_REGISTERS else 2, KEYS, TOKENS], SWIZZLED)
    d_k, d_v = no_sums(keys, KEYS), no_sums(channels.v, KEYS)
    place, zero = opening_place(block), gl.to_tensor(0)

    offsets = load_offsets(channels.stats, zero, block.steps > 0, KEYS)
    deltas = load_deltas(channels.stats, zero, hidden_zero(place.head), KEYS)
    thread_barrier()
    for step in range(block.steps):
        fixed = hidden_zero(place.head)
        q = receive(queries, step)
        pending_scores = product(keys.buffers.index(fixed), q.permute((1, 0)))
        d_out = receive(channels.d_out, step)
        pending_d_weights = start_weight_gradients(channels.v.buffers.index(fixed), d_out, deltas, scoring)

        scores = own_mma_wait(1, deps=[pending_scores])
        scores = seen_scores(scores, scoring, block, sight, place, WINDOWED)
        weights, slopes = weigh(scores, offsets, scoring, block, sight, place)
        if IN_REGISTERS:
            weights = left_side(weights.to(DTYPE), d_v)
            pending_d_v = warpgroup_mma(weights, d_out, d_v, is_async=True)
        else:
            left = share(shared.index(fixed + 1), weights.to(DTYPE))
            pending_d_v = warpgroup_mma(left, d_out, d_v, is_async=True)

        d_weights = own_mma_wait(1, deps=[pending_d_weights])
        d_scores = score_gradients(d_weights, slopes, scoring, channels.stats, step).to(DTYPE)
        left = share(shared.index(fixed), d_scores)
        k = keys.buffers.index(fixed)
        if IN_REGISTERS:
            pending_d_q = product(left.permute((1, 0)), k)
            d_v, weights = own_mma_wait(1, deps=[pending_d_v, weights])
            operand = left_side(d_scores, d_k)
            pending_d_k = warpgroup_mma(operand, q, d_k, is_async=True)
            hand_back(channels.d_out, step, True)
        else:
            # There is room for one tile of Q only, so its last use comes first.
            pending_d_k = warpgroup_mma(left, q, d_k, is_async=True)
            d_v = own_mma_wait(1, deps=[pending_d_v])
            hand_back(channels.d_out, step, True)
            pending_d_q = product(left.permute((1, 0)), k)
            d_k = own_mma_wait(1, deps=[pending_d_k])
            hand_back(queries, step, True)
        hand_back(channels.stats, step, True)
        wait_empty(outlet, step)
        stage(outlet, step, own_mma_wait(1 if IN_REGISTERS else 0, deps=[pending_d_q]))
        offsets = load_offsets(channels.stats, step + 1, step + 1 < block.steps, KEYS)
        deltas = load_deltas(channels.stats, step + 1, fixed, KEYS)
        place = next_place(block, place)
        hand_over(outlet, step)
        if IN_REGISTERS:
            d_k, operand = own_mma_wait(0, deps=[pending_d_k, operand])
            hand_back(queries, step, True)
    return (d_k,), d_v
