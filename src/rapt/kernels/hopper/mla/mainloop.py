"""Each warpgroup's mainloop over a worker's list. A work tile is 64 rows of an item's tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import View, entry, locate, reveal
from rapt.kernels.common.mask import end_key, first_key, inner_blocks
from rapt.kernels.common.params import FwdParams
from rapt.kernels.common.results import Rows, nan_if_overlong, tile_rows
from rapt.kernels.common.softmax import softmax_end
from rapt.kernels.common.tile_scheduler import NONE, Item, load_item
from rapt.kernels.gluon.ptx import pinned, pinned_table, pinned_window
from rapt.kernels.hopper.common.mask import mask_scores
from rapt.kernels.hopper.common.scoring import Scoring
from rapt.kernels.hopper.mla.common import softmax
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, BLOCK_N, MlaPipelines
from rapt.kernels.hopper.mla.common.producer import COPIED_ROW, PREFETCHED_ROW, copy_rows, prefetch_queries
from rapt.kernels.hopper.mla.common.pv import STORED_ROW, SUMMED_ROW, store_half, store_partial_half, sum_blocks
from rapt.kernels.hopper.mla.common.softmax import SCORED_ROW, Destination


@gluon.jit
def _own_rows(item: Item, LAYOUT: gl.constexpr, G: gl.constexpr) -> Rows:
    in_tile = pinned(gl.program_id(1)) * BLOCK_M + gl.arange(0, BLOCK_M, LAYOUT)
    return tile_rows(item.tile * G.BLOCK_M, in_tile, item.head, item.sequence, G)


@gluon.jit
def _starts(tensor: View, item: Item, rows: Rows) -> gl.tensor:
    return locate(tensor, item.request, item.sequence.q_start + rows.token, rows.head)


@gluon.jit
def producer(
    args: FwdParams, cache: View, pages: gl.tensor, pipelines: MlaPipelines, PAGE_SIZE: gl.constexpr, G: gl.constexpr
) -> None:
    """Loads Q and K. A key that none of the request's rows sees, or whose page is not in the pool, is not read."""
    index, tile_id, count = gl.program_id(0), 0, 0
    window, page_table = pinned_window(args), pinned_table(args.page_table)
    while index != NONE:
        item = load_item(args.work.items, index)
        rows = _own_rows(item, COPIED_ROW, G)
        copy_rows(pipelines.queries, tile_id, _starts(args.q, item, rows), rows.real)
        first, end = first_key(0, item.sequence, window), end_key(item.sequence.q_len - 1, item.sequence, window)
        for block in range(item.first_block, item.end_block):
            key = block * BLOCK_N + gl.arange(0, BLOCK_N, COPIED_ROW)
            entries = entry(page_table, (item.request, key.to(gl.uint32) // PAGE_SIZE))
            page = gl.load(entries, (key >= first) & (key < end), -1)
            starts = locate(cache, page.to(gl.int32), (key.to(gl.uint32) % PAGE_SIZE).to(gl.int32), item.head)
            copy_rows(pipelines.keys, count, starts, (page >= 0) & (page < reveal(pages)))
            count += 1
        index, tile_id = item.link, tile_id + 1
        if index != NONE:
            following = load_item(args.work.items, index)
            next_rows = _own_rows(following, PREFETCHED_ROW, G)
            prefetch_queries(gl.where(next_rows.real, _starts(args.q, following, next_rows), args.q.data))


@gluon.jit
def qk_mainloop(args: FwdParams, scoring: Scoring, pipelines: MlaPipelines, G: gl.constexpr) -> None:
    index, tile_id, count = gl.program_id(0), 0, 0
    while index != NONE:
        item = load_item(args.work.items, index)
        row = item.tile * G.BLOCK_M + gl.program_id(1) * BLOCK_M
        first_inner, end_inner = inner_blocks(row, BLOCK_M, item.sequence, pinned_window(args), args.tree, G)
        row_max, row_sum = softmax.start_rows(pipelines, tile_id)
        for block in range(item.first_block, item.end_block):
            scores = softmax.score_block(pipelines, scoring, count, tile_id, block == item.end_block - 1)
            if (block >= end_inner) | (G.WINDOWED and block < first_inner):
                scores = mask_scores(scores, args, item.sequence, row, (block * BLOCK_N,), G)
            row_max, row_sum = softmax.commit_p(pipelines, scoring, count, scores, row_max, row_sum)
            count += 1

        factors, lse = softmax_end(row_max, row_sum, scoring.unit)
        factors, lse = nan_if_overlong(item.sequence, factors, lse)
        rows = _own_rows(item, SCORED_ROW, G)
        destination = Destination(args.results, item.request, item.sequence, rows, args.work.partials, item.slot)
        softmax.commit_factors(pipelines, tile_id, factors, lse, destination)
        index, tile_id = item.link, tile_id + 1


@gluon.jit
def pv_mainloop(args: FwdParams, pipelines: MlaPipelines, HALF: gl.constexpr, G: gl.constexpr) -> None:
    index, tile_id, count = gl.program_id(0), 0, 0
    while index != NONE:
        item = load_item(args.work.items, index)
        out, count = sum_blocks(pipelines, tile_id, count, item.first_block, item.end_block, HALF)
        if item.slot == NONE:
            stored = _own_rows(item, STORED_ROW, G)
            store_half(_starts(args.results.out, item, stored), stored.real, out, HALF)
        else:
            store_partial_half(args.work.partials, item.slot, _own_rows(item, SUMMED_ROW, G), out, HALF)
        index, tile_id = item.link, tile_id + 1
