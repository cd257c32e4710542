"""The planner's view of a request, as equal units of work, and the turning of units into stored items.

A request with one tile a head is a *stream*, bound by memory: its tiles share no keys, and each is a unit. Any other
request's tiles are paired, a long with a short, so that its units cost the same too. A unit is a row of *steps*: for
each of its tiles, the overhead and then one step a block.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import MaybeNone, Opaque, Pointer, Reach, reveal
from rapt.kernels.common.lengths import Batch, load_sequences
from rapt.kernels.common.mask import OVERLONG, Sequence, tile_blocks
from rapt.kernels.common.segments import segment_at
from rapt.kernels.common.tile_scheduler import NONE, Item, own_slots, paired_tile, store_items
from rapt.kernels.passes.prefixes.planning import Groups, Share, final_slot, with_groups


class Planning(NamedTuple):
    """The planner's arguments."""

    batch: Batch
    window: Reach
    kv_heads: Opaque
    tokens: Opaque
    tree_width: Opaque | None  # None without a tree mask
    most_tiles: Opaque
    assigned_capacity: Opaque
    slot_stride: Opaque
    overhead: Opaque
    least_stream_cost: Opaque
    most_stream_cost: Opaque
    items: Pointer
    cuts: Pointer
    assigned: Pointer
    padded: Pointer
    planned_for: Pointer | None
    groups: Groups | MaybeNone


class Requests(NamedTuple):
    sequence: Sequence
    tiles: tl.tensor  # of one head
    units: tl.tensor
    steps: tl.tensor  # of one unit; an estimate where the window bends the ramp
    share: Share


@triton.jit
def _own_blocks(plan: Planning, tile: tl.tensor, sequence: Sequence, share: Share, G: tl.constexpr) -> tl.tuple:
    first, end = tile_blocks(tile, sequence, plan.window, G)
    if plan.groups is not None:
        first, end = tl.where(share.is_group, 0, share.blocks), tl.where(share.is_group, share.blocks, end)
    return first, end


@triton.jit
def _blocks(plan: Planning, tile: tl.tensor, sequence: Sequence, share: Share, G: tl.constexpr) -> tl.tensor:
    first, end = _own_blocks(plan, tile, sequence, share, G)
    return end - first


@triton.jit
def survey(plan: Planning, request: tl.tensor, G: tl.constexpr) -> Requests:
    sequence = load_sequences(plan.batch, request, MARK_OVERLONG=True)
    if plan.tree_width is not None:
        kv_len = tl.where(sequence.q_len > reveal(plan.tree_width), OVERLONG, sequence.kv_len)
        sequence = Sequence(sequence.q_start, sequence.q_len, sequence.kv_start, kv_len)
    share = Share(request, request * 0, request * 0, request < 0)
    if plan.groups is not None:
        sequence, share = with_groups(plan.groups, reveal(plan.batch.requests), request, sequence, G)
    tiles = tl.cdiv(sequence.q_len * G.GROUP, G.BLOCK_M)
    shortest = _blocks(plan, tiles * 0, sequence, share, G)
    pair = shortest + _blocks(plan, tl.maximum(tiles - 1, 0), sequence, share, G)
    if G.WINDOWED:
        pair = tl.maximum(pair, 2 * _blocks(plan, tiles >> 1, sequence, share, G))
    kv_heads, overhead = reveal(plan.kv_heads), reveal(plan.overhead)
    units = tl.where(tiles == 1, kv_heads, (tiles * kv_heads + 1) >> 1)
    return Requests(sequence, tiles, units, tl.where(tiles == 1, shortest + overhead, pair + 2 * overhead), share)


@triton.jit
def _cut(
    step: tl.tensor, lead: tl.tensor, last: tl.tensor, first: tl.tensor, end: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """The block at which a unit's step falls in one of its tiles, whose blocks lie from step `lead` to `last`."""
    block = tl.minimum(tl.maximum(first + step - lead, first), end)
    if G.INVARIANT:
        _, below, above = segment_at(block, G)
        below, above = tl.maximum(below, first), tl.minimum(above, end)
        block = tl.where(block - below < above - block, below, above)
    return tl.where(step <= 0, first, tl.where(step >= last, end, block))


@triton.jit
def append_items(
    plan: Planning,
    at: tl.tensor,
    request: tl.tensor,
    unit: tl.tensor,
    second: tl.tensor,
    wanted: tl.tensor,
    left_out: tl.tuple | None,
    G: tl.constexpr,
) -> tl.tensor:
    """Stores a unit's first or second tile for each lane, from item `at` on, and returns how many there were.

    `left_out`, if given, counts the steps at each unit's start and at its end that other workers take.
    """
    requests = survey(plan, request, G)
    tiles = tl.maximum(requests.tiles, 1)
    head, tile, exists = paired_tile(unit, second, tiles, reveal(plan.kv_heads))
    head, tile = tl.where(tiles == 1, unit, head), tl.where(tiles == 1, 0, tile)
    wanted = wanted & tl.where(tiles == 1, ~second, exists)
    first, end = _own_blocks(plan, tile, requests.sequence, requests.share, G)
    start, stop = first, end
    slot = NONE if plan.groups is None else final_slot(plan.groups, requests.share, requests.sequence, head, tile, G)
    if left_out is not None:
        # A unit's steps are an estimate. The first tile ends where the second begins, whatever it still has left, so
        # that no cut falls inside both.
        second_blocks = tl.where(
            second, end - first, _blocks(plan, tiles - 1 - tile, requests.sequence, requests.share, G)
        )
        lead = tl.where(second, requests.steps - second_blocks, reveal(plan.overhead))
        last = tl.where(second | (tiles == 1), requests.steps, requests.steps - second_blocks)
        start = _cut(left_out[0], lead, last, first, end, G)
        stop = _cut(requests.steps - left_out[1], lead, last, first, end, G)
        wanted = wanted & (start < stop)
    index = at + tl.cumsum(wanted.to(tl.int32), 0) - 1
    if left_out is not None:
        slot = _note_cuts(plan, index, wanted & (start > first), wanted & (stop < end), start, stop, slot, G)
    item = Item(requests.share.table_row, head, tile, start, stop, slot, requests.sequence, index + 1)
    store_items(plan.items, index, item, wanted)
    return tl.sum(wanted.to(tl.int32), 0)


@triton.jit
def _note_cuts(
    plan: Planning,
    index: tl.tensor,
    continued: tl.tensor,
    unfinished: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    whole_slot: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """Tells the combine kernel of this worker's split tiles, and returns each item's slot."""
    worker, workers = tl.program_id(0), tl.num_programs(0)
    mine = plan.cuts + worker + index * 0
    tl.store(mine, index, unfinished & ~continued)
    if G.INVARIANT:
        tl.store(mine + workers, segment_at(start, G)[0], continued)
        tl.store(mine + 2 * workers, segment_at(tl.maximum(stop - 1, 0), G)[0] + 1, continued)
    else:
        tl.store(mine + 2 * workers, 1, continued)
    if plan.groups is not None:
        tl.store(mine + tl.where(continued, 4, 3) * workers, whole_slot, continued | unfinished)
    return tl.where(continued, own_slots(worker, workers, plan.slot_stride), tl.where(unfinished, worker, whole_slot))
