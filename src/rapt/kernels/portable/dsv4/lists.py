"""Builds a step's row lists and plans for one kind of layer. A program takes one token.

What the earlier tokens of each sequence take up has a closed form, so no program waits for another's prefix sum.
"""

import triton
import triton.language as tl

from rapt.kernels.common.arguments import constants
from rapt.kernels.portable.dsv4.rotary import cos_sin
from rapt.problem.arithmetic import next_power_of_2
from rapt.problem.dsv4.records import Geometry, Listing
from rapt.runtime.launch import launch_kernel

TILE = tl.constexpr(256)


@triton.jit
def _rows_below(end: tl.tensor, most_entries: tl.tensor, G: tl.tuple) -> tl.tensor:
    """The rows in the slices of all positions below `end`."""
    rising = tl.minimum(end, G.window)
    rows = rising * (rising + 1) // 2 + (end - rising) * G.window
    if G.ratio > 0:
        rising = tl.minimum(end, most_entries.to(tl.int64) * G.ratio)
        groups = rising // G.ratio
        rows += groups * (groups - 1) // 2 * G.ratio + groups * (rising % G.ratio + 1) + (end - rising) * most_entries
    return rows


@triton.jit
def _survey(
    offsets: tl.tensor, starts: tl.tensor, batch: tl.tensor, token: tl.tensor, most_entries: tl.tensor, G: tl.tuple
) -> tl.tuple:
    """The token's sequence or -1, and what the tokens before it take: rows of the list, and rows of each plan."""
    owner = tl.full([], -1, tl.int32)
    rows, compressed, written = tl.zeros([], tl.int64), tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for first in range(0, batch, TILE):
        sequence = first + tl.arange(0, TILE)
        low = tl.load(offsets + sequence, sequence < batch, 0)
        high = tl.load(offsets + sequence + 1, sequence < batch, 0)
        start = tl.load(starts + sequence, sequence < batch, 0).to(tl.int64)
        before = tl.maximum(tl.minimum(token, high) - low, 0)
        owner = tl.maximum(owner, tl.max(tl.where((low <= token) & (token < high), sequence, -1)))
        rows += tl.sum(_rows_below(start + before, most_entries, G) - _rows_below(start, most_entries, G))
        if G.ratio > 0:
            compressed += tl.sum((start + before) // G.ratio - start // G.ratio)
            written += tl.sum(tl.maximum(before - tl.maximum(high - low - G.state_ring, 0), 0))
    return owner, rows, compressed, written


@triton.jit
def _plan(
    plan: tl.tensor, size: tl.tensor, row: tl.tensor, used: tl.tensor, wanted: tl.tensor, values: tl.tensor
) -> None:
    """Writes the token's row if it has one. No plan has more rows than tokens, so token i also pads row i."""
    field, own = tl.arange(0, 4), tl.program_id(0).to(tl.int64)
    tl.store(plan + row * 4 + field, values, wanted & (row < size))
    tl.store(plan + own * 4 + field, -1, (own >= used) & (own < size))


@triton.jit(
    do_not_specialize=[
        "batch",
        "stored",
        "table_width",
        "pool_rows",
        "most_entries",
        "listed",
        "room",
        "compress_rows",
        "write_rows",
    ],
    do_not_specialize_on_alignment=["offsets", "starts", "slots"],
)
def lists_kernel(
    lists: tl.tuple,
    offsets: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    turns: tl.tensor,
    batch: tl.tensor,
    stored: tl.tensor,
    table_width: tl.tensor,
    pool_rows: tl.tensor,
    most_entries: tl.tensor,
    listed: tl.tensor,  # most_entries, or 0 if the indexer lists them
    room: tl.tensor,
    compress_rows: tl.tensor,
    write_rows: tl.tensor,
    G: tl.tuple,
    PAIRS: tl.constexpr,
    PAIR_COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    owner, head, compressed, written = _survey(offsets, starts, batch, token, most_entries, G)
    real = owner >= 0
    nth = token - tl.load(offsets + owner, real, 0)
    position = tl.where(real, tl.load(starts + owner, real, 0) + nth, -1)
    slot = tl.load(slots + owner, real, -1)
    visible = tl.zeros([], tl.int32)
    if G.ratio > 0:
        visible = (position + 1) // G.ratio
    window = tl.minimum(position + 1, G.window)
    end = head + tl.minimum(visible, most_entries) + window
    tl.store(lists.offsets + token, 0, token == 0)
    tl.store(lists.offsets + token + 1, end)
    tl.store(lists.positions + token, position)
    tl.store(lists.slots + token, slot)
    tl.store(lists.visible + token, visible)

    pair = tl.arange(0, PAIR_COLUMNS)
    cos, sin = cos_sin(tl.maximum(position, 0), tl.load(turns + pair, pair < PAIRS, 0))
    tl.store(lists.rotations + token.to(tl.int64) * (2 * PAIRS) + pair, cos, pair < PAIRS)
    tl.store(lists.rotations + token.to(tl.int64) * (2 * PAIRS) + PAIRS + pair, sin, pair < PAIRS)

    fits = (head >= 0) & (end <= room)
    for first in range(0, window, TILE):
        back = first + tl.arange(0, TILE)
        row = tl.where(back > nth, slot * G.ring + (position - back) % G.ring, pool_rows + token - back)
        tl.store(lists.indices + end - 1 - back, row, (back < window) & fits)
    if G.ratio > 0:
        count = tl.minimum(visible, listed)
        for first in range(0, count, TILE):
            entry = first + tl.arange(0, TILE)
            known = (entry < count) & (entry // G.capacity < table_width) & (slot >= 0) & (slot < stored)
            block = tl.load(table + slot.to(tl.int64) * table_width + entry // G.capacity, known, -1)
            row = tl.where(block >= 0, stored * G.ring + block * G.capacity + entry % G.capacity, -1)
            tl.store(lists.indices + head + entry, row, (entry < count) & fits)

        _, _, all_compressed, all_written = _survey(offsets, starts, batch, tl.num_programs(0), most_entries, G)
        field, earlier = tl.arange(0, 4), tl.maximum(G.pooled - 1 - nth, 0)
        values = tl.where(field == 0, token, tl.where(field == 1, owner, tl.where(field == 2, position, earlier)))
        completes = real & ((position + 1) % G.ratio == 0)
        stays = real & (tl.load(offsets + owner + 1, real, 0) - token <= G.state_ring)
        _plan(lists.compress_plan, compress_rows, compressed, all_compressed, completes, values)
        _plan(lists.write_plan, write_rows, written, all_written, stays, values)


def build_lists(call: Listing) -> None:
    """Fills `call.lists`. `call` has tokens, if only padding."""
    lists = call.lists
    launch_kernel(
        lists_kernel,
        (lists.positions.shape[0],),
        lists,
        *call.sequences,
        call.table,
        call.turns,
        call.sequences.slots.shape[0],
        *call.table.shape,
        call.pool_rows,
        call.most_entries,
        0 if call.selects else call.most_entries,
        lists.indices.shape[0],
        lists.compress_plan.shape[0],
        lists.write_plan.shape[0],
        G=constants(Geometry, *call.geometry),
        PAIRS=call.turns.shape[0],
        PAIR_COLUMNS=next_power_of_2(call.turns.shape[0]),
        num_warps=4,
        enable_fp_fusion=False,
    )
