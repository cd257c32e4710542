"""The warpgroup that gathers each block of rows, and computes its P and dS."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from rapt.kernels.common.softmax import fma
from rapt.kernels.common.sparse_gradients import Derivatives, exact_delta
from rapt.kernels.common.sparse_rows import SparseParams, is_row, row_starts
from rapt.kernels.gluon.pipeline import buffer, consumer_wait, producer_acquire, producer_commit
from rapt.kernels.gluon.ptx import pinned
from rapt.kernels.hopper.backward.mma import accumulator, product
from rapt.kernels.hopper.common.scoring import Scoring, cap
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, BLOCK_N
from rapt.kernels.hopper.sparse_backward.buffers import Buffers, TokenTile, block_indices, gain_of, tile_heads
from rapt.kernels.hopper.sparse_backward.gather import copy_rows, lines, prefetch_rows, wait_for_copies
from rapt.kernels.passes.sparse_sums import power_of_2
from rapt.runtime.gluon_compat import own_mma_wait, thread_barrier


_COPIED_ROW = gl.constexpr(gl.SliceLayout(1, lines(4)))


@gluon.jit
def softmax(
    args: SparseParams,
    d: Derivatives,
    scoring: Scoring,
    scale: gl.tensor,
    tile: TokenTile,
    buffers: Buffers,
    PAGE_SIZE: gl.constexpr,
    X: gl.constexpr,
) -> None:
    blocks = gl.cdiv(tile.length, BLOCK_N)
    for block in range(blocks):
        index, following = block_indices(args, tile, block, _COPIED_ROW), block_indices(args, tile, block + 1, _COPIED_ROW)
        starts, real = row_starts(args.pool, index, PAGE_SIZE), is_row(args.pool, index)
        producer_acquire(buffers.keys[0], block)
        copy_rows(buffers.keys, starts, real)
        buffers.are_rows.store(real.to(gl.int32))
        if X.PREFETCH:
            # The one buffer is free only when it is already needed.
            prefetch_rows(row_starts(args.pool, following, PAGE_SIZE), is_row(args.pool, following))
        wait_for_copies()
        consumer_wait(buffers.q[0], gl.to_tensor(0))
        if blocks == 1:
            _refine_delta(args, d, scoring, tile, buffers)
        _commit_block(scoring, scale, buffers, block)


@gluon.jit
def _statistic(buffers: Buffers, INDEX: gl.constexpr) -> gl.tensor:
    return buffers.stats.index(INDEX).load(gl.SliceLayout(1, accumulator(BLOCK_M, BLOCK_N, gl.num_warps())))


@gluon.jit
def _weigh(scoring: Scoring, buffers: Buffers) -> gl.tuple:
    """The capped scores, P and dP."""
    keys, only_stage = buffers.keys, pinned(0)  # as `hidden_zero`, which the compiler would see through here
    values = keys[0].buffers.index(only_stage).permute((1, 0))
    pending_scores = product(buffers.q[0].buffers.index(only_stage), values)  # S = Q K^T
    if len(keys) > 1:
        rest = keys[1].buffers.index(only_stage).permute((1, 0))
        pending_scores = warpgroup_mma(buffers.q[1].buffers.index(only_stage), rest, pending_scores, is_async=True)
    pending_d_p = product(buffers.d_out.buffers.index(only_stage), values)  # dP = dO V^T
    offsets = _statistic(buffers, 0)
    scores = cap(own_mma_wait(1, deps=[pending_scores]), scoring)
    # The rounding error of a huge LSE could overflow the weight.
    p = gl.exp2(gl.minimum(fma(scores, gl.cast(scoring.unit.exact, gl.float32), offsets[:, None]), 0.0))
    return scores, p, own_mma_wait(0, deps=[pending_d_p])


@gluon.jit
def _refine_delta(args: SparseParams, d: Derivatives, scoring: Scoring, tile: TokenTile, buffers: Buffers) -> None:
    """For a list of one block."""
    _, p, d_p = _weigh(scoring, buffers)
    offsets = _statistic(buffers, 0)
    ROW: gl.constexpr = offsets.type.layout
    heads = tile_heads(args, tile, ROW)
    buffers.stats.index(1).store(exact_delta(d, heads, offsets == float("-inf"), p, d_p))
    thread_barrier()


@gluon.jit
def _commit_block(scoring: Scoring, scale: gl.tensor, buffers: Buffers, block: gl.tensor) -> None:
    DTYPE: gl.constexpr = buffers.p.buffers.dtype
    scores, p, d_p = _weigh(scoring, buffers)
    p *= power_of_2(gain_of(scale))
    d_scores = p * ((d_p - _statistic(buffers, 1)[:, None]) * scale)
    if scoring.tanh_scale is not None:
        d_scores *= 1 - scores * scores
    are_rows = buffers.are_rows.load(gl.SliceLayout(0, p.type.layout))
    p, d_scores = p.to(DTYPE), gl.where(are_rows[None, :] != 0, d_scores, 0.0).to(DTYPE)
    producer_acquire(buffers.p, block)
    buffer(buffers.p, block).store(p)
    buffer(buffers.d_scores, block).store(d_scores)
    fence_async_shared()
    thread_barrier()
    producer_commit(buffers.p, block)
