"""The first kernel: lists the items in the order of assignment. Each request works out where its own go."""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.pdl import pdl_launch_dependents
from rapt.problem import spec
from rapt.schedule.assign import rules
from rapt.schedule.assign.items import COST_SHIFT, IS_GREEDY, ITEM_COUNT, WORK, Items

INT32_MAX = tl.constexpr(spec.INT32_MAX)
MAX_KEYS = tl.constexpr(rules.MAX_KEYS)
MAX_WORK = tl.constexpr(rules.MAX_WORK)
TILE_OVERHEAD = tl.constexpr(rules.TILE_OVERHEAD)
BLIND_TILE_COST = tl.constexpr(rules.BLIND_TILE_COST)
FLAT_SPREAD = tl.constexpr(rules.FLAT_SPREAD)
ALL_SINGLE_BELOW = tl.constexpr(rules.ALL_SINGLE_BELOW)
HALF_SINGLE_BELOW = tl.constexpr(rules.HALF_SINGLE_BELOW)
QUARTER_SINGLE_BELOW = tl.constexpr(rules.QUARTER_SINGLE_BELOW)
SHORT_REQUEST_TILES = tl.constexpr(rules.SHORT_REQUEST_TILES)
FEW_TILES = tl.constexpr(rules.FEW_TILES)

# Requests read, and items written, at a time.
BLOCK = tl.constexpr(256)
# Singles placed by one pass over the batch.
LANES = tl.constexpr(8)


class ListingTraits(NamedTuple):
    TILE_SIZE: tl.constexpr
    CAUSAL: tl.constexpr
    GREEDY: tl.constexpr
    Q_IS_OFFSETS: tl.constexpr
    KV_IS_OFFSETS: tl.constexpr
    PDL: tl.constexpr


class Batch(NamedTuple):
    q: tl.tensor
    q_stride: tl.tensor
    kv: tl.tensor
    kv_stride: tl.tensor
    size: tl.tensor
    max_tokens: tl.tensor


class Request(NamedTuple):
    """One request or a block of them."""

    rows: tl.tensor
    keys: tl.tensor
    tiles: tl.tensor
    spread: tl.tensor  # the classic cost of the last tile less that of the first


class Groups(NamedTuple):
    """How one head of a request is cut into items: tiles below `singles` go alone, and the rest make the run."""

    singles: tl.tensor
    run_items: tl.tensor
    run_priority: tl.tensor
    is_paired: tl.tensor


@triton.jit
def _read_length(
    values: tl.tensor, stride: tl.tensor, index: tl.tensor, present: tl.tensor, IS_OFFSETS: tl.constexpr
) -> tl.tensor:
    entry = values + index.to(tl.int64) * stride
    start, end = 0, tl.load(entry, present, 0)
    if IS_OFFSETS:
        start, end = end, tl.load(entry + stride, present, 0)
    if end.dtype == tl.int32:  # the difference can exceed int32, but not uint32
        length = tl.minimum((tl.maximum(end, start) - start).to(tl.uint32), INT32_MAX)
    else:
        length = tl.minimum(tl.maximum(end - start, 0), INT32_MAX)
    return length.to(tl.int32)


@triton.jit
def _read_request(batch: Batch, index: tl.tensor, C: ListingTraits, MOST_KEYS: tl.constexpr = MAX_KEYS) -> Request:
    rows = _read_length(batch.q, batch.q_stride, index, index < batch.size, C.Q_IS_OFFSETS)
    keys = _read_length(batch.kv, batch.kv_stride, index, index < batch.size, C.KV_IS_OFFSETS)
    tiles = _tiles_in(rows, C)
    spread = tl.maximum(tiles - 1, 0) * (C.TILE_SIZE if C.CAUSAL else 0)
    return Request(rows, tl.minimum(keys, MOST_KEYS), tiles, spread)


