"""Each warpgroup's mainloop over a worker's stretch of tokens. A work tile is 64 heads of one token."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import locate
from rapt.kernels.common.results import nan_if
from rapt.kernels.common.softmax import softmax_end
from rapt.kernels.common.sparse_rows import SparseParams, all_tokens, head_rows, is_row, listed, row_starts
from rapt.kernels.common.sparse_scheduler import Part, Shares, Stretch, part_of
from rapt.kernels.common.tile_scheduler import NONE
from rapt.kernels.hopper.common.scoring import Scoring
from rapt.kernels.hopper.mla.common import softmax
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, BLOCK_N, MlaPipelines
from rapt.kernels.hopper.mla.common.producer import COPIED_ROW, PREFETCHED_ROW, copy_rows, prefetch_queries
from rapt.kernels.hopper.mla.common.pv import STORED_ROW, SUMMED_ROW, store_half, store_partial_half, sum_blocks
from rapt.kernels.hopper.mla.common.softmax import SCORED_ROW, Destination


@gluon.jit
def producer(
    args: SparseParams,
    shares: Shares,
    stretch: Stretch,
    first_head: gl.tensor,
    pipelines: MlaPipelines,
    G: gl.constexpr,
) -> None:
    count = 0
    for token in range(stretch.first_token, stretch.end_token):
        part = part_of(args.lists, shares, stretch, token, G)
        heads = head_rows(args, token, first_head + gl.arange(0, BLOCK_M, COPIED_ROW))
        copy_rows(pipelines.queries, token - stretch.first_token, locate(args.q, 0, token, heads.head), heads.real)
        for block in range(part.first_block, part.end_block):
            index = listed(
                args.lists, token, part.start, part.length, block * BLOCK_N, gl.arange(0, BLOCK_N, COPIED_ROW)
            )
            copy_rows(pipelines.keys, count, row_starts(args.pool, index, G.PAGE_SIZE), is_row(args.pool, index))
            count += 1
        if token + 1 < stretch.end_token:
            next_heads = head_rows(args, token + 1, first_head + gl.arange(0, BLOCK_M, PREFETCHED_ROW))
            prefetch_queries(locate(args.q, 0, token + 1, next_heads.head))


@gluon.jit
def qk_mainloop(
    args: SparseParams,
    shares: Shares,
    scoring: Scoring,
    stretch: Stretch,
    first_head: gl.tensor,
    pipelines: MlaPipelines,
    G: gl.constexpr,
) -> None:
    count = 0
    for token in range(stretch.first_token, stretch.end_token):
        tile_id = token - stretch.first_token
        part = part_of(args.lists, shares, stretch, token, G)
        row_max, row_sum = softmax.start_rows(pipelines, tile_id)
        for block in range(part.first_block, part.end_block):
            gaps = _gaps(args, token, part, block * BLOCK_N), _gaps(args, token, part, block * BLOCK_N + 32)
            scores = softmax.score_block(pipelines, scoring, count, tile_id, block == part.end_block - 1)
            if (gaps[0] | gaps[1]) != 0:
                scores = _hide(scores, gaps)
            row_max, row_sum = softmax.commit_p(pipelines, scoring, count, scores, row_max, row_sum)
            count += 1

        factors, lse = softmax_end(row_max, row_sum, scoring.unit)
        if args.lists.spans.offsets is not None:
            factors, lse = nan_if(part.is_cut, factors, lse)
        heads = head_rows(args, token, first_head + gl.arange(0, BLOCK_M, SCORED_ROW))
        destination = Destination(args.results, 0, all_tokens(), heads, shares.partials, part.slot)
        softmax.commit_factors(pipelines, tile_id, factors, lse, destination)


@gluon.jit
def _gaps(args: SparseParams, token: gl.tensor, part: Part, first: gl.tensor) -> gl.tensor:
    """A bit for each of 32 places that names no row. Reading them again, from L1, spares the gatherer a signal."""
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0]))
    index = listed(args.lists, token, part.start, part.length, first, lanes)
    return gl.sum(gl.where(is_row(args.pool, index), 0, 1 << lanes))


@gluon.jit
def _hide(scores: gl.tensor, gaps: gl.tuple) -> gl.tensor:
    column = gl.arange(0, 64, gl.SliceLayout(0, scores.type.layout))
    # Bits 1 and 2 of a column come from the lane. Without them it is an immediate, and takes no register.
    bits = gl.where((column & 32) == 0, gaps[0], gaps[1]) >> (column & 6)
    return gl.where((bits & (1 << (column & 25)))[None, :] == 0, scores, float("-inf"))


@gluon.jit
def pv_mainloop(
    args: SparseParams,
    shares: Shares,
    stretch: Stretch,
    first_head: gl.tensor,
    pipelines: MlaPipelines,
    HALF: gl.constexpr,
    G: gl.constexpr,
) -> None:
    count = 0
    for token in range(stretch.first_token, stretch.end_token):
        part = part_of(args.lists, shares, stretch, token, G)
        out, count = sum_blocks(pipelines, token - stretch.first_token, count, part.first_block, part.end_block, HALF)
        if part.slot == NONE:
            stored = head_rows(args, token, first_head + gl.arange(0, BLOCK_M, STORED_ROW))
            store_half(locate(args.results.out, 0, token, stored.head), stored.real, out, HALF)
        else:
            summed = head_rows(args, token, first_head + gl.arange(0, BLOCK_M, SUMMED_ROW))
            store_partial_half(shares.partials, part.slot, summed, out, HALF)
