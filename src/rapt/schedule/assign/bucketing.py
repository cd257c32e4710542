"""The second kernel: assigns the listed items to buckets and writes the result.

Where an item goes is known only once every bucket's count is. To save a third launch, all programs make the same
assignment, and each notes and then writes only its own share of the list.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.pdl import pdl_wait
from rapt.problem import spec
from rapt.schedule.assign import rules
from rapt.schedule.assign.items import COST_SHIFT, IS_GREEDY, ITEM_COUNT, TILES_MASK, WORK, Items
from rapt.schedule.assign.records import TileAssignment

INT32_MAX = tl.constexpr(spec.INT32_MAX)
CAP_MARGIN = tl.constexpr(rules.CAP_MARGIN)
SAMPLED_ITEMS = tl.constexpr(rules.SAMPLED_ITEMS)
SAMPLE_STEP = tl.constexpr(rules.SAMPLE_STEP)
MATCHED_LAYERS = tl.constexpr(rules.MATCHED_LAYERS)
MATCHED_SHARE = tl.constexpr(rules.MATCHED_SHARE)
STUB_SHARE = tl.constexpr(rules.STUB_SHARE)

# Entries of the result written at a time.
BLOCK = tl.constexpr(256)


class BucketingTraits(NamedTuple):
    GREEDY: tl.constexpr
    BUCKETS: tl.constexpr  # `num_buckets` rounded up to a power of two
    LAYERS: tl.constexpr  # assigned at a time; even, so that each batch of layers starts in the same direction
    PDL: tl.constexpr


class Share(NamedTuple):
    """The items that this program writes, and where it notes each one's place in its bucket << 32 | its bucket."""

    places: tl.tensor
    first: tl.tensor
    end: tl.tensor


@triton.jit
def _assign_greedily(
    items: Items, share: Share, count: tl.tensor, num_buckets: tl.tensor, BUCKETS: tl.constexpr
) -> tl.tensor:
    """Returns each bucket's number of tiles."""
    bucket = tl.arange(0, BUCKETS)
    # Loads are kept relative to the lightest, and so never exceed one tile's cost.
    loads = tl.zeros([BUCKETS], tl.int32)
    tiles = tl.zeros([BUCKETS], tl.int32)
    for index in range(count):
        cost = tl.load(items.weights + index)
        loads -= tl.min(tl.where(bucket < num_buckets, loads, INT32_MAX))
        takes = bucket == tl.min(tl.where(loads == 0, bucket, BUCKETS))
        is_own = (index >= share.first) & (index < share.end)
        tl.store(share.places + index + 0 * bucket, (tiles.to(tl.int64) << 32) | bucket, takes & is_own)
        loads += tl.where(takes, cost, 0)
        tiles += takes.to(tl.int32)
    return tiles


@triton.jit
def _last(values: tl.tensor) -> tl.tensor:
    """The last of a running sum: the total, for fewer instructions than a reduction takes."""
    return tl.sum(tl.gather(values, tl.full([1], values.shape[0] - 1, tl.int32), 0))


