"""Keys of 128 + 64 columns, whose dK and dV take two thirds of the registers: little overlaps within a warpgroup.

Blocks of 64 keys would leave more room, but add to dQ twice as often, and L2 cannot keep up with that.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from rapt.kernels.gluon.packed_pairs import as_floats, paired, unpaired
from rapt.kernels.gluon.pipeline import SWIZZLED, buffer, hand_back, hand_over, wait_empty
from rapt.kernels.gluon.ptx import hidden_zero, scheduling_fence
from rapt.kernels.hopper.backward.mma import accumulator, left_side, no_sums, product, receive, share, stage
from rapt.kernels.hopper.backward.producer import Channels
from rapt.kernels.hopper.backward.softmax import (
    Sight,
    load_deltas,
    load_offsets,
    seen_scores,
    start_weight_gradients,
    weigh,
)
from rapt.kernels.hopper.backward.tile_scheduler import TOKENS, Block, next_place, opening_place
from rapt.kernels.hopper.common.scoring import Scoring
from rapt.runtime.gluon_compat import own_mma_wait, thread_barrier


@gluon.jit
def sweep(block: Block, sight: Sight, scoring: Scoring, channels: Channels, WINDOWED: gl.constexpr) -> gl.tuple:
    """For scores with no soft cap or dropout, whose weights are their own slopes. Only the rounded ones are kept."""
    keys, queries, outlet = channels.k, channels.q, channels.d_q
    KEYS: gl.constexpr = keys[0].buffers.shape[1]
    DTYPE: gl.constexpr = keys[0].buffers.dtype
    SCORES: gl.constexpr = accumulator(KEYS, TOKENS, gl.num_warps())
    shared = gl.allocate_shared_memory(DTYPE, [1, KEYS, TOKENS], SWIZZLED)
    d_k, d_k_rest, d_v = no_sums(keys[0], KEYS), no_sums(keys[1], KEYS), no_sums(channels.v, KEYS)
    place = opening_place(block)

    thread_barrier()
    # The fences keep ptxas from starting a phase early, for which there are no registers. Equal ones would be merged.
    for step in range(block.steps):
        fixed = hidden_zero(place.head)
        q, q_rest = receive(queries[0], step), buffer(queries[1], step)
        k, k_rest = keys[0].buffers.index(fixed), keys[1].buffers.index(fixed)
        pending_scores = warpgroup_mma(k_rest, q_rest.permute((1, 0)), product(k, q.permute((1, 0))), is_async=True)
        d_out = receive(channels.d_out, step)
        scores = seen_scores(own_mma_wait(0, deps=[pending_scores]), scoring, block, sight, place, WINDOWED)
        offsets = load_offsets(channels.stats, step, True, KEYS)
        weights = paired(weigh(scores, offsets, scoring, block, sight, place)[0], DTYPE)
        operand = left_side(unpaired(weights, DTYPE, SCORES), d_v)
        pending_d_v = warpgroup_mma(operand, d_out, d_v, is_async=True)

        scheduling_fence(step)
        deltas = load_deltas(channels.stats, step, fixed, KEYS)
        pending_d_weights = start_weight_gradients(channels.v.buffers.index(fixed), d_out, deltas, scoring)
        d_v, operand = own_mma_wait(1, deps=[pending_d_v, operand])
        scheduling_fence(place.head)
        d_weights = own_mma_wait(0, deps=[pending_d_weights])
        hand_back(channels.d_out, step, True)
        if DTYPE == gl.float16:
            weights |= fixed  # or ptxas copies them before the product, and spills
        d_scores = (as_floats(weights, DTYPE, SCORES) * d_weights).to(DTYPE)
        hand_back(channels.stats, step, True)
        left = share(shared.index(fixed), d_scores).permute((1, 0))

        # Each part of dQ is staged under that part of dK.
        operand, rest_operand = left_side(d_scores, d_k), left_side(d_scores, d_k_rest)
        pending_d_q = product(left, k)
        pending_d_k = warpgroup_mma(operand, q, d_k, is_async=True)
        wait_empty(outlet[0], step)
        stage(outlet[0], step, own_mma_wait(1, deps=[pending_d_q]))
        scheduling_fence(place.token)
        pending_d_q_rest = product(left, k_rest)
        pending_d_k_rest = warpgroup_mma(rest_operand, q_rest, d_k_rest, is_async=True)
        stage(outlet[1], step, own_mma_wait(1, deps=[pending_d_q_rest]))
        place = next_place(block, place)
        hand_over(outlet[0], step)
        d_k, d_k_rest, operand = own_mma_wait(0, deps=[pending_d_k, pending_d_k_rest, operand])
        hand_back(queries[0], step, True)
    return (d_k, d_k_rest), d_v
