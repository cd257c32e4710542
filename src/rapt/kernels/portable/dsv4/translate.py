"""Turns selected entries into pool rows. A program takes one tile of one token's picks."""

import triton
import triton.language as tl

from rapt.problem.arithmetic import ceil_div
from rapt.problem.dsv4.records import Translate
from rapt.problem.spec import INT32_MAX
from rapt.runtime.launch import launch_kernel

LAST_ROW = tl.constexpr(INT32_MAX)


@triton.jit(
    do_not_specialize=["table_row_stride", "batch", "table_width", "room", "base", "window"],
    do_not_specialize_on_alignment=["table", "positions", "offsets", "batch_ids", "skips", "out"],
)
def translate_kernel(
    picks: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    offsets: tl.tensor,
    batch_ids: tl.tensor,
    skips: tl.tensor,
    out: tl.tensor,
    table_row_stride: tl.tensor,
    table_column_stride: tl.tensor,
    out_stride: tl.tensor,
    topk: tl.tensor,
    batch: tl.tensor,
    table_width: tl.tensor,
    room: tl.tensor,
    base: tl.tensor,
    window: tl.tensor,
    CAPACITY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    # Loaded whether they are valid or not, so as not to wait for the slice's bounds.
    entry = tl.load(picks + token * topk + column, column < topk, -1)
    owner = tl.load(batch_ids + token).to(tl.int64)
    start = tl.minimum(tl.maximum(tl.load(offsets + token), 0), room).to(tl.int64)
    end = tl.minimum(tl.maximum(tl.load(offsets + token + 1), 0), room).to(tl.int64)
    if skips is None:
        skip = tl.minimum(tl.load(positions + token), window - 1) + 1
    else:
        skip = tl.minimum(tl.load(skips + token), room)
    valid = tl.minimum(end - start - tl.maximum(skip, 0), topk)
    wanted = (column < valid) & (owner >= 0) & (owner < batch)

    place = tl.minimum(entry // CAPACITY, table_width - 1).to(tl.int64)
    block = tl.load(table + owner * table_row_stride + place * table_column_stride, wanted & (entry >= 0), -1)
    row = base + tl.minimum(block, LAST_ROW).to(tl.int64) * CAPACITY + entry % CAPACITY
    row = tl.where((block >= 0) & (block <= LAST_ROW) & (row <= LAST_ROW), row, -1)
    tl.store(out + (start + column) * out_stride, row, wanted)


def translate(call: Translate, tile: int) -> None:
    """Writes the picks' pool rows. `call` is not empty, and `tile` is a power of two."""
    tokens, topk = call.picks.shape
    launch_kernel(
        translate_kernel,
        (tokens, ceil_div(topk, tile)),
        call.picks,
        call.table,
        call.positions,
        call.offsets,
        call.batch_ids,
        call.skips,
        call.out,
        *call.table.stride(),
        call.out.stride(0),
        topk,
        *call.table.shape,
        call.out.shape[0],
        call.base,
        call.window,
        CAPACITY=call.capacity,
        TILE=tile,
        num_warps=min(4, ceil_div(tile, 64)),
        enable_fp_fusion=False,
    )
