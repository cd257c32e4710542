"""Head dim 64, whose products are too short to cover a warpgroup's own arithmetic.

So the two warpgroups take 64 keys each, and take turns at the exponentials while the other's products run. Only dQ
needs the scores of both. A third warpgroup computes that, and the two never wait for each other's stores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from rapt.kernels.gluon.pipeline import (
    Channel,
    hand_back,
    pass_turn,
    publish,
    release,
    take_turn,
    wait_empty,
    wait_full,
)
from rapt.kernels.gluon.ptx import hidden_zero
from rapt.kernels.gluon.smem_views import strip
from rapt.kernels.hopper.backward.mma import accumulator, left_side, no_sums, product, receive, stage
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

OWN_KEYS = gl.constexpr(64)


@gluon.jit
def own_keys(channel: Channel, count: gl.tensor, WARPGROUP: gl.constexpr) -> gl.shared_memory_descriptor:
    return strip(channel, count, 0, WARPGROUP, OWN_KEYS)


@gluon.jit
def sweep(
    block: Block,
    sight: Sight,
    scoring: Scoring,
    channels: Channels,
    for_queries: Channel,
    WARPGROUP: gl.constexpr,
    WINDOWED: gl.constexpr,
) -> gl.tuple:
    keys, queries = channels.k[0], channels.q[0]
    DTYPE: gl.constexpr = keys.buffers.dtype
    HELD: gl.constexpr = gl.DotOperandLayout(0, accumulator(OWN_KEYS, TOKENS, gl.num_warps()), 2)
    d_k, d_v = no_sums(keys, OWN_KEYS), no_sums(channels.v, OWN_KEYS)
    place, zero = opening_place(block), gl.to_tensor(0)
    # With K and V in registers, their products leave shared memory free for loads and stores.
    k, v = own_keys(keys, zero, WARPGROUP).load(HELD), own_keys(channels.v, zero, WARPGROUP).load(HELD)

    if WARPGROUP == 1:
        pass_turn(WARPGROUP)
    thread_barrier()
    for step in range(block.steps):
        q = receive(queries, step)
        pending_scores = product(k, q.permute((1, 0)))
        offsets = load_offsets(channels.stats, step, True, OWN_KEYS)
        deltas = load_deltas(channels.stats, step, hidden_zero(place.head), OWN_KEYS)
        d_out = receive(channels.d_out, step)
        pending_d_weights = start_weight_gradients(v, d_out, deltas, scoring)

        take_turn(WARPGROUP)
        scores = seen_scores(own_mma_wait(1, deps=[pending_scores]), scoring, block, sight, place, WINDOWED)
        weights, slopes = weigh(scores, offsets, scoring, block, sight, place)
        weights = left_side(weights.to(DTYPE), d_v)
        pending_d_v = warpgroup_mma(weights, d_out, d_v, is_async=True)
        pass_turn(WARPGROUP)

        d_weights = own_mma_wait(1, deps=[pending_d_weights])
        d_scores = score_gradients(d_weights, slopes, scoring, channels.stats, step).to(DTYPE)
        hand_back(channels.stats, step, True)
        operand = left_side(d_scores, d_k)
        pending_d_k = warpgroup_mma(operand, q, d_k, is_async=True)
        wait_empty(for_queries, step)
        own_keys(for_queries, step, WARPGROUP).store(d_scores)
        thread_barrier()
        publish(for_queries, step)
        place = next_place(block, place)
        d_v, d_k, weights, operand = own_mma_wait(0, deps=[pending_d_v, pending_d_k, weights, operand])
        hand_back(channels.d_out, step, True)
        hand_back(queries, step, True)
    return (d_k,), d_v


@gluon.jit
def multiply_for_queries(block: Block, channels: Channels, for_queries: Channel) -> None:
    keys, outlet = channels.k[0], channels.d_q[0]
    wait_full(keys, gl.to_tensor(0))
    for step in range(block.steps):
        d_scores = receive(for_queries, step)
        fence_async_shared()  # here, since it would stall the writers, which have no time to spare
        pending_d_q = product(d_scores.permute((1, 0)), keys.buffers.index(hidden_zero(block.first_head + step)))
        wait_empty(outlet, step)
        stage(outlet, step, own_mma_wait(0, deps=[pending_d_q]))
        thread_barrier()
        publish(outlet, step)
        release(for_queries, step)
