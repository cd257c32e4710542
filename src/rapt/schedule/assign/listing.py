"""The first kernel: lists the items in the order of dealing. Each request works out where its own go."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.chain import let_next_kernel_start
from rapt.schedule.assign import rules
from rapt.schedule.assign.items import COST_SHIFT, IS_GREEDY, ITEM_COUNT, WORK, Items

INT32_MAX = tl.constexpr(rules.INT32_MAX)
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
# One pass over the batch places LANES priorities: the run's, one below all others, and those of some singles.
LANES = tl.constexpr(8)
RUN_LANE = tl.constexpr(0)
END_LANE = tl.constexpr(1)
SINGLES_PER_PASS = tl.constexpr(6)
LOWEST_PRIORITY = tl.constexpr(-(1 << 40))


class Config(NamedTuple):
    """Every field is a `tl.constexpr`."""

    TILE_SIZE: Any
    CAUSAL: Any
    GREEDY: Any
    Q_IS_OFFSETS: Any
    KV_IS_OFFSETS: Any
    CHAINED: Any


class Batch(NamedTuple):
    q: Any
    q_stride: Any
    kv: Any
    kv_stride: Any
    size: Any
    max_tokens: Any


class Request(NamedTuple):
    """One request or a block of them."""

    rows: Any
    keys: Any  # int64
    tiles: Any
    spread: Any  # the classic cost of the last tile less that of the first


class Groups(NamedTuple):
    """How one head of a request is cut into items: tiles below `singles` go alone, and the rest make the run."""

    singles: Any
    run_items: Any
    run_priority: Any
    is_paired: Any


@triton.jit
def _read_length(
    values: tl.tensor, stride: tl.tensor, index: tl.tensor, present: tl.tensor, IS_OFFSETS: tl.constexpr
) -> tl.tensor:
    entry = values + index.to(tl.int64) * stride
    length = tl.load(entry, present, 0).to(tl.int64)
    if IS_OFFSETS:
        length = tl.load(entry + stride, present, 0).to(tl.int64) - length
    return tl.minimum(tl.maximum(length, 0), INT32_MAX)


@triton.jit
def _read_request(batch: Batch, index: tl.tensor, C: Config) -> Request:
    rows = _read_length(batch.q, batch.q_stride, index, index < batch.size, C.Q_IS_OFFSETS).to(tl.int32)
    keys = _read_length(batch.kv, batch.kv_stride, index, index < batch.size, C.KV_IS_OFFSETS)
    tiles = _tiles_in(rows, C)
    spread = tl.maximum(tiles - 1, 0) * (C.TILE_SIZE if C.CAUSAL else 0)
    return Request(rows, keys, tiles, spread)


@triton.jit
def _tiles_in(length: tl.tensor, C: Config) -> tl.tensor:
    """Rounds up. Takes 0 to 2**31 - 1, where unsigned 32-bit arithmetic is exact and far quicker than 64-bit."""
    return ((length.to(tl.uint32) + (C.TILE_SIZE - 1)) // C.TILE_SIZE).to(tl.int32)


@triton.jit
def _classic_cost(request: Request, tile: tl.tensor, C: Config) -> tl.tensor:
    """Negative for a causal tile before the first key."""
    return request.keys - (request.spread - tile * (C.TILE_SIZE if C.CAUSAL else 0))


@triton.jit
def _cost(request: Request, tile: tl.tensor, C: Config) -> tl.tensor:
    rows_after = tl.maximum(request.rows - tile * C.TILE_SIZE - C.TILE_SIZE, 0)
    visible = request.keys - (rows_after if C.CAUSAL else 0 * rows_after)
    return tl.where(visible > 0, visible + TILE_OVERHEAD, BLIND_TILE_COST)


@triton.jit
def _work(request: Request, C: Config) -> tl.tensor:
    """The sum of `_cost` over one head's tiles."""
    if C.CAUSAL:
        # The last tile sees every key. Those before it see an arithmetic sequence, from `most` down.
        most = tl.maximum(request.keys - (request.rows - request.spread), 0)
        terms = tl.minimum(_tiles_in(most, C), request.tiles - 1)
        visible = request.keys + (terms * (2 * most - (terms - 1) * C.TILE_SIZE) >> 1)
        seeing = terms + 1
    else:
        visible = request.keys * request.tiles
        seeing = request.tiles
    seeing = tl.where(request.keys > 0, seeing, 0).to(tl.int64)
    work = visible + seeing * TILE_OVERHEAD + (request.tiles - seeing) * BLIND_TILE_COST
    return tl.where(request.tiles > 0, work, 0)


