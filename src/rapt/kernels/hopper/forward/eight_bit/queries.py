"""The part of the warps of `row_io`: 8-bit queries, and the terms beside them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from rapt.kernels.common.arguments import locate
from rapt.kernels.common.descales import Descales, score_descale, value_descale
from rapt.kernels.common.params import FwdParams
from rapt.kernels.common.results import tile_rows
from rapt.kernels.common.tile_scheduler import WorkTile
from rapt.kernels.gluon.byte_tiles import BYTE_PANEL, byte_strip
from rapt.kernels.gluon.pipeline import Pipeline
from rapt.kernels.gluon.ptx import aligned_rows, keep_loop_rolled, pinned
from rapt.kernels.gluon.smem_views import statistic
from rapt.kernels.hopper.forward.eight_bit.params import (
    FIRST_MEAN,
    OUTPUT_FACTOR,
    SCORE_FACTOR,
    SCORE_OFFSET,
    EightBitParams,
)
from rapt.kernels.hopper.forward.params import Queries, first_value_column, narrow_count
from rapt.kernels.hopper.forward.tile_scheduler import WARPGROUP_M
from rapt.kernels.passes.quantize.layout import QuantizedParams, locate_mean
from rapt.runtime.gluon_compat import async_load, thread_barrier

_ROWS = gl.constexpr(8)  # of a strip
_VECTOR = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@gluon.constexpr_function
def _strip_layout(width: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 16], [8, 4] if width == 64 else [4, 8], [1, 1], [1, 0])


@gluon.jit
def load_eight_bit_queries(
    args: FwdParams,
    eight: EightBitParams,
    tile: WorkTile,
    queries: Queries,
    count: gl.tensor,
    FIRST_ROW: gl.constexpr,
    G: gl.constexpr,
    S: gl.constexpr,
) -> None:
    strips = gl.cdiv(gl.minimum(tile.sequence.q_len * G.GROUP - tile.row - FIRST_ROW, WARPGROUP_M), _ROWS)
    for index in range(strips):
        keep_loop_rolled()
        _start_strip(args, tile, queries.narrow, narrow_count(queries, count), index, FIRST_ROW, G, S)
    async_copy.commit_group()
    of_kv_head = WorkTile(tile.request, tile.head // S.SHARING, *tile[2:])
    if S.INT8_SCORES:
        _load_terms(eight.stored, tile, queries.factors, count, FIRST_ROW, G)
        if S.FP8_WEIGHTS:
            _load_means(eight.stored, of_kv_head, queries.factors, count, S)
        async_copy.wait_group(0)
    else:
        _apply_descales(eight.descales, of_kv_head, queries, count, S)


@gluon.jit
def _start_strip(
    args: FwdParams,
    tile: WorkTile,
    q_pipe: Pipeline,
    count: gl.tensor,
    index: gl.tensor,
    FIRST_ROW: gl.constexpr,
    G: gl.constexpr,
    S: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = _strip_layout(S.K_WIDTH)
    COLUMNS: gl.constexpr = min(S.K_WIDTH, BYTE_PANEL)
    in_tile = FIRST_ROW + index * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))
    rows = tile_rows(tile.row, in_tile, tile.head, tile.sequence, G)
    starts = aligned_rows(locate(args.q, tile.request, tile.sequence.q_start + rows.token, rows.head))
    for panel in gl.static_range(S.K_WIDTH // COLUMNS):
        columns = panel * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        target = byte_strip(q_pipe, count, panel, index, _ROWS)
        async_load(target, starts + columns, rows.real[:, None] & (columns < S.DIM))


@gluon.jit
def _load_terms(
    stored: QuantizedParams, tile: WorkTile, terms: Pipeline, count: gl.tensor, FIRST_ROW: gl.constexpr, G: gl.constexpr
) -> None:
    rows = tile_rows(tile.row, FIRST_ROW + gl.arange(0, WARPGROUP_M, _VECTOR), tile.head, tile.sequence, G)
    pointers = locate(stored.q_terms, tile.request, tile.sequence.q_start + rows.token, rows.head)
    factors, offsets = gl.load(pointers, rows.real, 1.0), gl.load(pointers + 1, rows.real, 0.0)
    statistic(terms, count, SCORE_FACTOR, WARPGROUP_M).store(factors)
    statistic(terms, count, SCORE_OFFSET, WARPGROUP_M).store(offsets)


@gluon.jit
def _load_means(stored: QuantizedParams, tile: WorkTile, terms: Pipeline, count: gl.tensor, S: gl.constexpr) -> None:
    columns = first_value_column(S) + gl.arange(0, S.V_WIDTH, _VECTOR)
    pointers = locate_mean(stored.v_means, stored, tile.request, tile.head, S.V_DIM) + columns
    means = gl.load(pointers, (columns < S.V_DIM) & (tile.sequence.kv_len > 0), 0.0)
    statistic(terms, count, FIRST_MEAN // S.V_WIDTH, S.V_WIDTH).store(means)


@gluon.jit
def _apply_descales(descales: Descales, tile: WorkTile, queries: Queries, count: gl.tensor, S: gl.constexpr) -> None:
    """The softmax needs a positive factor, so the queries take the sign of one that is not."""
    factor = gl.to_tensor(score_descale(descales, tile))
    ones = gl.full([WARPGROUP_M], 1.0, gl.float32, _VECTOR)
    statistic(queries.factors, count, SCORE_FACTOR, WARPGROUP_M).store(
        ones * gl.where(factor == 0, 1.0, gl.abs(factor))
    )
    statistic(queries.factors, count, OUTPUT_FACTOR, WARPGROUP_M).store(ones * value_descale(descales, tile))
    async_copy.wait_group(0)
    if factor <= 0:
        thread_barrier()
        for index in range(pinned(WARPGROUP_M // _ROWS * max(S.K_WIDTH // BYTE_PANEL, 1))):
            keep_loop_rolled()
            rows = byte_strip(queries.narrow, narrow_count(queries, count), 0, index, _ROWS)
            bits = rows.load(_strip_layout(S.K_WIDTH)).to(gl.int8, bitcast=True)
            rows.store(gl.where(factor == 0, 0, bits ^ -128).to(gl.int8).to(rows.dtype, bitcast=True))
