"""Head dim 64, whose products are too short to cover a step's own arithmetic: they overlap across steps.

A step finds its scores done. It weighs them over the last step's dQ, and ends with the next step's scores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from rapt.kernels.hopper.backward.products import (
    accumulator,
    left_side,
    no_sums,
    product,
    receive,
    stage,
)
from rapt.kernels.hopper.backward.transfer import Channels
from rapt.kernels.hopper.backward.weights import (
    Sight,
    load_deltas,
    load_offsets,
    score_gradients,
    seen_scores,
    start_weight_gradients,
    weigh,
)
from rapt.kernels.hopper.backward.work import TOKENS, Block, next_place, opening_place
from rapt.kernels.hopper.channel import SWIZZLED, buffer, hand_back, hand_over, wait_empty
from rapt.kernels.hopper.compat import own_mma_wait, thread_barrier
from rapt.kernels.hopper.scoring import Scoring
from rapt.kernels.hopper.steering import hidden_zero, scheduling_fence


@gluon.jit
def sweep(block: Block, sight: Sight, scoring: Scoring, channels: Channels, WINDOWED: gl.constexpr) -> gl.tuple:
    keys, queries, outlet = channels.k[0], channels.q[0], channels.d_q[0]
    KEYS: gl.constexpr = keys.buffers.shape[1]
    DTYPE: gl.constexpr = keys.buffers.dtype
    HELD: gl.constexpr = gl.DotOperandLayout(0, accumulator(KEYS, TOKENS), 2)
    shared = gl.allocate_shared_memory(DTYPE, [1, KEYS, TOKENS], SWIZZLED)
    d_k, d_v = no_sums(keys), no_sums(channels.v)
    place, zero = opening_place(block), gl.to_tensor(0)

    # With K and V in registers, their products leave shared memory free for loads and stores.
    k, v = buffer(keys, zero).load(HELD), buffer(channels.v, zero).load(HELD)
    pending_scores = product(k, receive(queries, zero, block.steps > 0).permute((1, 0)))
    offsets = load_offsets(channels.stats, zero, block.steps > 0, KEYS)
    deltas = load_deltas(channels.stats, zero, hidden_zero(place.head), KEYS)
    scores = own_mma_wait(0, deps=[pending_scores])
    for step in range(block.steps):
        fixed = hidden_zero(place.head)
        d_out = receive(channels.d_out, step)
        pending_d_weights = start_weight_gradients(v, d_out, deltas, scoring)
        thread_barrier()
        pending_d_q = product(shared.index(fixed).permute((1, 0)), keys.buffers.index(fixed))
        scores = seen_scores(scores, scoring, block, sight, place, WINDOWED)
        weights, slopes = weigh(scores, offsets, scoring, block, sight, place)
        weights = left_side(weights.to(DTYPE), d_v)
        pending_d_v = warpgroup_mma(weights, d_out, d_v, is_async=True)

        d_weights, d_q = own_mma_wait(1, deps=[pending_d_weights, pending_d_q])
        d_scores = score_gradients(d_weights, slopes, scoring, channels.stats, step).to(DTYPE)
        hand_back(channels.stats, step, True)
        operand = left_side(d_scores, d_k)
        pending_d_k = warpgroup_mma(operand, buffer(queries, step), d_k, is_async=True)
        more = step + 1 < block.steps
        pending_scores = product(k, receive(queries, step + 1, more).permute((1, 0)))

        # The first step has no dQ: the second stages over what it leaves.
        last = gl.maximum(step - 1, 0)
        wait_empty(outlet, last)
        thread_barrier()  # the other warpgroup's product has read the last scores' gradient
        shared.index(fixed).store(d_scores)
        stage(outlet, last, d_q)
        fence_async_shared()
        hand_over(outlet, last, step > 0)
        d_v, weights = own_mma_wait(2, deps=[pending_d_v, weights])
        hand_back(channels.d_out, step, True)
        offsets = load_offsets(channels.stats, step + 1, more, KEYS)
        deltas = load_deltas(channels.stats, step + 1, fixed, KEYS)
        place = next_place(block, place)
        scheduling_fence(step)
        d_k, scores, operand = own_mma_wait(0, deps=[pending_d_k, pending_scores, operand])
        hand_back(queries, step, True)

    thread_barrier()
    if block.steps > 0:
        pending_d_q = product(shared.index(0).permute((1, 0)), keys.buffers.index(0))
        wait_empty(outlet, block.steps - 1)
        stage(outlet, block.steps - 1, own_mma_wait(0, deps=[pending_d_q]))
        fence_async_shared()
        hand_over(outlet, block.steps - 1)
    return (d_k,), d_v