@triton.jit
def _groups(request: Request, index: tl.tensor, work: tl.tensor, num_buckets: tl.tensor, C: Config) -> Groups:
    is_paired = request.spread > request.keys // FLAT_SPREAD
    paired = tl.minimum(request.tiles, _tiles_in(request.keys, C))
    pair_on_each = (request.keys + tl.maximum(request.keys - request.spread, 0) + 2 * TILE_OVERHEAD) * num_buckets
    quarter = tl.where((request.tiles >= SHORT_REQUEST_TILES) | (index % 4 == 0), (paired + 3) >> 2, 0)
    most_paired = tl.where(pair_on_each * QUARTER_SINGLE_BELOW > work, paired - quarter, paired)
    paired = tl.where(pair_on_each * HALF_SINGLE_BELOW > work, paired >> 1, most_paired)
    pairs = tl.where(pair_on_each * ALL_SINGLE_BELOW > work, 0, paired >> 1)
    singles = tl.where(is_paired, request.tiles - 2 * pairs, 0)
    above_last = tl.where(is_paired, _classic_cost(request, singles, C) + TILE_OVERHEAD, -(request.spread >> 1))
    return Groups(singles, tl.where(is_paired, pairs, request.tiles), request.keys + above_last, is_paired)


@triton.jit
def _survey(batch: Batch, own: tl.tensor, C: Config) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For one head: the batch's tiles, those of the requests before `own`, and the work."""
    rows = tl.zeros([BLOCK], tl.int64)
    work = tl.zeros([BLOCK], tl.int64)
    tiles = tl.zeros([BLOCK], tl.int32)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, batch.size, BLOCK):
        index = first + tl.arange(0, BLOCK)
        request = _read_request(batch, index, C)
        rows += request.rows
        work += _work(request, C)
        tiles += request.tiles
        earlier += tl.where(index < own, request.tiles, 0)
    # More rows than promised would overrun the list, so such a batch has no tiles.
    return tl.where(tl.sum(rows) <= batch.max_tokens, tl.sum(tiles), 0), tl.sum(earlier), tl.sum(work)


@triton.jit
def _count_ahead(
    batch: Batch, own: tl.tensor, priorities: tl.tensor, work: tl.tensor, num_buckets: tl.tensor, C: Config
) -> tl.tensor:
    """For one head: how many items come before each of request `own`'s `priorities`. Earlier requests win ties."""
    ahead = tl.zeros([LANES, BLOCK], tl.int32)
    for first in range(0, batch.size, BLOCK):
        index = first + tl.arange(0, BLOCK)[None, :]
        request = _read_request(batch, index, C)
        groups = _groups(request, index, work, num_buckets, C)
        wins_ties = (index < own).to(tl.int32)
        ahead += tl.where(groups.run_priority + wins_ties > priorities[:, None], groups.run_items, 0)
        if C.CAUSAL:
            lead = _classic_cost(request, groups.singles - 1, C) + wins_ties - priorities[:, None]
            ahead += _tiles_in(tl.minimum(tl.maximum(lead, 0), groups.singles * C.TILE_SIZE), C)
    return tl.sum(ahead, 1)


@triton.jit
def _store_items(
    items: Items,
    position: tl.tensor,
    cost: tl.tensor,
    own: tl.tensor,
    head: tl.tensor,
    tile: tl.tensor,
    partner: tl.tensor,
    mask: tl.tensor,
) -> None:
    tl.store(items.weights + position, (cost << COST_SHIFT) + tl.where(partner < 0, 1, 2), mask)
    tl.store(items.requests + position, own, mask)
    tl.store(items.heads + position, head, mask)
    tl.store(items.tiles + position, tile, mask)
    tl.store(items.partners + position, partner, mask)