@triton.jit
def _tiles_in(length: tl.tensor, C: ListingTraits) -> tl.tensor:
    """Rounds up. Takes 0 to 2**31 - 1, where unsigned 32-bit arithmetic is exact and far quicker than 64-bit."""
    return ((length.to(tl.uint32) + (C.TILE_SIZE - 1)) // C.TILE_SIZE).to(tl.int32)


@triton.jit
def _classic_cost(request: Request, tile: tl.tensor, C: ListingTraits) -> tl.tensor:
    """Negative for a causal tile before the first key."""
    return request.keys - (request.spread - tile * (C.TILE_SIZE if C.CAUSAL else 0))


@triton.jit
def _cost(request: Request, tile: tl.tensor, C: ListingTraits) -> tl.tensor:
    rows_after = tl.maximum(request.rows - tile * C.TILE_SIZE - C.TILE_SIZE, 0)
    visible = request.keys - (rows_after if C.CAUSAL else 0 * rows_after)
    return tl.where(visible > 0, visible + TILE_OVERHEAD, BLIND_TILE_COST)


@triton.jit
def _work(request: Request, C: ListingTraits) -> tl.tensor:
    """The sum of `_cost` over one head's tiles."""
    if C.CAUSAL:
        # The last tile sees every key. Those before it see an arithmetic sequence, from `most` down.
        most = tl.maximum(request.keys - (request.rows - request.spread), 0)
        terms = tl.minimum(_tiles_in(most, C), request.tiles - 1)
        visible = request.keys + (terms.to(tl.int64) * (2 * most - (terms - 1) * C.TILE_SIZE) >> 1)
        seeing = terms + 1
    else:
        visible = request.keys.to(tl.int64) * request.tiles
        seeing = request.tiles
    seeing = tl.where(request.keys > 0, seeing, 0).to(tl.int64)
    work = visible + seeing * TILE_OVERHEAD + (request.tiles - seeing) * BLIND_TILE_COST
    return tl.where(request.tiles > 0, work, 0)


@triton.jit
def _groups(request: Request, index: tl.tensor, work: tl.tensor, num_buckets: tl.tensor, C: ListingTraits) -> Groups:
    is_paired = request.spread > request.keys // FLAT_SPREAD
    paired = tl.minimum(request.tiles, _tiles_in(request.keys, C))
    pair_cost = request.keys + tl.maximum(request.keys - request.spread, 0) + 2 * TILE_OVERHEAD
    pair_on_each = pair_cost.to(tl.int64) * num_buckets
    quarter = tl.where((request.tiles >= SHORT_REQUEST_TILES) | (index % 4 == 0), (paired + 3) >> 2, 0)
    most_paired = tl.where(pair_on_each * QUARTER_SINGLE_BELOW > work, paired - quarter, paired)
    paired = tl.where(pair_on_each * HALF_SINGLE_BELOW > work, paired >> 1, most_paired)
    pairs = tl.where(pair_on_each * ALL_SINGLE_BELOW > work, 0, paired >> 1)
    singles = tl.where(is_paired, request.tiles - 2 * pairs, 0)
    above_last = tl.where(is_paired, _classic_cost(request, singles, C) + TILE_OVERHEAD, -(request.spread >> 1))
    return Groups(singles, tl.where(is_paired, pairs, request.tiles), request.keys + above_last, is_paired)


@triton.jit
def _survey(batch: Batch, C: ListingTraits) -> tuple[tl.tensor, tl.tensor]:
    """For one head: the batch's tiles, exact only up to FEW_TILES, and its work."""
    rows = tl.zeros([BLOCK], tl.int64)
    work = tl.zeros([BLOCK], tl.int64)
    tiles = tl.zeros([BLOCK], tl.int32)
    for first in range(0, batch.size, BLOCK):
        request = _read_request(batch, first + tl.arange(0, BLOCK), C)
        rows += request.rows
        work += _work(request, C)
        tiles += request.tiles
    # Packed, to share one reduction. The mask keeps a tile count that overflowed from changing the rows.
    sizes = (tl.minimum(rows, INT32_MAX) << 16) + (tl.minimum(tiles, FEW_TILES + 1) & 0xFF)
    sizes, work = tl.split(tl.sum(tl.join(sizes, work), 0))
    # More rows than promised would overrun the list, so such a batch has no tiles.
    return tl.where(sizes >> 16 <= batch.max_tokens, sizes & 0xFFFF, 0), work


@triton.jit
def _ahead(request: Request, groups: Groups, wins_ties: tl.tensor, priority: tl.tensor, C: ListingTraits) -> tl.tensor:
    """For one head: how many of a request's items come before an item of `priority`."""
    ahead = tl.where(groups.run_priority + wins_ties > priority, groups.run_items, 0)
    if C.CAUSAL:
        lead = _classic_cost(request, groups.singles - 1, C) + wins_ties - priority
        ahead += _tiles_in(tl.minimum(tl.maximum(lead, 0), groups.singles * C.TILE_SIZE), C)
    return ahead


@triton.jit
def _count_ahead(
    batch: Batch, priorities: tl.tensor, work: tl.tensor, num_buckets: tl.tensor, C: ListingTraits
) -> tl.tensor:
    """For one head: how many items come before each of this request's `priorities`. Earlier requests win ties."""
    ahead = tl.zeros([priorities.shape[0], BLOCK], tl.int32)
    for first in range(0, batch.size, BLOCK):
        index = first + tl.arange(0, BLOCK)[None, :]
        request = _read_request(batch, index, C)
        groups = _groups(request, index, work, num_buckets, C)
        ahead += _ahead(request, groups, (index < tl.program_id(0)).to(tl.int32), priorities[:, None], C)
    return tl.sum(ahead, 1)


@triton.jit
def _place_run(
    batch: Batch, priority: tl.tensor, work: tl.tensor, num_buckets: tl.tensor, C: ListingTraits
) -> tuple[tl.tensor, tl.tensor]:
    """For one head: how many items come before this request's run, and how many there are in all."""
    ahead = tl.zeros([BLOCK], tl.int32)
    count = tl.zeros([BLOCK], tl.int32)
    for first in range(0, batch.size, BLOCK):
        index = first + tl.arange(0, BLOCK)
        request = _read_request(batch, index, C)
        groups = _groups(request, index, work, num_buckets, C)
        ahead += _ahead(request, groups, (index < tl.program_id(0)).to(tl.int32), priority, C)
        count += groups.singles + groups.run_items
    ahead, count = tl.split(tl.sum(tl.join(ahead, count), 0))
    return ahead, count


@triton.jit
def _store_items(
    items: Items,
    position: tl.tensor,
    weight: tl.tensor,
    head: tl.tensor,
    tile: tl.tensor,
    partner: tl.tensor,
    mask: tl.tensor,
) -> None:
    tl.store(items.weights + position, weight, mask)
    tl.store(items.requests + position, tl.program_id(0), mask)
    tl.store(items.heads + position, head, mask)
    tl.store(items.tiles + position, tile, mask)
    tl.store(items.partners + position, partner, mask)


@triton.jit
def _list_in_classic_order(items: Items, batch: Batch, num_heads: tl.tensor, C: ListingTraits) -> tl.tensor:
    """Returns the length of the whole list."""
    own, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    tiles = tl.zeros([BLOCK], tl.int32)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, batch.size, BLOCK):
        index = first + tl.arange(0, BLOCK)
        other_tiles = _read_request(batch, index, C).tiles
        tiles += other_tiles
        earlier += tl.where(index < own, other_tiles, 0)
    head_tiles, start = tl.split(tl.sum(tl.join(tiles, earlier), 0))

    request = _read_request(batch, own, C, INT32_MAX)
    for first in range(part * BLOCK, request.tiles * num_heads, parts * BLOCK):
        index = first + tl.arange(0, BLOCK)
        head, from_last = index // request.tiles, index % request.tiles
        tile = request.tiles - 1 - from_last
        cost = tl.maximum(_classic_cost(request, tile, C), 0)
        _store_items(items, head * head_tiles + start + from_last, cost, head, tile, -1, head < num_heads)
    return head_tiles * num_heads


