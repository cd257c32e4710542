"""The backward epilogue: where a block's dK and dV go, and their way there.

The consumers leave them in a store pipeline and go on to the next block, while the warps of `reducer` write them out.
Two kinds go straight from the registers: a share's fp32 sums, for which there is no room, and a partial block, which
lies at the bottom of its buffer, while TMA cannot leave out the top of a box that it stores.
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
from rapt.kernels.gluon.ptx import aligned_rows
from rapt.kernels.gluon.smem_views import strip
from rapt.kernels.hopper.backward.postprocess import top_row
from rapt.kernels.hopper.backward.tile_scheduler import Block
from rapt.kernels.hopper.common.scoring import Scoring
from rapt.runtime.gluon_compat import reinterpret, thread_barrier, tma_store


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
    thread_barrier()  # Triton would add it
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
    stores: gl.tuple, count: gl.tensor, block: Block, target: tma.tensor_descriptor, DIM: gl.constexpr
) -> None:
    """Writes out what `stage_gradient` left."""
    WIDTH: gl.constexpr = stores[0].buffers.shape[2]
    at = gl.minimum(block.request, target.shape[0] - 1), block.kv_head, block.sequence.kv_start + block.key
    consumer_wait(stores[0], count)
    fence_async_shared()
    for column in gl.static_range(0, DIM, PANEL):
        panel = strip(stores[column // WIDTH], count, 0, column % WIDTH // PANEL, target.block_shape[2], 4)
        tma_store(target, at + (gl.to_tensor(column),), panel)  # noqa: RUF005
    tma.store_wait(0)
    consumer_release(stores[0], count)


@gluon.jit
def store_gradients(outputs: Outputs, gradients: gl.tuple, block: Block, ROW: gl.constexpr, S: gl.constexpr) -> None:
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
    if sums.dtype == target.data.dtype.element_ty:
        starts += block.share.to(gl.int64) * share_rows * DIM
    starts = aligned_rows(starts)
    columns = FIRST_COLUMN + gl.arange(0, sums.shape[1], gl.SliceLayout(0, LAYOUT))
    gl.store(starts + columns[None, :], sums, (key >= block.key)[:, None] & (columns < DIM)[None, :])
