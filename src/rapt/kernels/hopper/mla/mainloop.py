"""Each warpgroup's way through a worker's list. A job is 64 rows of an item's tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import View, entry, locate, reveal
from rapt.kernels.common.mask import end_key, first_key, inner_blocks
from rapt.kernels.common.params import Call
from rapt.kernels.common.results import Rows, nan_if_overlong, tile_rows
from rapt.kernels.common.softmax import softmax_end
from rapt.kernels.common.tile_scheduler import NONE, Item, load_item
from rapt.kernels.gluon.ptx import pinned, pinned_table, pinned_window
from rapt.kernels.hopper.common.mask import mask_scores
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
def _own_rows(item: Item, LAYOUT: gl.constexpr, G: gl.constexpr) -> Rows:
    in_tile = pinned(gl.program_id(1)) * ROWS + gl.arange(0, ROWS, LAYOUT)
    return tile_rows(item.tile * G.ROWS, in_tile, item.head, item.sequence, G)


@gluon.jit
def _starts(tensor: View, item: Item, rows: Rows) -> gl.tensor:
    return locate(tensor, item.request, item.sequence.q_start + rows.token, rows.head)


@gluon.jit
def copy(call: Call, cache: View, pages: gl.tensor, buffers: Buffers, PAGE_SIZE: gl.constexpr, G: gl.constexpr) -> None:
    """A key that none of the request's rows sees, or whose page is not in the pool, is not read."""
    index, job, count = gl.program_id(0), 0, 0
    window, page_table = pinned_window(call), pinned_table(call.page_table)
    while index != NONE:
        item = load_item(call.work.items, index)
        rows = _own_rows(item, COPIED_ROW, G)
        copy_rows(buffers.queries, job, _starts(call.q, item, rows), rows.real)
        first, end = first_key(0, item.sequence, window), end_key(item.sequence.q_len - 1, item.sequence, window)
        for block in range(item.first_block, item.end_block):
            key = block * KEYS + gl.arange(0, KEYS, COPIED_ROW)
            entries = entry(page_table, (item.request, key.to(gl.uint32) // PAGE_SIZE))
            page = gl.load(entries, (key >= first) & (key < end), -1)
            starts = locate(cache, page.to(gl.int32), (key.to(gl.uint32) % PAGE_SIZE).to(gl.int32), item.head)
            copy_rows(buffers.keys, count, starts, (page >= 0) & (page < reveal(pages)))
            count += 1
        index, job = item.link, job + 1
        if index != NONE:
            following = load_item(call.work.items, index)
            next_rows = _own_rows(following, PREFETCHED_ROW, G)
            prefetch_queries(gl.where(next_rows.real, _starts(call.q, following, next_rows), call.q.data))


@gluon.jit
def score(call: Call, scoring: Scoring, buffers: Buffers, G: gl.constexpr) -> None:
    index, job, count = gl.program_id(0), 0, 0
    while index != NONE:
        item = load_item(call.work.items, index)
        row = item.tile * G.ROWS + gl.program_id(1) * ROWS
        first_inner, end_inner = inner_blocks(row, ROWS, item.sequence, pinned_window(call), call.tree, G)
        peak, total = start_rows(buffers, job)
        for block in range(item.first_block, item.end_block):
            scores = score_block(buffers, scoring, count, job, block == item.end_block - 1)
            if (block >= end_inner) | (G.WINDOWED and block < first_inner):
                scores = mask_scores(scores, call, item.sequence, row, block * KEYS, G)
            peak, total = pass_weights(buffers, scoring, count, scores, peak, total)
            count += 1

        factors, lse = softmax_end(peak, total, scoring.unit)
        factors, lse = nan_if_overlong(item.sequence, factors, lse)
        rows = _own_rows(item, SCORED_ROW, G)
        destination = Destination(call.results, item.request, item.sequence, rows, call.work.partials, item.slot)
        pass_factors(buffers, job, factors, lse, destination)
        index, job = item.link, job + 1


@gluon.jit
def sum_values(call: Call, buffers: Buffers, HALF: gl.constexpr, G: gl.constexpr) -> None:
    index, job, count = gl.program_id(0), 0, 0
    while index != NONE:
        item = load_item(call.work.items, index)
        out, count = sum_blocks(buffers, job, count, item.first_block, item.end_block, HALF)
        if item.slot == NONE:
            stored = _own_rows(item, STORED_ROW, G)
            store_half(_starts(call.results.out, item, stored), stored.real, out, HALF)
        else:
            store_partial_half(call.work.partials, item.slot, _own_rows(item, SUMMED_ROW, G), out, HALF)
        index, job = item.link, job + 1
