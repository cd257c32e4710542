"""The forward kernel's producer warp, which loads blocks of K and V by TMA, last block first."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from rapt.kernels.common.arguments import entry
from rapt.kernels.common.block_lists import block_of
from rapt.kernels.common.mask import end_key, first_key
from rapt.kernels.common.params import FwdParams
from rapt.kernels.common.tile_scheduler import NONE, WorkTile
from rapt.kernels.gluon.pipeline import (
    PANEL,
    VECTOR,
    Pipeline,
    consumer_release,
    consumer_wait,
    init_barriers,
    pipeline_init_wait,
    producer_acquire,
    producer_expect_tx,
)
from rapt.kernels.gluon.ptx import keep_loop_rolled, pinned, pinned_table, pinned_window
from rapt.kernels.gluon.smem_scalars import word_of
from rapt.kernels.gluon.smem_views import strip
from rapt.kernels.gluon.tma import copy_box
from rapt.kernels.hopper.common.mask_bits import key_origin
from rapt.kernels.hopper.forward.eight_bit.params import EightBitParams
from rapt.kernels.hopper.forward.eight_bit.producer import fill_bytes, fill_quantized_keys, place_in_scratch
from rapt.kernels.hopper.forward.key_blocks import block_at, cells_per_block, count_blocks, entry_at, keys_of
from rapt.kernels.hopper.forward.params import KvPipelines, first_value_column
from rapt.kernels.hopper.forward.tile_scheduler import WARPGROUP_M, ask_for_more, posted_list, posted_tile
from rapt.runtime.gluon_compat import thread_barrier, tma_load

# The TMA boxes whose pages are looked up at a time.
_STAGED_PAGES = gl.constexpr(128)


class _Block(NamedTuple):
    outer: gl.tensor  # the batch entry; if paged, where the pages of its boxes start in `staged_pages`
    head: gl.tensor
    rows: gl.tuple  # of each cell
    in_scratch: gl.tuple  # its `place_in_scratch`, if it has one


@gluon.jit
def produce_kv(
    args: FwdParams,
    eight: EightBitParams,
    scheduler: Pipeline,
    demand: Pipeline,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    bias_source: tma.tensor_descriptor | None,
    pipelines: KvPipelines,
    G: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Runs K one block ahead of V, the order in which the consumers need them and give their buffers back."""
    init_barriers(pipelines.k[0])
    init_barriers(pipelines.v)
    if pipelines.bias is not None:
        init_barriers(pipelines.bias)
    pipeline_init_wait(S.THREADS)
    BOX: gl.constexpr = k_source.block_shape[2]
    BOXES: gl.constexpr = G.BLOCK_N // BOX
    CELLS: gl.constexpr = cells_per_block(args.lists is not None and G.JOINS_CELLS, G.BLOCK_N)
    # Two sets, since V still reads the last one when K starts on the next.
    staged_pages = gl.allocate_shared_memory(gl.int32, [2, _STAGED_PAGES], VECTOR)
    last_outer = pinned((v_source if S.INT8_SCORES else k_source).shape[0]) - 1
    number, count, lookups = 0, 0, 0
    step, steps, more = 0, 0, True
    behind = _Block(0, 0, (0,) if CELLS == 1 else (0, 0), (0, 0) if S.EIGHT_BIT else ())
    flushed = False
    while ~flushed:
        keep_loop_rolled()
        if (step == steps) & more:
            consumer_wait(scheduler, number)
            tile = posted_tile(scheduler, number)
            step, steps, more = 0, count_blocks(tile.first_block, tile.end_block, CELLS), tile.next != NONE
            number += 1
        flushed = step == steps
        ahead = behind
        if ~flushed:
            tile = posted_tile(scheduler, number - 1)
            own_list, end = posted_list(scheduler, number - 1), tile.end_block - step * CELLS
            keys, head = (
                keys_of(args, block_at(args, own_list, end - 1, tile.first_block, G), G),
                tile.head // S.SHARING,
            )
            if args.page_table is None:
                rows = [tile.sequence.kv_start + key for key in keys]
                in_scratch = place_in_scratch(eight.stored, tile, keys[0]) if S.EIGHT_BIT else ()
                ahead = _Block(gl.minimum(tile.request, last_outer), head, rows, in_scratch)
            else:
                used = step % (_STAGED_PAGES // BOXES) * BOXES
                if used == 0:
                    lookups += 1
                    _look_up(staged_pages.index(lookups & 1), args, tile, own_list, end, BOX, G, S.PAGE_SIZE)
                ahead = _Block(((lookups & 1) + 1) * _STAGED_PAGES - used - BOXES, head, keys, ())
            step += 1
            if args.work.claims is not None:
                ask_for_more(demand, steps, steps - step)
            if step == steps:
                consumer_release(scheduler, number - 1)
            if S.INT8_SCORES:
                at = (head, ahead.in_scratch[0], ahead.in_scratch[1], 0)
                fill_quantized_keys(pipelines, count, k_source, eight.stored, at, S)
            elif S.EIGHT_BIT:
                fill_bytes(pipelines.k[0], count, k_source, (ahead.outer, head, ahead.rows[0], 0))
            else:
                _fill(pipelines.k, count, k_source, ahead, 0, staged_pages, G, S.PAGE_SIZE)
            if pipelines.bias is not None:
                _fill_bias(pipelines.bias, count, bias_source, tile, keys, G)
        if count > 0:
            if S.FP8_WEIGHTS:
                at = (behind.head, behind.in_scratch[0], gl.to_tensor(first_value_column(S)), behind.in_scratch[1])
                fill_bytes(pipelines.v, count - 1, v_source, at)
            else:
                _fill((pipelines.v,), count - 1, v_source, behind, first_value_column(S), staged_pages, G, S.PAGE_SIZE)
        behind = ahead
        count += 1


@gluon.jit
def _look_up(
    table_slice: gl.shared_memory_descriptor,
    args: FwdParams,
    tile: WorkTile,
    own_list: gl.tensor,
    end: gl.tensor,
    BOX: gl.constexpr,
    G: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
) -> None:
    """Stages the page of each box up to position `end`. An unneeded one gets -1, which TMA reads as zeros."""
    SPAN: gl.constexpr = G.BLOCK_N // cells_per_block(args.lists is not None and G.JOINS_CELLS, G.BLOCK_N)
    key = end * SPAN + (gl.arange(0, _STAGED_PAGES, gl.BlockedLayout([1], [32], [1], [0])) - _STAGED_PAGES) * BOX
    window, used = pinned_window(args), key >= tile.first_block * SPAN
    if args.lists is not None:
        key = block_of(entry_at(args, own_list, key // SPAN, tile.first_block)) * SPAN + key % SPAN
    used &= key < end_key(tile.sequence.q_len - 1, tile.sequence, window)
    if G.WINDOWED:
        used = used & (key + BOX > first_key(0, tile.sequence, window))
    entries = entry(pinned_table(args.page_table), (tile.request, key.to(gl.uint32) // PAGE_SIZE))
    pages = gl.load(entries, used, -1).to(gl.int32)
    thread_barrier()
    table_slice.store(pages)
    thread_barrier()


@gluon.jit
def _fill(
    pipeline: gl.tuple,
    count: gl.tensor,
    source: tma.tensor_descriptor,
    block: _Block,
    column: gl.tensor,
    staged_pages: gl.shared_memory_descriptor,
    G: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
) -> None:
    BOX: gl.constexpr = source.block_shape[2]
    BOXES: gl.constexpr = G.BLOCK_N // BOX
    producer_acquire(pipeline[0], count)
    barrier = producer_expect_tx(pipeline, count)
    if PAGE_SIZE == 0:
        for cell in gl.static_range(BOXES):
            copy_box(pipeline, count, barrier, source, cell, (block.outer, block.head, block.rows[cell]), column)
    else:
        # Unrolled further, the boxes' coordinates overflow the uniform registers, and this warp falls behind.
        UNROLL: gl.constexpr = min(BOXES, 4)
        for first in range(0, pinned(BOXES), UNROLL):
            keep_loop_rolled()
            for offset in gl.static_range(UNROLL):
                box = first + offset
                key = key_origin(block.rows, box * BOX) + box * BOX
                row = 0 if PAGE_SIZE == BOX else (key.to(gl.uint32) % PAGE_SIZE).to(gl.int32)
                at = (word_of(staged_pages, block.outer + box), block.head, row)
                copy_box(pipeline, count, barrier, source, box, at, column)


@gluon.jit
def _fill_bias(
    pipeline: Pipeline, count: gl.tensor, source: tma.tensor_descriptor, tile: WorkTile, keys: gl.tuple, G: gl.constexpr
) -> None:
    """Loads a block of bias. GQA groups are then not packed, so a tile's rows are tokens of one head."""
    PANELS: gl.constexpr = G.BLOCK_N // PANEL
    request, head = gl.minimum(tile.request, source.shape[0] - 1), gl.minimum(tile.head, source.shape[1] - 1)
    producer_acquire(pipeline, count)
    barrier = producer_expect_tx((pipeline,), count)
    for consumer in gl.static_range(G.BLOCK_M // WARPGROUP_M):
        for panel in gl.static_range(PANELS):
            key = key_origin(keys, gl.to_tensor(panel * PANEL)) + panel * PANEL
            at = (request, head, tile.row + consumer * WARPGROUP_M, key)
            tma_load(source, at, barrier, strip(pipeline, count, consumer * PANELS + panel, 0, WARPGROUP_M, 4))
