"""The backward epilogue: where a block's dK and dV go, and their way there.

The consumers leave them in a store pipeline and go on to the next block, while the warps of `reducer` write them out.
Only a share's fp32 sums, for which there is no room, go straight from the registers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from rapt.kernels.common.arguments import View, locate
from rapt.kernels.gluon.pipeline import (
    PANEL,
    SWIZZLED,
    Pipeline,
    consumer_release,
    consumer_wait,
    producer_acquire,
    producer_commit,
    stage_of,
)
from rapt.kernels.gluon.ptx import aligned_rows, keep_loop_rolled
from rapt.kernels.gluon.smem_views import strip
from rapt.kernels.hopper.backward.postprocess import top_row
from rapt.kernels.hopper.backward.tile_scheduler import Block
from rapt.kernels.hopper.common.scoring import Scoring
from rapt.runtime.gluon_compat import reinterpret, thread_barrier, tma_store

_COPIED_ROWS = gl.constexpr(8)


class Outputs(NamedTuple):
    d_k: View
    d_v: View
    share_rows: gl.tensor  # from one share's dK or dV to the next
    scale: gl.tensor


@gluon.jit
def scaled(outputs: Outputs, sums: gl.tuple, scoring: Scoring) -> gl.tuple:
    """dK, in parts, and dV, from what a mainloop returns."""
    k_sums, v_sums = sums
    if scoring.dropout.seed is not None:
        v_sums = v_sums * scoring.dropout.gain
    return [part * outputs.scale for part in k_sums], v_sums


@gluon.jit
def stage_gradient(stores: gl.tuple, count: gl.tensor, parts: gl.tuple, WARPGROUP: gl.constexpr) -> None:
    """A partition of one warpgroup has only the WARPGROUP-th run of the keys."""
    producer_acquire(stores[0], count)
    for part in gl.static_range(len(parts)):
        _stage_part(stores[part], count, parts[part], WARPGROUP)
    if gl.num_warps() == 4:
        thread_barrier()
    producer_commit(stores[0], count)


@gluon.jit
def _stage_part(store: Pipeline, count: gl.tensor, values: gl.tensor, WARPGROUP: gl.constexpr) -> None:
    TILES: gl.constexpr = store.buffers.numel // values.numel
    tiles = reinterpret(store.buffers, (gl.constexpr(TILES), values.shape[0], values.shape[1]), SWIZZLED)
    own = tiles.index(stage_of(store, count) * (TILES // store.buffers.shape[0]) + WARPGROUP)
    own.store(values.to(own.dtype))


@gluon.jit
def send_gradient(
    stores: gl.tuple, count: gl.tensor, block: Block, boxes: tma.tensor_descriptor, target: View, DIM: gl.constexpr
) -> None:
    """Writes out what `stage_gradient` left. The parts of dK lie in their pipelines' panels, in order."""
    KEYS: gl.constexpr = boxes.block_shape[2]
    row, keys = block.sequence.kv_start + block.key, block.sequence.kv_len - block.key
    consumer_wait(stores[0], count)
    if keys >= KEYS:
        fence_async_shared()
        request = gl.minimum(block.request, boxes.shape[0] - 1)
        for column in gl.static_range(0, DIM, PANEL):
            at = request, block.kv_head, row, gl.to_tensor(column)
            tma_store(boxes, at, _rows_of(stores, count, column, 0, KEYS, KEYS, 4))
        tma.store_wait(0)
    else:
        # A partial block lies at the bottom of its buffer, and TMA cannot leave out the top of a box that it stores.
        for run in range((KEYS - gl.maximum(keys, 0)) // _COPIED_ROWS, KEYS // _COPIED_ROWS):
            keep_loop_rolled()
            LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [1, 1], [1, 0])
            key = keys - KEYS + run * _COPIED_ROWS + gl.arange(0, _COPIED_ROWS, gl.SliceLayout(1, LAYOUT))
            starts = aligned_rows(locate(target, block.request, row + key, block.kv_head))
            for column in gl.static_range(0, DIM, PANEL):
                values = _rows_of(stores, count, column, run, _COPIED_ROWS, KEYS, 2).load(LAYOUT)
                columns = column + gl.arange(0, PANEL, gl.SliceLayout(0, LAYOUT))[None, :]
                gl.store(starts + columns, values, (key >= 0)[:, None] & (columns < DIM))
        thread_barrier()
    consumer_release(stores[0], count)


@gluon.jit
def _rows_of(
    stores: gl.tuple,
    count: gl.tensor,
    COLUMN: gl.constexpr,
    run: gl.tensor,
    ROWS: gl.constexpr,
    KEYS: gl.constexpr,
    AXES: gl.constexpr,
) -> gl.shared_memory_descriptor:
    WIDTH: gl.constexpr = stores[0].buffers.shape[2]
    return strip(stores[COLUMN // WIDTH], count, 0, COLUMN % WIDTH // PANEL * (KEYS // ROWS) + run, ROWS, AXES)


@gluon.jit
def store_shares(outputs: Outputs, gradients: gl.tuple, block: Block, ROW: gl.constexpr, S: gl.constexpr) -> None:
    """Stores dK and dV of a block's keys from ROW on."""
    top_key = top_row(block.key, block.sequence.kv_len, S.BLOCK_N) + ROW
    for part in gl.static_range(len(gradients[0])):
        _store(outputs.d_k, outputs.share_rows, gradients[0][part], block, top_key, part * S.K_WIDTH, S.DIM)
    _store(outputs.d_v, outputs.share_rows, gradients[1], block, top_key, 0, S.V_DIM)


@gluon.jit
def _store(
    target: View,
    share_rows: gl.tensor,
    sums: gl.tensor,
    block: Block,
    top_key: gl.tensor,
    FIRST_COLUMN: gl.constexpr,
    DIM: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = sums.type.layout
    key = top_key + gl.arange(0, sums.shape[0], gl.SliceLayout(1, LAYOUT))
    starts = locate(target, block.request, block.sequence.kv_start + key, block.kv_head)
    starts = gl.multiple_of(starts + block.share.to(gl.int64) * share_rows * DIM, 16)
    columns = FIRST_COLUMN + gl.arange(0, sums.shape[1], gl.SliceLayout(0, LAYOUT))
    gl.store(starts[:, None] + columns[None, :], sums, (key >= block.key)[:, None] & (columns < DIM)[None, :])