@triton.jit
def _first_single() -> tl.tensor:
    """Singles start from the last part and the run from the first, so that the two are placed at the same time."""
    return (tl.num_programs(1) - 1 - tl.program_id(1)) * LANES


@triton.jit
def _list_by_cost(
    items: Items,
    batch: Batch,
    request: Request,
    work: tl.tensor,
    num_heads: tl.tensor,
    num_buckets: tl.tensor,
    C: ListingTraits,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the length of the whole list, which only a first part is sure to know, and the work in its units."""
    own, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    groups = _groups(request, own, work, num_buckets, C)
    halvings = tl.zeros([], tl.int32)
    while work >> halvings > MAX_WORK:
        halvings += 1

    if C.CAUSAL:
        for first in range(_first_single(), groups.singles, parts * LANES):
            priorities = _classic_cost(request, first + tl.arange(0, LANES), C)
            # Broadcasting would do, but Triton then passes every store's pointers through shared memory.
            lane = tl.arange(0, BLOCK) % LANES
            start = tl.gather(_count_ahead(batch, priorities, work, num_buckets, C), lane, 0) * num_heads
            single = first + lane
            weight = (_cost(request, single, C) >> halvings << COST_SHIFT) + 1
            for first_head in range(0, num_heads, BLOCK // LANES):
                heads = first_head + tl.arange(0, BLOCK) // LANES
                mask = (single < groups.singles) & (heads < num_heads)
                _store_items(items, start + heads, weight, heads, single, -1, mask)

    count = tl.zeros([], tl.int32)
    if (part == 0) | (groups.run_items * num_heads > part * BLOCK):
        run_start, count = _place_run(batch, groups.run_priority, work, num_buckets, C)
        for first in range(part * BLOCK, groups.run_items * num_heads, parts * BLOCK):
            index = first + tl.arange(0, BLOCK)
            head, from_last = index // groups.run_items, index % groups.run_items
            tile = request.tiles - 1 - from_last
            partner = tl.where(groups.is_paired, groups.singles + from_last, -1)
            cost = _cost(request, tile, C) + tl.where(groups.is_paired, _cost(request, partner, C), 0)
            run_weight = (cost >> halvings << COST_SHIFT) + tl.where(groups.is_paired, 2, 1)
            _store_items(items, run_start * num_heads + index, run_weight, head, tile, partner, head < num_heads)
    return count * num_heads, (work >> halvings).to(tl.int32)


@triton.jit(
    do_not_specialize=["q_stride", "kv_stride", "batch_size", "max_tokens", "num_heads", "num_buckets"],
    do_not_specialize_on_alignment=["q", "kv"],
)
def list_items(
    items: Items,
    q: tl.tensor,
    q_stride: tl.tensor,
    kv: tl.tensor,
    kv_stride: tl.tensor,
    batch_size: tl.tensor,
    max_tokens: tl.tensor,
    num_heads: tl.tensor,
    num_buckets: tl.tensor,
    C: ListingTraits,
) -> None:
    """The grid is (requests, parts). A long request's parts share its items; a short one needs one or two."""
    pdl_launch_dependents(C)
    own, part = tl.program_id(0), tl.program_id(1)
    batch = Batch(q, q_stride, kv, kv_stride, batch_size, max_tokens)
    request = _read_request(batch, own, C)
    writes_summary = (own == 0) & (part == 0)
    may_have_singles = (request.spread > 0) & (request.tiles > _first_single())
    if writes_summary | may_have_singles | (request.tiles.to(tl.int64) * num_heads > part * BLOCK):
        head_tiles, head_work = _survey(batch, C)
        is_greedy = (head_tiles * num_heads > num_buckets) & (head_tiles * num_heads <= FEW_TILES)
        count, work = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
        if head_tiles > 0:
            if C.GREEDY or is_greedy:
                count = _list_in_classic_order(items, batch, num_heads, C)
            else:
                count, work = _list_by_cost(items, batch, request, head_work * num_heads, num_heads, num_buckets, C)
        tl.store(items.summary + ITEM_COUNT, count, writes_summary)
        tl.store(items.summary + WORK, work, writes_summary)
        tl.store(items.summary + IS_GREEDY, is_greedy, writes_summary)
