"""Each warpgroup's way through a worker's stretch of tokens. A job is 64 heads of one token."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import locate
from rapt.kernels.common.results import nan_if
from rapt.kernels.common.softmax import softmax_end
from rapt.kernels.common.sparse_rows import SparseCall, all_tokens, head_rows, is_row, listed, row_starts
from rapt.kernels.common.sparse_scheduler import Part, Shares, Stretch, part_of
from rapt.kernels.common.tile_scheduler import NONE
from rapt.kernels.hopper.common.scoring import Scoring
from rapt.kernels.hopper.mla.common.buffers import KEYS, ROWS, Buffers
from rapt.kernels.hopper.mla.common.producer import COPIED_ROW, PREFETCHED_ROW, copy_rows, prefetch_queries
from rapt.kernels.hopper.mla.common.pv import STORED_ROW, SUMMED_ROW, store_half, store_partial_half, sum_blocks
from rapt.kernels.hopper.mla.common.softmax import (
    SCORED_ROW,
    Destination,
    pass_factors,
    pass_weights,
    score_block,
    start_rows,
)


@gluon.jit
def gather(
    call: SparseCall, shares: Shares, stretch: Stretch, first_head: gl.tensor, buffers: Buffers, G: gl.constexpr
) -> None:
    count = 0
    for token in range(stretch.first_token, stretch.end_token):
        part = part_of(call.lists, shares, stretch, token, G)
        heads = head_rows(call, token, first_head + gl.arange(0, ROWS, COPIED_ROW))
        copy_rows(buffers.queries, token - stretch.first_token, locate(call.q, 0, token, heads.head), heads.real)
        for block in range(part.first_block, part.end_block):
            index = listed(call.lists, token, part.start, part.length, block * KEYS, gl.arange(0, KEYS, COPIED_ROW))
            copy_rows(buffers.keys, count, row_starts(call.pool, index, G.PAGE_SIZE), is_row(call.pool, index))
            count += 1
        if token + 1 < stretch.end_token:
            next_heads = head_rows(call, token + 1, first_head + gl.arange(0, ROWS, PREFETCHED_ROW))
            prefetch_queries(locate(call.q, 0, token + 1, next_heads.head))


@gluon.jit
def score(
    call: SparseCall,
    shares: Shares,
    scoring: Scoring,
    stretch: Stretch,
    first_head: gl.tensor,
    buffers: Buffers,
    G: gl.constexpr,
) -> None:
    count = 0
    for token in range(stretch.first_token, stretch.end_token):
        job = token - stretch.first_token
        part = part_of(call.lists, shares, stretch, token, G)
        peak, total = start_rows(buffers, job)
        for block in range(part.first_block, part.end_block):
            gaps = _gaps(call, token, part, block * KEYS), _gaps(call, token, part, block * KEYS + 32)
            scores = score_block(buffers, scoring, count, job, block == part.end_block - 1)
            if (gaps[0] | gaps[1]) != 0:
                scores = _hide(scores, gaps)
            peak, total = pass_weights(buffers, scoring, count, scores, peak, total)
            count += 1

        factors, lse = softmax_end(peak, total, scoring.unit)
        if call.lists.spans.offsets is not None:
            factors, lse = nan_if(part.is_cut, factors, lse)
        heads = head_rows(call, token, first_head + gl.arange(0, ROWS, SCORED_ROW))
        destination = Destination(call.results, 0, all_tokens(), heads, shares.partials, part.slot)
        pass_factors(buffers, job, factors, lse, destination)


@gluon.jit
def _gaps(call: SparseCall, token: gl.tensor, part: Part, first: gl.tensor) -> gl.tensor:
    """A bit for each of 32 places that names no row. Reading them again, from L1, spares the gatherer a signal."""
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0]))
    index = listed(call.lists, token, part.start, part.length, first, lanes)
    return gl.sum(gl.where(is_row(call.pool, index), 0, 1 << lanes))


@gluon.jit
def _hide(scores: gl.tensor, gaps: gl.tuple) -> gl.tensor:
    column = gl.arange(0, 64, gl.SliceLayout(0, scores.type.layout))
    # Bits 1 and 2 of a column come from the lane. Without them it is an immediate, and takes no register.
    bits = gl.where((column & 32) == 0, gaps[0], gaps[1]) >> (column & 6)
    return gl.where((bits & (1 << (column & 25)))[None, :] == 0, scores, float("-inf"))


@gluon.jit
def sum_values(
    call: SparseCall,
    shares: Shares,
    stretch: Stretch,
    first_head: gl.tensor,
    buffers: Buffers,
    HALF: gl.constexpr,
    G: gl.constexpr,
) -> None:
    count = 0
    for token in range(stretch.first_token, stretch.end_token):
        part = part_of(call.lists, shares, stretch, token, G)
        out, count = sum_blocks(buffers, token - stretch.first_token, count, part.first_block, part.end_block, HALF)
        if part.slot == NONE:
            stored = head_rows(call, token, first_head + gl.arange(0, ROWS, STORED_ROW))
            store_half(locate(call.results.out, 0, token, stored.head), stored.real, out, HALF)
        else:
            summed = head_rows(call, token, first_head + gl.arange(0, ROWS, SUMMED_ROW))
            store_partial_half(shares.partials, part.slot, summed, out, HALF)