@triton.jit
def _rank(
    loads: tl.tensor, keys: tl.tensor, num_buckets: tl.tensor, BUCKETS: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Each bucket's place in order of load, the lowest first on a tie. `keys` is this program's scratch."""
    bucket = tl.arange(0, BUCKETS)
    key = loads.to(tl.int64) * BUCKETS + bucket
    tl.store(keys + bucket, key)
    tl.debug_barrier()
    rank = tl.zeros([BUCKETS], tl.int32)
    for first in range(0, num_buckets, ROWS):
        other = first + tl.arange(0, ROWS)[None, :]
        other_key = tl.load(keys + other, other < num_buckets, INT32_MAX * BUCKETS)
        rank += tl.sum((other_key < key[:, None]).to(tl.int32), 1)
    tl.debug_barrier()  # the next round overwrites the keys
    return rank


@triton.jit
def _assign_layers(
    items: Items,
    share: Share,
    loads: tl.tensor,
    tiles: tl.tensor,
    seat: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    cap: tl.tensor,
    BUCKETS: tl.constexpr,
    LAYERS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Assigns items `start` to `end` back and forth over seats 0 to `width`, until a layer would break the cap.

    The first layer is assigned whatever it costs, so every round advances. Returns loads, tiles and the next item.
    """
    # Triton spreads a gather's first axis over threads, so with buckets first each thread sums its own layers.
    layer = tl.arange(0, LAYERS)[None, :]
    offset = layer * width + tl.where(layer % 2 == 0, seat[:, None], width - 1 - seat[:, None])
    limit = tl.where(seat < width, end, -INT32_MAX)[:, None]  # an unseated bucket's index can be negative
    cursor = start
    depth = tl.full([], LAYERS, tl.int32)
    while (depth == LAYERS) & (cursor < end):
        index = cursor + offset
        weights = tl.load(items.weights + index, index < limit, 0)
        room = tl.where(seat < width, cap - loads, 0)[:, None]
        first_over = tl.min(tl.where(tl.cumsum(weights >> COST_SHIFT, 1) > room, layer, LAYERS), 1)
        depth = tl.maximum(tl.min(first_over), (cursor == start).to(tl.int32))
        weights = tl.where(layer < depth, weights, 0)
        sizes = weights & TILES_MASK
        if (cursor < share.end) & (cursor + depth * width > share.first):
            place = (tiles[:, None] + tl.cumsum(sizes, 1) - sizes).to(tl.int64) << 32
            is_own = (sizes != 0) & (index >= share.first) & (index < share.end)
            tl.store(share.places + index, place | tl.arange(0, BUCKETS)[:, None], is_own)
        loads += tl.sum(weights >> COST_SHIFT, 1)
        tiles += tl.sum(sizes, 1)
        cursor = tl.minimum(cursor + depth * width, end)
    return loads, tiles, cursor


@triton.jit
def _opening_width(items: Items, count: tl.tensor, target: tl.tensor, num_buckets: tl.tensor) -> tl.tensor:
    layers = tl.where(count < 3 * num_buckets, 2, 3)
    stub = count - layers * num_buckets
    has_stub = (stub > 0) & (stub <= num_buckets // STUB_SHARE)
    last_cost = tl.load(items.weights + count - 1, has_stub, 0) >> COST_SHIFT
    return num_buckets - tl.where((layers + 1) * last_cost > target, stub, 0)


@triton.jit
def _assign_in_rounds(
    items: Items,
    share: Share,
    keys: tl.tensor,
    count: tl.tensor,
    work: tl.tensor,
    sample: tl.tensor,
    num_buckets: tl.tensor,
    BUCKETS: tl.constexpr,
    LAYERS: tl.constexpr,
) -> tl.tensor:
    """Returns each bucket's number of tiles. `sample` holds the weights that the cap must start above."""
    exists = tl.arange(0, BUCKETS) < num_buckets
    loads = tl.zeros([BUCKETS], tl.int32)
    tiles = tl.zeros([BUCKETS], tl.int32)
    target = (work + work // CAP_MARGIN) // num_buckets
    cap = tl.maximum(target, tl.max(sample) >> COST_SHIFT)
    cursor = tl.zeros([], tl.int32)
    while cursor < count:
        end = count
        if cursor == 0:
            seat, width = tl.arange(0, BUCKETS), _opening_width(items, count, target, num_buckets)
        else:
            next_cost = tl.load(items.weights + cursor) >> COST_SHIFT
            lightest = tl.min(tl.where(exists, loads, INT32_MAX))
            cap = tl.maximum(cap, lightest + next_cost)
            if (count - cursor <= MATCHED_LAYERS * num_buckets) & (next_cost > cap // MATCHED_SHARE):
                seat = tl.where(exists, _rank(loads, keys, num_buckets, BUCKETS, 2 * LAYERS), num_buckets)
                has_item = exists & (cursor + seat < count)
                cost = tl.load(items.weights + cursor + seat, has_item, 0) >> COST_SHIFT
                # Seating stops at a bucket so heavy that the lightest had better take a second item.
                width = tl.min(tl.where(has_item & (loads <= lightest + cost), num_buckets, seat))
                end = cursor + width
            else:
                seated = exists & (loads + tl.maximum(next_cost, (cap - lightest) >> 1) <= cap)
                seats_taken = tl.cumsum(seated.to(tl.int32))
                seat, width = tl.where(seated, seats_taken - 1, num_buckets), _last(seats_taken)
        loads, tiles, cursor = _assign_layers(
            items, share, loads, tiles, seat, width, cursor, end, cap, BUCKETS, LAYERS
        )
    return tiles


@triton.jit
def _store_entries(
    result: TileAssignment, position: tl.tensor, tile: tl.tensor, head: tl.tensor, request: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(result.tiles + position, tile, mask)
    tl.store(result.heads + position, head, mask)
    tl.store(result.batches + position, request, mask)


@triton.jit
def _write_share(result: TileAssignment, items: Items, share: Share, starts: tl.tensor) -> None:
    for first in range(share.first, share.end, BLOCK):
        index = first + tl.arange(0, BLOCK)
        mask = index < share.end
        place = tl.load(share.places + index, mask, 0)
        head, request = tl.load(items.heads + index, mask), tl.load(items.requests + index, mask)
        tile, partner = tl.load(items.tiles + index, mask), tl.load(items.partners + index, mask, -1)
        position = tl.gather(starts, place.to(tl.int32), 0) + (place >> 32).to(tl.int32)
        _store_entries(result, position, tile, head, request, mask)
        _store_entries(result, position + 1, partner, head, request, partner >= 0)


@triton.jit(do_not_specialize=["capacity", "num_buckets"])
def assign_items(
    result: TileAssignment,
    items: Items,
    places: tl.tensor,
    keys: tl.tensor,
    capacity: tl.tensor,
    num_buckets: tl.tensor,
    C: BucketingTraits,
) -> None:
    BUCKETS: tl.constexpr = C.BUCKETS
    pdl_wait(C)
    program, programs = tl.program_id(0), tl.num_programs(0)
    # Masked by the capacity, so as not to wait for the count.
    sampled = tl.arange(0, SAMPLED_ITEMS // SAMPLE_STEP) * SAMPLE_STEP
    sample = tl.load(items.weights + sampled, sampled < capacity, 0)
    count = tl.load(items.summary + ITEM_COUNT)
    work, is_greedy = tl.load(items.summary + WORK), tl.load(items.summary + IS_GREEDY) != 0
    share_size = tl.cdiv(count, programs)
    share = Share(places, program * share_size, tl.minimum((program + 1) * share_size, count))
    if C.GREEDY or is_greedy:
        tiles = _assign_greedily(items, share, count, num_buckets, BUCKETS)
    else:
        own_keys, sample = keys + program * BUCKETS, tl.where(sampled < count, sample, 0)
        tiles = _assign_in_rounds(items, share, own_keys, count, work, sample, num_buckets, BUCKETS, C.LAYERS)

    bucket, ends = tl.arange(0, BUCKETS), tl.cumsum(tiles)
    tl.store(result.work_indptr, 0, program == 0)
    tl.store(result.work_indptr + 1 + bucket, ends, (bucket < num_buckets) & (program == 0))
    tl.debug_barrier()  # other threads read the places
    _write_share(result, items, share, ends - tiles)
    for first in range(_last(ends) + program * BLOCK, capacity, programs * BLOCK):
        unused = first + tl.arange(0, BLOCK)
        _store_entries(result, unused, -1, -1, -1, unused < capacity)
