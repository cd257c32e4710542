"""The forward epilogue: what a consumer does with a work tile's accumulator."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.params import FwdParams
from rapt.kernels.common.results import (
    Results,
    Rows,
    combine_after,
    conclude,
    nan_if_overlong,
    store_partial,
    store_partial_lse,
    tile_rows,
)
from rapt.kernels.common.tile_scheduler import NONE, Partials, WorkTile
from rapt.kernels.gluon.ptx import pinned, pinned_table, scheduling_fence
from rapt.kernels.hopper.common.accumulator import accumulator_layout
from rapt.kernels.hopper.forward.params import first_value_column, half_dtype
from rapt.runtime.gluon_compat import forestall_fence, thread_barrier


@gluon.jit
def epilogue(
    out: gl.tensor,
    normaliser: gl.tensor,
    lse: gl.tensor,
    args: FwdParams,
    tile: WorkTile,
    staging: gl.shared_memory_descriptor,
    WARPGROUP: gl.constexpr,
    G: gl.constexpr,
    S: gl.constexpr,
) -> gl.tensor:
    """Leaves a final result in `staging`, or a partial one in its slot.

    Returns the spent accumulator: were the caller to keep the old one, it could not be scaled in place.
    """
    ROWS: gl.constexpr = out.shape[0]
    ROW: gl.constexpr = gl.SliceLayout(1, out.type.layout)
    if args.work.items is not None:
        normaliser, lse = nan_if_overlong(tile.sequence, normaliser, lse)
    out = out * gl.convert_layout(normaliser, ROW)[:, None]
    lse = gl.convert_layout(lse, ROW)
    rows = tile_rows(tile.row, WARPGROUP * ROWS + gl.arange(0, ROWS, ROW), tile.head, tile.sequence, G)
    if G.INVARIANT:
        if tile.source != NONE:
            out, lse = _combine_columns(_pinned_partials(args), tile.source, rows, 0, out, lse, S)
            thread_barrier()  # all have read the LSE that is overwritten below
    if tile.slot == NONE:
        lse_table = None if args.results.lse is None else pinned_table(args.results.lse)
        sinks = None if args.results.sinks is None else pinned_table(args.results.sinks)
        out = out * conclude(Results(args.results.out, lse_table, sinks), tile.request, tile.sequence, rows, lse)
        staging.store(out.to(half_dtype(S.IS_BF16)).to(staging.dtype, bitcast=True))
        forestall_fence()
    elif args.work.partials is not None:
        partials = _pinned_partials(args)
        columns = first_value_column(S) + gl.arange(0, S.V_WIDTH, gl.SliceLayout(0, out.type.layout))
        store_partial(partials, tile.slot, rows, columns, out, S.V_DIM)
        store_partial_lse(partials, tile.slot, rows, lse)
    return out


@gluon.jit
def _pinned_partials(args: FwdParams) -> Partials:
    partials = args.work.partials
    return Partials(partials.out, partials.lse, pinned(partials.rows), partials.stride)


@gluon.jit
def _combine_columns(
    partials: Partials,
    slot: gl.tensor,
    rows: Rows,
    FIRST: gl.constexpr,
    out: gl.tensor,
    lse: gl.tensor,
    S: gl.constexpr,
) -> gl.tuple:
    ROWS: gl.constexpr = out.shape[0]
    COLUMNS: gl.constexpr = out.shape[1]
    LAYOUT: gl.constexpr = out.type.layout
    # A wide accumulator leaves registers to load only a part of the earlier result at a time.
    if COLUMNS * S.V_WIDTH <= 8192:
        columns = FIRST + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
        ROW: gl.constexpr = gl.SliceLayout(1, LAYOUT)
        own_rows = Rows(*[gl.convert_layout(field, ROW, True) for field in rows])
        combined, joint = combine_after(
            partials, slot, own_rows, columns, out, gl.convert_layout(lse, ROW, True), S.V_DIM
        )
        joint = gl.convert_layout(joint, lse.type.layout, True)
        scheduling_fence(slot)
    else:
        HALF: gl.constexpr = accumulator_layout(COLUMNS // 2)
        left, right = out.reshape([ROWS, 2, COLUMNS // 2]).permute([0, 2, 1]).split()
        left, joint = _combine_columns(partials, slot, rows, FIRST, gl.convert_layout(left, HALF, True), lse, S)
        right = gl.convert_layout(right, HALF, True)
        right, _ = _combine_columns(partials, slot, rows, FIRST + COLUMNS // 2, right, lse, S)
        combined = gl.convert_layout(gl.join(left, right).permute([0, 2, 1]).reshape([ROWS, COLUMNS]), LAYOUT, True)
    return combined, joint
