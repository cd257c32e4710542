"""The backward kernel's two warpgroups. Scores are transposed, keys by tokens, so dK and dV stay in registers."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from rapt.kernels.common.arguments import Reach
from rapt.kernels.common.dropout import column_codes, kept, row_codes
from rapt.kernels.common.mask import end_token, first_token
from rapt.kernels.common.softmax import fma
from rapt.kernels.hopper.backward.sums import register_order
from rapt.kernels.hopper.backward.transfer import Channels
from rapt.kernels.hopper.backward.work import TOKENS, Block
from rapt.kernels.hopper.boxes import clear_rows_outside
from rapt.kernels.hopper.channel import SWIZZLED, Channel, buffer, hand_back, publish, statistic, wait_empty, wait_full
from rapt.kernels.hopper.compat import thread_barrier
from rapt.kernels.hopper.scoring import Scoring, cap
from rapt.kernels.hopper.steering import scheduling_fence


@gluon.constexpr_function
def _accumulator(rows: int, columns: int) -> gl.NVMMADistributedLayout:
    """The two warpgroups share 128 rows, or the columns of 64."""
    if rows == 128:
        return gl.NVMMADistributedLayout([3, 0], [8, 1], [16, columns, 16])
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns // 2, 16])


@gluon.jit
def _product(left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor) -> Any:
    ROWS: gl.constexpr = left.shape[0]
    COLUMNS: gl.constexpr = right.shape[1]
    unused = gl.zeros([ROWS, COLUMNS], gl.float32, _accumulator(ROWS, COLUMNS))
    return warpgroup_mma(left, right, unused, use_acc=False, is_async=True)


@gluon.jit
def _receive(channel: Channel, count: gl.tensor, rows: gl.tensor, exists: gl.tensor, RAGGED: gl.constexpr) -> Any:
    """A buffer of which `rows` are the request's. Where a request ends with its axis, TMA has cleared the others."""
    wait_full(channel, count, exists)
    if RAGGED:
        if exists & (rows < channel.buffers.shape[1]):
            clear_rows_outside(channel, count, 0, rows)
    return buffer(channel, count)


