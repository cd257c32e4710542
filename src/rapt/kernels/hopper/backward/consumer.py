"""The backward kernel's two warpgroups. Scores are transposed, keys by tokens, so dK and dV stay in registers."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from rapt.kernels.common.arguments import Reach
from rapt.kernels.common.dropout import column_codes, kept, row_codes
from rapt.kernels.common.mask import Sequence, end_token, first_token
from rapt.kernels.common.softmax import fma
from rapt.kernels.hopper.backward.sums import register_order, top_row
from rapt.kernels.hopper.backward.transfer import Channels
from rapt.kernels.hopper.backward.work import TOKENS, Block
from rapt.kernels.hopper.channel import (
    SWIZZLED,
    Channel,
    buffer,
    hand_back,
    hand_over,
    statistic,
    wait_empty,
    wait_full,
)
from rapt.kernels.hopper.compat import own_mma_wait, thread_barrier
from rapt.kernels.hopper.scoring import Scoring, cap
from rapt.kernels.hopper.steering import hidden_zero


@gluon.constexpr_function
def _accumulator(rows: int, columns: int) -> gl.NVMMADistributedLayout:
    """The two warpgroups share 128 rows, or the columns of 64."""
    if rows == 128:
        return gl.NVMMADistributedLayout([3, 0], [8, 1], [16, columns, 16])
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns // 2, 16])


@gluon.jit
def _product(left: gl.shared_memory_descriptor | gl.tensor, right: gl.shared_memory_descriptor) -> Any:
    ROWS: gl.constexpr = left.shape[0]
    COLUMNS: gl.constexpr = right.shape[1]
    unused = gl.zeros([ROWS, COLUMNS], gl.float32, _accumulator(ROWS, COLUMNS))
    return warpgroup_mma(left, right, unused, use_acc=False, is_async=True)


@gluon.jit
def _receive(channel: Channel, count: gl.tensor) -> gl.shared_memory_descriptor:
    wait_full(channel, count)
    return buffer(channel, count)


@gluon.jit
def consume(block: Block, band: Reach, scoring: Scoring, channels: Channels, WINDOWED: gl.constexpr) -> gl.tuple:
    """Returns dK and dV, unscaled.

    A product with both operands in shared memory takes all its bandwidth, and loads and stores wait. So those three
    run over arithmetic, and loads and stores go under the two products that take an operand from registers.
    """
    KEYS: gl.constexpr = channels.k.buffers.shape[1]
    K_WIDTH: gl.constexpr = channels.k.buffers.shape[2]
    V_WIDTH: gl.constexpr = channels.v.buffers.shape[2]
    DTYPE: gl.constexpr = channels.k.buffers.dtype
    SUMS: gl.constexpr = _accumulator(KEYS, K_WIDTH)
    # Where the warpgroups share the columns, each needs the other's scores, and takes them from shared memory.
    IN_REGISTERS: gl.constexpr = KEYS == 128
    # Narrow heads leave registers for K and V, so the first products leave shared memory free for loads and stores.
    NARROW: gl.constexpr = K_WIDTH == 64
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    shared = gl.allocate_shared_memory(DTYPE, [1 if IN_REGISTERS else 2, KEYS, TOKENS], SWIZZLED)
    sequence = block.sequence
    top_key = top_row(block.key, sequence.kv_len, KEYS)
    inner_first = first_token(top_key + KEYS - 1, sequence, band)
    inner_end = end_token(block.key, sequence, band)
    d_k = gl.zeros([KEYS, K_WIDTH], gl.float32, SUMS)
    d_v = gl.zeros([KEYS, V_WIDTH], gl.float32, _accumulator(KEYS, V_WIDTH))
    token, head, zero = (block.end_tile - 1) * TOKENS, block.first_head, gl.to_tensor(0)

    wait_full(channels.k, zero)
    wait_full(channels.v, zero)
    if NARROW:
        HELD: gl.constexpr = gl.DotOperandLayout(0, _accumulator(KEYS, TOKENS), 2)
        held_k, held_v = buffer(channels.k, zero).load(HELD), buffer(channels.v, zero).load(HELD)
    else:
        offsets, deltas = _statistics(channels, zero, block.steps > 0, hidden_zero(head))
    thread_barrier()
    for step in range(block.steps):
        fixed = hidden_zero(head)
        q = _receive(channels.q, step)
        pending_scores = _product(held_k if NARROW else channels.k.buffers.index(fixed), q.permute((1, 0)))
        if NARROW:
            offsets, deltas = _statistics(channels, step, True, fixed)
        d_out = _receive(channels.d_out, step)
        v = held_v if NARROW else channels.v.buffers.index(fixed)
        if scoring.dropout.seed is None:
            pending_d_weights = warpgroup_mma(v, d_out.permute((1, 0)), deltas, is_async=True)
        else:
            pending_d_weights = _product(v, d_out.permute((1, 0)))

        scores = own_mma_wait(1, deps=[pending_scores])
        scores = cap(scores, scoring)
        top_token = top_row(token, sequence.q_len, TOKENS)
        if (token < inner_first) | (WINDOWED and top_token + TOKENS > inner_end):
            scores = _mask(scores, top_key + fixed, sequence, band, top_token, WINDOWED)
        weights, slopes = _weigh(scores, offsets, scoring, block.request, head, top_token, top_key)
        if IN_REGISTERS:
            weights = gl.convert_layout(weights.to(DTYPE), OPERAND)
            pending_d_v = warpgroup_mma(weights, d_out, d_v, is_async=True)
        else:
            left = _share(shared.index(fixed + 1), weights.to(DTYPE))
            pending_d_v = warpgroup_mma(left, d_out, d_v, is_async=True)

        d_weights = own_mma_wait(1, deps=[pending_d_weights])
        if scoring.dropout.seed is not None:
            d_weights = gl.where(slopes > 0, d_weights * scoring.dropout.gain, 0.0)
            d_weights += statistic(channels.stats, step, 1).load(offsets.type.layout)[None, :]
            slopes = gl.abs(slopes)
        d_scores = (slopes * d_weights).to(DTYPE)
        left = _share(shared.index(fixed), d_scores)
        k = channels.k.buffers.index(fixed)
        if IN_REGISTERS:
            pending_d_q = _product(left.permute((1, 0)), k)
            d_v, weights = own_mma_wait(1, deps=[pending_d_v, weights])
            operand = gl.convert_layout(d_scores, OPERAND)
            pending_d_k = warpgroup_mma(operand, q, d_k, is_async=True)
            hand_back(channels.d_out, step, True)
        else:
            # There is room for one tile of Q only, so its last use comes first.
            pending_d_k = warpgroup_mma(left, q, d_k, is_async=True)
            d_v = own_mma_wait(1, deps=[pending_d_v])
            hand_back(channels.d_out, step, True)
            pending_d_q = _product(left.permute((1, 0)), k)
            d_k = own_mma_wait(1, deps=[pending_d_k])
            hand_back(channels.q, step, True)
        hand_back(channels.stats, step, True)
        wait_empty(channels.d_q, step)
        d_q = own_mma_wait(1 if IN_REGISTERS else 0, deps=[pending_d_q])
        staging = buffer(channels.d_q, step)
        staging.store(register_order(d_q).reshape(staging.shape))
        if not NARROW:
            offsets, deltas = _statistics(channels, step + 1, step + 1 < block.steps, fixed)
        last_head = head == block.first_head + block.heads - 1
        token, head = gl.where(last_head, token - TOKENS, token), gl.where(last_head, block.first_head, head + 1)
        fence_async_shared()
        hand_over(channels.d_q, step)
        if IN_REGISTERS:
            d_k, operand = own_mma_wait(0, deps=[pending_d_k, operand])
            hand_back(channels.q, step, True)
    return d_k, d_v


@gluon.jit
def _statistics(channels: Channels, step: gl.tensor, exists: gl.tensor, fixed: gl.tensor) -> gl.tuple:
    """A step's negated base-2 LSEs, and its negated deltas as the start of the weights' gradient."""
    KEYS: gl.constexpr = channels.k.buffers.shape[1]
    LAYOUT: gl.constexpr = _accumulator(KEYS, TOKENS)
    wait_full(channels.stats, step, exists)
    offsets = statistic(channels.stats, step, 0).load(gl.SliceLayout(0, LAYOUT))
    deltas = statistic(channels.stats, step, 1).load(gl.SliceLayout(0, LAYOUT))
    # Zeros that seem to differ by row: ptxas serialises every product if it has to copy one register into two.
    zeros = (gl.arange(0, KEYS, gl.SliceLayout(1, LAYOUT)) & fixed).to(gl.float32, bitcast=True)
    return offsets, deltas[None, :] + zeros[:, None]


@gluon.jit
def _share(target: gl.shared_memory_descriptor, values: gl.tensor) -> gl.shared_memory_descriptor:
    thread_barrier()  # the other warpgroup's products have read what the target held
    target.store(values)
    fence_async_shared()
    thread_barrier()
    return target


@gluon.jit
def _mask(
    scores: gl.tensor,
    first_key: gl.tensor,
    sequence: Sequence,
    band: Reach,
    token: gl.tensor,
    WINDOWED: gl.constexpr,
) -> gl.tensor:
    LAYOUT: gl.constexpr = scores.type.layout
    key = first_key + gl.arange(0, scores.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, TOKENS, gl.SliceLayout(0, LAYOUT))[None, :]
    # Bits 1 and 2 of a column come from the lane. Without them it is an immediate, and takes no register.
    column, origin = column & ~6, token + (column & 6)
    seen = column >= first_token(key, sequence, band) - origin
    if WINDOWED:
        seen = seen & (column < end_token(key, sequence, band) - origin)
    return gl.where(seen, scores, float("-inf"))


@gluon.jit
def _weigh(
    scores: gl.tensor,
    offsets: gl.tensor,
    scoring: Scoring,
    request: gl.tensor,
    head: gl.tensor,
    token: gl.tensor,
    first_key: gl.tensor,
) -> gl.tuple:
    """The weights that met V, and each weight's slope against its product, negated where it was dropped."""
    LAYOUT: gl.constexpr = scores.type.layout
    # Rounding in huge scores, and the zeros above a partial block of keys, can exceed the LSE.
    weights = gl.exp2(fma(scores, scoring.unit.exact, offsets[None, :]))
    weights = gl.inline_asm_elementwise("cvt.sat.f32.f32 $0, $1;", "=f,f", [weights], gl.float32, True, 1)
    slopes = weights
    if scoring.tanh_scale is not None:
        # weight * (1 - tanh²), saturated so that a masked score's is 0. Not pure, or LLVM would put it off until its
        # use, and keep both factors in registers.
        SLOPE: gl.constexpr = "{ .reg .f32 t; neg.f32 t, $1; fma.rn.sat.f32 t, t, $1, 1.0; mul.rn.f32 $0, t, $2; }"
        slopes = gl.inline_asm_elementwise(SLOPE, "=f,f,f", [scores, weights], gl.float32, False, 1)
    if scoring.dropout.seed is not None:
        tokens = row_codes(scoring.dropout, request, head, token + gl.arange(0, TOKENS, gl.SliceLayout(0, LAYOUT)))
        key = first_key + gl.arange(0, scores.shape[0], gl.SliceLayout(1, LAYOUT))
        keep = kept(scoring.dropout, tokens[None, :], column_codes(scoring.dropout, request, key)[:, None])
        weights, slopes = gl.where(keep, weights, 0.0), gl.where(keep, slopes, -slopes)
    return weights, slopes
