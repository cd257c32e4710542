"""The producers for a cache that TMA cannot bring: one of FP8, or of small pages.

One warp turns each block's keys into slots. K and V each have two that copy those rows by cp.async, a run of 32 at a
time. FP8 rows land in a buffer of their own, one block early, and are widened by the threads that asked for them. A key
that none of the request's rows sees, or whose page is not in the pool, is not read, and becomes zeros.
"""

import os
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from rapt.kernels.common.arguments import View, entry, locate, reveal
from rapt.kernels.common.cache import Cache
from rapt.kernels.common.mask import end_key, first_key
from rapt.kernels.common.params import FwdParams
from rapt.kernels.common.tile_scheduler import NONE, WorkTile
from rapt.kernels.gluon.pipeline import (
    PANEL,
    ROW_MAJOR,
    VECTOR,
    Pipeline,
    beside,
    buffer,
    consumer_release,
    consumer_wait,
    init_barriers,
    pipeline_init_wait,
    producer_acquire,
    producer_commit,
    producer_commit_cp_async,
)
from rapt.kernels.gluon.ptx import aligned_rows, keep_loop_rolled, pinned, pinned_table, pinned_window
from rapt.kernels.gluon.smem_scalars import make_word_pipeline, read_word, write_word
from rapt.kernels.gluon.smem_views import statistic, wide_strip
from rapt.kernels.hopper.common.mask_bits import key_origin
from rapt.kernels.hopper.forward.key_blocks import block_at, cells_per_block, count_blocks, keys_of
from rapt.kernels.hopper.forward.params import first_value_column
from rapt.kernels.hopper.forward.tile_scheduler import posted_list, posted_tile
from rapt.runtime.gluon_compat import async_load, thread_barrier

FENCE = gl.constexpr(int(os.environ.get("X_FENCE", 1)))

EARLY = gl.constexpr(int(os.environ.get("X_EARLY", 0)))
_STAGES = gl.constexpr(2)
_RUN = gl.constexpr(32)
# 16 bytes a thread, of a panel's 128 or 64.
_WIDE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [2, 1], [1, 0]))
_NARROW = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [2, 1], [1, 0]))


class Slots(NamedTuple):
    rows: Pipeline  # page * page_size + row, or NONE
    head: Pipeline  # beside them; NONE after the last block


@gluon.jit
def make_slots(G: gl.constexpr) -> Slots:
    rows = make_word_pipeline(_STAGES, G.BLOCK_N)
    return Slots(rows, beside(rows, gl.allocate_shared_memory(gl.int32, [_STAGES, 1], VECTOR)))