@gluon.jit
def consume(
    block: Block, band: Reach, scoring: Scoring, channels: Channels, WINDOWED: gl.constexpr, RAGGED: gl.constexpr
) -> gl.tuple:
    """Returns dK and dV, unscaled. Each elementwise phase runs under the product that was issued before it."""
    KEYS: gl.constexpr = channels.k.buffers.shape[1]
    DIM: gl.constexpr = channels.k.buffers.shape[2]
    DTYPE: gl.constexpr = channels.k.buffers.dtype
    SUMS: gl.constexpr = _accumulator(KEYS, DIM)
    COLUMN: gl.constexpr = gl.SliceLayout(0, _accumulator(KEYS, TOKENS))
    # Where the warpgroups share the columns, each needs the other's scores, and takes them from shared memory.
    IN_REGISTERS: gl.constexpr = KEYS == 128
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    shared = gl.allocate_shared_memory(DTYPE, [1 if IN_REGISTERS else 2, KEYS, TOKENS], SWIZZLED)
    sequence = block.sequence
    inner_first = first_token(block.key + KEYS - 1, sequence, band)
    inner_end = end_token(block.key, sequence, band)
    d_k, d_v = gl.zeros([KEYS, DIM], gl.float32, SUMS), gl.zeros([KEYS, DIM], gl.float32, SUMS)
    token, head, zero = (block.end_tile - 1) * TOKENS, block.first_head, gl.to_tensor(0)

    keys = _receive(channels.k, zero, sequence.kv_len - block.key, True, RAGGED)
    q = _receive(channels.q, zero, sequence.q_len - token, block.steps > 0, RAGGED)
    pending_scores = _product(keys, q.permute((1, 0)))
    _receive(channels.v, zero, sequence.kv_len - block.key, True, RAGGED)
    scores = warpgroup_mma_wait(0, deps=[pending_scores])
    thread_barrier()
    for step in range(block.steps):
        # Zero, unknown to the compiler, which would keep every descriptor of a fixed buffer in registers, and spill.
        fixed = head >> 31
        k, v, shared_d_scores = channels.k.buffers.index(fixed), channels.v.buffers.index(fixed), shared.index(fixed)
        d_out = _receive(channels.d_out, step, sequence.q_len - token, True, RAGGED)
        pending_d_weights = _product(v, d_out.permute((1, 0)))
        wait_full(channels.stats, step)
        scores = cap(scores, scoring)
        exponents = fma(scores, scoring.unit.exact, statistic(channels.stats, step, 0).load(COLUMN)[None, :])
        # Rounding in huge scores, and the zeros that stand for keys past the end, can exceed the LSE.
        exponents = gl.minimum(exponents, 0.0)
        if (token < inner_first) | (WINDOWED and token + TOKENS > inner_end):
            exponents = _mask(exponents, block, band, token, WINDOWED)
        weights, slopes = _weigh(exponents, scores, scoring, block, token, head)
        if IN_REGISTERS:
            weights = gl.convert_layout(weights.to(DTYPE), OPERAND)
            pending_d_v = warpgroup_mma(weights, d_out, d_v, is_async=True)
        else:
            pending_d_v = warpgroup_mma(_share(shared.index(fixed + 1), weights.to(DTYPE)), d_out, d_v, is_async=True)

        d_weights = warpgroup_mma_wait(1, deps=[pending_d_weights])
        deltas = statistic(channels.stats, step, 1).load(COLUMN)[None, :]
        if scoring.dropout.seed is not None:
            d_weights = gl.where(slopes > 0, d_weights * scoring.dropout.gain, 0.0)
            slopes = gl.abs(slopes)
        d_scores = (slopes * (d_weights - deltas)).to(DTYPE)
        if IN_REGISTERS:
            operand = gl.convert_layout(d_scores, OPERAND)
            pending_d_k = warpgroup_mma(operand, buffer(channels.q, step), d_k, is_async=True)
            _share(shared_d_scores, d_scores)
            d_v, weights = warpgroup_mma_wait(1, deps=[pending_d_v, weights])
        else:
            operand = _share(shared_d_scores, d_scores)
            pending_d_k = warpgroup_mma(operand, buffer(channels.q, step), d_k, is_async=True)
            d_v = warpgroup_mma_wait(1, deps=[pending_d_v])
        pending_d_q = _product(shared_d_scores.permute((1, 0)), k)
        hand_back(channels.stats, step, True)
        hand_back(channels.d_out, step, True)
        if IN_REGISTERS:
            d_k, operand = warpgroup_mma_wait(1, deps=[pending_d_k, operand])
        else:
            d_k = warpgroup_mma_wait(1, deps=[pending_d_k])
        hand_back(channels.q, step, True)

        last_head = head == block.first_head + block.heads - 1
        token, head = gl.where(last_head, token - TOKENS, token), gl.where(last_head, block.first_head, head + 1)
        # After the last step, these scores come from a stale buffer and are dropped.
        following = _receive(channels.q, step + 1, sequence.q_len - token, step + 1 < block.steps, RAGGED)
        pending_scores = _product(k, following.permute((1, 0)))
        wait_empty(channels.d_q, step)
        staging = buffer(channels.d_q, step)
        staging.store(register_order(warpgroup_mma_wait(1, deps=[pending_d_q])).reshape(staging.shape))
        fence_async_shared()
        thread_barrier()
        publish(channels.d_q, step)
        scheduling_fence(step)
        scores = warpgroup_mma_wait(0, deps=[pending_scores])
    return d_k, d_v


@gluon.jit
def _share(target: gl.shared_memory_descriptor, values: gl.tensor) -> gl.shared_memory_descriptor:
    target.store(values)
    fence_async_shared()
    thread_barrier()
    return target


@gluon.jit
def _mask(exponents: gl.tensor, block: Block, band: Reach, token: gl.tensor, WINDOWED: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = exponents.type.layout
    key = block.key + gl.arange(0, exponents.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, TOKENS, gl.SliceLayout(0, LAYOUT))[None, :]
    # Bits 1 and 2 of a column come from the lane. Without them it is an immediate, and takes no register.
    column, origin = column & ~6, token + (column & 6)
    seen = column >= first_token(key, block.sequence, band) - origin
    if WINDOWED:
        seen = seen & (column < end_token(key, block.sequence, band) - origin)
    return gl.where(seen, exponents, float("-inf"))


@gluon.jit
def _weigh(
    exponents: gl.tensor, scores: gl.tensor, scoring: Scoring, block: Block, token: gl.tensor, head: gl.tensor
) -> gl.tuple:
    """The weights that met V, and each weight's slope against its product, negated where it was dropped."""
    LAYOUT: gl.constexpr = exponents.type.layout
    weights = gl.exp2(exponents)
    slopes = weights if scoring.tanh_scale is None else weights * fma(-scores, scores, gl.to_tensor(1.0))
    if scoring.dropout.seed is not None:
        tokens = row_codes(
            scoring.dropout, block.request, head, token + gl.arange(0, TOKENS, gl.SliceLayout(0, LAYOUT))
        )
        key = block.key + gl.arange(0, exponents.shape[0], gl.SliceLayout(1, LAYOUT))
        keep = kept(scoring.dropout, tokens[None, :], column_codes(scoring.dropout, block.request, key)[:, None])
        weights, slopes = gl.where(keep, weights, 0.0), gl.where(keep, slopes, -slopes)
    return weights, slopes
