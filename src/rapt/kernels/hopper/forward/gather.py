"""The producers for a cache that TMA cannot bring: one of FP8, or of small pages.

One warp turns each block's keys into slots. K and V each have two that copy those rows by cp.async. FP8 rows land in a
buffer of their own, one block early, and are widened by the threads that asked for them. A key that none of the
request's rows sees, or whose page is not in the pool, is not read, and becomes zeros.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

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
from rapt.kernels.gluon.ptx import keep_loop_rolled, pinned, pinned_table, pinned_window
from rapt.kernels.gluon.smem_scalars import make_word_pipeline, read_word, write_word
from rapt.kernels.gluon.smem_views import statistic, strip
from rapt.kernels.hopper.common.mask_bits import key_origin
from rapt.kernels.hopper.forward.key_blocks import block_at, cells_per_block, count_blocks, keys_of
from rapt.kernels.hopper.forward.params import first_value_column
from rapt.kernels.hopper.forward.tile_scheduler import posted_list, posted_tile
from rapt.runtime.gluon_compat import async_load, thread_barrier

_STAGES = gl.constexpr(2)
_PIECE_ROWS = gl.constexpr(64)
# 16 bytes a thread, of a panel's 128 or 64.
_WIDE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [2, 1], [1, 0]))
NARROW = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [2, 1], [1, 0]))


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
    CELLS: gl.constexpr = cells_per_block(args.lists is not None and G.JOINS_CELLS, G.BLOCK_N)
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
    init_barriers(parts[0], PRODUCERS=32 * S.PRODUCER_WARPS)
    pipeline_init_wait(S.THREADS)
    count = 0
    head = wait_for_slots(slots, count)
    while head != NONE:
        keep_loop_rolled()
        producer_acquire(parts[0], count, S.PRODUCER_WARPS)
        slot = buffer(slots.rows, count).load(gl.SliceLayout(1, _WIDE))
        for part in gl.static_range(len(parts)):
            first = first_value_column(S) if IS_V else part * S.K_WIDTH
            copy_rows(buffer(parts[part], count), cache, slot, head, first, S.V_DIM if IS_V else S.DIM, S.PAGE_SIZE)
        producer_commit_cp_async(parts[0], count)
        thread_barrier()
        consumer_release(slots.rows, count)
        count += 1
        head = wait_for_slots(slots, count)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def widen_rows(
    slots: Slots, cache: View, parts: gl.tuple, IS_V: gl.constexpr, G: gl.constexpr, S: gl.constexpr
) -> None:
    """Takes a block in pieces of one panel, and asks for the next block's piece as soon as it has read this one's."""
    ROWS: gl.constexpr = min(G.BLOCK_N, _PIECE_ROWS)
    RUNS: gl.constexpr = G.BLOCK_N // ROWS
    PANELS: gl.constexpr = (S.V_WIDTH if IS_V else S.K_WIDTH + S.K_REST) // PANEL
    FIRST_PANELS: gl.constexpr = parts[0].buffers.shape[2] // PANEL
    landing = gl.allocate_shared_memory(cache.data.dtype.element_ty, [RUNS * PANELS, ROWS, PANEL], ROW_MAJOR)
    init_barriers(parts[0])
    pipeline_init_wait(S.THREADS)
    count, head = 0, 0
    while head != NONE:
        keep_loop_rolled()
        head = wait_for_slots(slots, count)
        if count > 0:
            producer_acquire(parts[0], count - 1, S.PRODUCER_WARPS)
        for piece in range(pinned(RUNS * PANELS)):
            keep_loop_rolled()
            run, panel = gl.cast(piece, gl.uint32) // PANELS, gl.cast(piece, gl.uint32) % PANELS
            run, panel = run.to(gl.int32), panel.to(gl.int32)
            slot = statistic(slots.rows, count, run, ROWS).load(gl.SliceLayout(1, NARROW))
            async_copy.wait_group(RUNS * PANELS - 1)
            rows = landing.index(piece).load(NARROW)
            first = panel * PANEL + (first_value_column(S) if IS_V else 0)
            copy_rows(landing.index(piece), cache, slot, head, first, S.V_DIM if IS_V else S.DIM, S.PAGE_SIZE)
            async_copy.commit_group()
            if count > 0:
                if (len(parts) == 1) | (panel < FIRST_PANELS):
                    strip(parts[0], count - 1, panel, run, ROWS).store(rows.to(gl.float16))
                else:
                    strip(parts[len(parts) - 1], count - 1, 0, run, ROWS).store(rows.to(gl.float16))
        thread_barrier()
        if count > 0:
            producer_commit(parts[0], count - 1)
        consumer_release(slots.rows, count)
        count += 1
    async_copy.wait_group(0)


@gluon.jit
def wait_for_slots(slots: Slots, count: gl.tensor) -> gl.tensor:
    consumer_wait(slots.rows, count)
    return read_word(slots.head, count, 0)


@gluon.jit
def copy_rows(
    target: gl.shared_memory_descriptor,
    cache: View,
    slot: gl.tensor,
    head: gl.tensor,
    first_column: gl.tensor,
    DIM: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
) -> None:
    """Addresses are unsigned integers, which take one instruction a stride. Each one slows a consumer."""
    BYTES: gl.constexpr = target.dtype.primitive_bitwidth // 8
    LAYOUT: gl.constexpr = _WIDE if BYTES == 2 else NARROW
    columns = first_column + gl.arange(0, target.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    addresses = (locate(cache, 0, 0, head) + columns).to(gl.int64)
    index = slot.to(gl.uint32)[:, None]
    addresses += (index // PAGE_SIZE).to(gl.int64) * _byte_stride(cache.strides[0], BYTES)
    addresses += (index % PAGE_SIZE).to(gl.int64) * _byte_stride(cache.strides[1], BYTES)
    pointers = gl.max_contiguous(gl.multiple_of(addresses.to(cache.data.dtype), [16, 16]), [1, 16 // BYTES])
    async_load(target, pointers, (slot >= 0)[:, None] & (columns < DIM))


@gluon.jit
def _byte_stride(stride: gl.tensor, BYTES: gl.constexpr) -> gl.tensor:
    return stride * BYTES if stride.dtype == gl.int64 else (stride.to(gl.uint32) * BYTES).to(gl.int64)
