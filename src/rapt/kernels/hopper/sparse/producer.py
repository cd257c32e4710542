"""The producer's loop over a worker's stretch. It copies Q, and copies or dequantises K."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import locate
from rapt.kernels.common.sparse_rows import SparseParams, head_rows, row_starts
from rapt.kernels.common.sparse_scheduler import Shares, Stretch
from rapt.kernels.gluon.ptx import from_here, hidden_zero, keep_loop_rolled, pinned
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, HIGH, LOW, V_DIM, MlaPipelines
from rapt.kernels.hopper.mla.common.producer import (
    COPIED_ROW,
    PREFETCHED_ROW,
    copy_keys,
    copy_queries,
    prefetch_queries,
)
from rapt.kernels.hopper.sparse.blocks import checked, entries_of, first_block, next_block
from rapt.kernels.hopper.sparse.fp8_rows import DEQUANTISED_ROW, dequantise_half, load_scales


@gluon.jit
def producer(
    args: SparseParams,
    shares: Shares,
    stretch: Stretch,
    first_head: gl.tensor,
    pipelines: MlaPipelines,
    G: gl.constexpr,
) -> None:
    """`token` and `rows` are of the block that it fills, `ahead` is the next one's indices, and `block` that one."""
    IS_FP8: gl.constexpr = args.pool.format is not None
    ROW: gl.constexpr = DEQUANTISED_ROW if IS_FP8 else COPIED_ROW
    if stretch.first_token < stretch.end_token:
        token = stretch.first_token
        block = first_block(args, shares, stretch, token, G)
        entries = entries_of(args, block, ROW)
        block = next_block(args, shares, stretch, block, G)
        more = entries_of(args, block, ROW)
        _copy_queries(args, stretch, token, first_head, pipelines)
        rows, ahead, count, lacks_queries = checked(args, entries), from_here(checked(args, more)), 0, False
        if IS_FP8:
            # Used here, or the loop would wait for them, and so for the next block's: loads share a scoreboard.
            scales = [word | hidden_zero(pinned(token)) for word in load_scales(args.pool, rows, G.PAGE_SIZE)]
        while token < stretch.end_token:
            keep_loop_rolled()
            next_token = block.token
            block = next_block(args, shares, stretch, block, G)
            entries = entries_of(args, block, ROW)
            if IS_FP8:
                next_scales = load_scales(args.pool, ahead, G.PAGE_SIZE)
                dequantise_half(pipelines, count, args.pool, scales[HIGH], HIGH)
                dequantise_half(pipelines, count, args.pool, scales[LOW], LOW)
                scales = next_scales
            else:
                copy_keys(pipelines, count, row_starts(args.pool, rows, G.PAGE_SIZE), rows >= 0)
            if lacks_queries:  # only now, since the buffer for a token's first block is free before that for Q
                _copy_queries(args, stretch, token, first_head, pipelines)
            lacks_queries = next_token > token
            if lacks_queries & (next_token < stretch.end_token):
                heads = head_rows(args, next_token, first_head + from_here(gl.arange(0, BLOCK_M, PREFETCHED_ROW)))
                prefetch_queries(locate(args.q, 0, next_token, heads.head))
            token, count, rows, ahead = next_token, count + 1, ahead, from_here(checked(args, entries))


@gluon.jit
def _copy_queries(
    args: SparseParams, stretch: Stretch, token: gl.tensor, first_head: gl.tensor, pipelines: MlaPipelines
) -> None:
    heads = head_rows(args, token, first_head + from_here(gl.arange(0, BLOCK_M, COPIED_ROW)))
    starts = locate(args.q, 0, token, heads.head)
    copy_queries(pipelines, token - stretch.first_token, (starts, starts + V_DIM), heads.real)
