"""The warps that move the forward kernel's queries and output, one for each consumer."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from rapt.kernels.common.arguments import View
from rapt.kernels.common.params import FwdParams
from rapt.kernels.common.tile_scheduler import NONE, WorkTile
from rapt.kernels.gluon.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    init_barriers,
    pipeline_init_wait,
    producer_acquire,
    producer_commit,
)
from rapt.kernels.gluon.ptx import keep_loop_rolled
from rapt.kernels.gluon.row_copy import load_strip, query_pointers, store_strip, strip_pointers
from rapt.kernels.gluon.smem_views import statistic
from rapt.kernels.hopper.common.fp8 import half_dtype, narrow_queries
from rapt.kernels.hopper.forward.eight_bit.params import EightBitParams
from rapt.kernels.hopper.forward.eight_bit.queries import load_eight_bit_queries
from rapt.kernels.hopper.forward.params import Queries, first_value_column
from rapt.kernels.hopper.forward.tile_scheduler import WARPGROUP_M, posted_scale, posted_tile
from rapt.runtime.gluon_compat import thread_barrier

_STRIP_ROWS = gl.constexpr(8)


@gluon.jit
def load_q_store_o(
    args: FwdParams,
    eight: EightBitParams,
    scheduler: Pipeline,
    queries: Queries,
    WARPGROUP: gl.constexpr,
    G: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Brings a consumer its queries, and takes away the output that it leaves in the same buffer."""
    init_barriers(queries.parts[0])
    pipeline_init_wait(S.THREADS)
    FIRST_ROW: gl.constexpr = WARPGROUP * WARPGROUP_M
    number = 0
    loading, storing = True, True
    while storing:
        if number >= S.Q_STAGES:
            done = posted_tile(scheduler, number - S.Q_STAGES)
            _store_output(args.results.out, done, queries.parts[0], number, FIRST_ROW, G, S)
            consumer_release(scheduler, number - S.Q_STAGES)
            storing = done.next != NONE
        if loading:
            consumer_wait(scheduler, number)
            tile = posted_tile(scheduler, number)
            if S.EIGHT_BIT:
                load_eight_bit_queries(args, eight, tile, queries, number, FIRST_ROW, G, S)
            else:
                _load_queries(args, tile, queries.parts, number, FIRST_ROW, G, S)
            if S.IS_FP8:
                _narrow(queries, number, _real_strips(tile, FIRST_ROW, G), posted_scale(scheduler, number, 0), S)
            fence_async_shared()
            thread_barrier()
            producer_commit(queries.parts[0], number)
            loading = tile.next != NONE
        number += 1


@gluon.jit
def _real_strips(tile: WorkTile, FIRST_ROW: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    return gl.cdiv(gl.minimum(tile.sequence.q_len * G.GROUP - tile.row - FIRST_ROW, WARPGROUP_M), _STRIP_ROWS)


@gluon.jit
def _load_queries(
    args: FwdParams,
    tile: WorkTile,
    q_pipe: gl.tuple,
    count: gl.tensor,
    FIRST_ROW: gl.constexpr,
    G: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Loads Q. Strips past the request's end stay stale: no row affects another, and these are never stored."""
    for index in range(_real_strips(tile, FIRST_ROW, G)):
        keep_loop_rolled()
        source = query_pointers(args, tile, FIRST_ROW + index * _STRIP_ROWS, _STRIP_ROWS, G)
        load_strip(source, q_pipe, count, index, S.DIM)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _narrow(queries: Queries, count: gl.tensor, strips: gl.tensor, k_scale: gl.tensor, S: gl.constexpr) -> None:
    thread_barrier()
    for index in range(gl.cdiv(strips * _STRIP_ROWS, 16)):
        keep_loop_rolled()
        factors = narrow_queries(queries.parts, count, index, k_scale, half_dtype(S.IS_BF16))
        statistic(queries.factors, count, index, 16).store(factors)


@gluon.jit
def _store_output(
    out: View,
    tile: WorkTile,
    q_pipe: Pipeline,
    count: gl.tensor,
    FIRST_ROW: gl.constexpr,
    G: gl.constexpr,
    S: gl.constexpr,
) -> None:
    strips = gl.where(tile.slot == NONE, _real_strips(tile, FIRST_ROW, G), 0)
    producer_acquire(q_pipe, count)
    if out.data.dtype.element_ty != gl.float32:  # which the consumer stores by itself
        for index in range(strips):
            keep_loop_rolled()
            thread_barrier()  # free within one warp, and keeps LLVM from unrolling the loop
            target = strip_pointers(out, tile, FIRST_ROW + index * _STRIP_ROWS, _STRIP_ROWS, G)
            store_strip(target, q_pipe, count, index, first_value_column(S), S.V_WIDTH, S.V_DIM)