@triton.jit
def _list_in_classic_order(
    items: Items, request: Request, earlier: tl.tensor, head_tiles: tl.tensor, num_heads: tl.tensor, C: Config
) -> None:
    own, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    for first in range(part * BLOCK, request.tiles * num_heads, parts * BLOCK):
        index = first + tl.arange(0, BLOCK)
        head, from_last = index // request.tiles, index % request.tiles
        tile = request.tiles - 1 - from_last
        cost = tl.maximum(_classic_cost(request, tile, C), 0)
        _store_items(items, head * head_tiles + earlier + from_last, cost, own, head, tile, -1, head < num_heads)


@triton.jit
def _list_by_cost(
    items: Items,
    batch: Batch,
    request: Request,
    work: tl.tensor,
    num_heads: tl.tensor,
    num_buckets: tl.tensor,
    C: Config,
) -> tl.tensor:
    """Returns the length of the whole list."""
    own, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    groups = _groups(request, own, work, num_buckets, C)
    lane = tl.arange(0, LANES)
    starts = tl.zeros([LANES], tl.int32)
    # Every part makes one pass at least, to learn where the run starts.
    first_single = part * SINGLES_PER_PASS
    for first in range(first_single, tl.maximum(groups.singles, first_single + 1), parts * SINGLES_PER_PASS):
        single = first + lane - (LANES - SINGLES_PER_PASS)
        priorities = tl.where(lane == END_LANE, LOWEST_PRIORITY, _classic_cost(request, single, C))
        priorities = tl.where(lane == RUN_LANE, groups.run_priority, priorities)
        starts = _count_ahead(batch, own, priorities, work, num_buckets, C) * num_heads
        if C.CAUSAL:
            cost = _cost(request, single, C)[:, None]
            for first_head in range(0, num_heads, BLOCK // LANES):
                heads = first_head + tl.arange(0, BLOCK // LANES)[None, :]
                mask = ((single >= first) & (single < groups.singles))[:, None] & (heads < num_heads)
                _store_items(items, starts[:, None] + heads, cost, own, heads, single[:, None], -1, mask)

    run_start = tl.sum(tl.where(lane == RUN_LANE, starts, 0))
    for first in range(part * BLOCK, groups.run_items * num_heads, parts * BLOCK):
        index = first + tl.arange(0, BLOCK)
        head, from_last = index // groups.run_items, index % groups.run_items
        tile = request.tiles - 1 - from_last
        partner = tl.where(groups.is_paired, groups.singles + from_last, -1)
        run_cost = _cost(request, tile, C) + tl.where(groups.is_paired, _cost(request, partner, C), 0)
        _store_items(items, run_start + index, run_cost, own, head, tile, partner, head < num_heads)
    return tl.sum(tl.where(lane == END_LANE, starts, 0))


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
    C: Config,
) -> None:
    """The grid is (requests, parts). A long request's parts share its items; a short one needs only the first."""
    let_next_kernel_start(C)
    own, part = tl.program_id(0), tl.program_id(1)
    batch = Batch(q, q_stride, kv, kv_stride, batch_size, max_tokens)
    request = _read_request(batch, own, C)
    writes_summary = (own == 0) & (part == 0)
    may_have_singles = (request.spread > 0) & (request.tiles > part * SINGLES_PER_PASS)
    if writes_summary | may_have_singles | (request.tiles.to(tl.int64) * num_heads > part * BLOCK):
        head_tiles, earlier, head_work = _survey(batch, own, C)
        count, work = head_tiles * num_heads, head_work * num_heads
        is_greedy = (count > num_buckets) & (count <= FEW_TILES)
        if count > 0:
            if C.GREEDY or is_greedy:
                _list_in_classic_order(items, request, earlier, head_tiles, num_heads, C)
            else:
                count = _list_by_cost(items, batch, request, work, num_heads, num_buckets, C)
        tl.store(items.summary + ITEM_COUNT, count, writes_summary)
        tl.store(items.summary + WORK, work, writes_summary)
        tl.store(items.summary + IS_GREEDY, is_greedy, writes_summary)