@gluon.jit
def produce_slots(
    args: FwdParams, cache: Cache, scheduler: Pipeline, slots: Slots, G: gl.constexpr, S: gl.constexpr
) -> None:
    CELLS: gl.constexpr = cells_per_block(args.lists is not None, G.BLOCK_N)
    init_barriers(slots.rows, CONSUMERS=2)
    pipeline_init_wait(S.THREADS)
    opened, count = 0, 0  # work tiles and blocks
    position, left, more, is_last = 0, 0, True, False
    while more:
        keep_loop_rolled()
        if (left == 0) & ~is_last:
            if opened > 0:
                consumer_release(scheduler, opened - 1)
            consumer_wait(scheduler, opened)
            tile = posted_tile(scheduler, opened)
            position, left = tile.end_block - 1, count_blocks(tile.first_block, tile.end_block, CELLS)
            opened, is_last = opened + 1, tile.next == NONE
        more, tile = left > 0, posted_tile(scheduler, opened - 1)
        keys = keys_of(args, block_at(args, posted_list(scheduler, opened - 1), position, tile.first_block, G), G)
        rows = _look_up(args, cache, tile, keys, more, G, S.PAGE_SIZE)
        producer_acquire(slots.rows, count)
        buffer(slots.rows, count).store(rows)
        write_word(slots.head, count, 0, gl.where(more, tile.head // S.SHARING, NONE))
        thread_barrier()
        producer_commit(slots.rows, count)
        position, left, count = position - CELLS, left - 1, count + 1


@gluon.jit
def _look_up(
    args: FwdParams,
    cache: Cache,
    tile: WorkTile,
    keys: gl.tuple,
    exists: gl.tensor,
    G: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
) -> gl.tensor:
    column, window = gl.arange(0, G.BLOCK_N, gl.BlockedLayout([1], [32], [1], [0])), pinned_window(args)
    key = key_origin(keys, column) + column
    used = exists & (key < end_key(tile.sequence.q_len - 1, tile.sequence, window))
    if G.WINDOWED:
        used &= key >= first_key(0, tile.sequence, window)
    page = gl.load(entry(pinned_table(args.page_table), (tile.request, key.to(gl.uint32) // PAGE_SIZE)), used, NONE)
    slot = page.to(gl.int32) * PAGE_SIZE + (key.to(gl.uint32) % PAGE_SIZE).to(gl.int32)
    return gl.where((page >= 0) & (page < reveal(cache.pages)), slot, NONE)


@gluon.jit
def gather_rows(
    slots: Slots, cache: View, parts: gl.tuple, IS_V: gl.constexpr, G: gl.constexpr, S: gl.constexpr
) -> None:
    RUNS: gl.constexpr = G.BLOCK_N // _RUN
    PANELS: gl.constexpr = (S.V_WIDTH if IS_V else S.K_WIDTH + S.K_REST) // PANEL
    LAYOUT: gl.constexpr = _NARROW if S.IS_FP8 else _WIDE
    if S.IS_FP8:
        landing = gl.allocate_shared_memory(cache.data.dtype.element_ty, [RUNS * PANELS, _RUN, PANEL], ROW_MAJOR)
    init_barriers(parts[0], PRODUCERS=1 if S.IS_FP8 else 32 * S.PRODUCER_WARPS)
    pipeline_init_wait(S.THREADS)
    count, more = 0, True
    while more:
        keep_loop_rolled()
        consumer_wait(slots.rows, count)
        head = read_word(slots.head, count, 0)
        more = head != NONE
        filled, is_filled = (count - 1, count > 0) if S.IS_FP8 else (count, more)
        if is_filled:
            producer_acquire(parts[0], filled, S.PRODUCER_WARPS)
        for run in range(pinned(gl.where(more | is_filled, RUNS, 0))):
            keep_loop_rolled()
            slot = statistic(slots.rows, count, run, _RUN).load(gl.SliceLayout(1, LAYOUT))
            if S.IS_FP8:
                if is_filled:
                    async_copy.wait_group(RUNS - 1)
                    for panel in gl.static_range(PANELS):
                        rows = landing.index(run * PANELS + panel).load(LAYOUT)
                        wide_strip(parts, filled, panel, run, _RUN).store(rows.to(gl.float16))
            page, row = slot.to(gl.uint32) // S.PAGE_SIZE, slot.to(gl.uint32) % S.PAGE_SIZE
            starts = aligned_rows(locate(cache, page.to(gl.int32), row.to(gl.int32), head))
            for panel in gl.static_range(PANELS):
                target = landing.index(run * PANELS + panel) if S.IS_FP8 else wide_strip(parts, count, panel, run, _RUN)
                columns = panel * PANEL + gl.arange(0, PANEL, gl.SliceLayout(0, LAYOUT))[None, :]
                if IS_V:
                    columns += first_value_column(S)
                async_load(target, starts + columns, (slot >= 0)[:, None] & (columns < (S.V_DIM if IS_V else S.DIM)))
            async_copy.commit_group()
        thread_barrier()
        if is_filled:
            if S.IS_FP8:
                if FENCE == 0:
                    fence_async_shared()
                producer_commit(parts[0], filled)
            else:
                producer_commit_cp_async(parts[0], filled)
        consumer_release(slots.rows, count)
        count += 1
    async_copy.wait_group(0)
