"""The backward tile scheduler: a program takes a block of keys against the Q tiles in its window and its list."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import MaybeNone, Opaque, Reach, reveal
from rapt.kernels.common.block_lists import BlockLists, block_of, entries_of, list_of, order_word, own_positions
from rapt.kernels.common.lengths import Batch, load_sequences
from rapt.kernels.common.mask import Sequence, end_token, first_token, without_keyless_tail
from rapt.kernels.common.tiles import first_place, tile_at
from rapt.kernels.hopper.backward.config import BWD_BLOCK_M

BLOCK_M = gl.constexpr(BWD_BLOCK_M)


class Grid(NamedTuple):
    """A *lane* is a KV head, or one share of its group; without offsets, of one request."""

    batch: Batch
    window: Reach
    lanes: Opaque  # of all requests
    request_lanes: Opaque
    places: Opaque  # key blocks of one lane
    closing: Opaque  # the last lanes, which go out together, first blocks first
    shares: Opaque  # of one group
    group: Opaque
    lists: BlockLists | MaybeNone


class Block(NamedTuple):
    request: gl.tensor
    kv_head: gl.tensor
    share: gl.tensor
    first_head: gl.tensor
    heads: gl.tensor
    key: gl.tensor
    sequence: Sequence  # without the last tokens, if they see no key
    first_token: gl.tensor  # that sees any key
    first_place: gl.tensor  # of the request's query tiles
    end_tile: gl.tensor  # or that tile's position in `entries`
    steps: gl.tensor
    previous_end_tile: gl.tensor  # of the block before this one, which visits every earlier tile that this one does
    entries: gl.tuple  # a pointer to those of its block list, if it has one; a kernel cannot return None


class Place(NamedTuple):
    """A step's Q tile."""

    token: gl.tensor
    head: gl.tensor


class ListedPlace(NamedTuple):
    """Likewise, with a block list. The entry is left as it was loaded, so that the load has a step to arrive."""

    position: gl.tensor
    head: gl.tensor
    entry: gl.tensor


@gluon.jit
def _tiles(key: gl.tensor, sequence: Sequence, grid: Grid, BLOCK_N: gl.constexpr) -> gl.tuple:
    first = first_token(key, sequence, grid.window)
    end = end_token(gl.minimum(key + BLOCK_N, sequence.kv_len) - 1, sequence, grid.window)
    any_pair = (key < sequence.kv_len) & (first < end)
    return gl.where(any_pair, first // BLOCK_M, 0), gl.where(any_pair, gl.cdiv(end, BLOCK_M), 0)


@gluon.jit
def own_block(
    grid: Grid, started: gl.tensor | None, BLOCK_N: gl.constexpr, WINDOWED: gl.constexpr, IS_RANKED: gl.constexpr
) -> Block:
    """Lanes go out one by one, so that a lane's blocks meet the same rows in L2. Under a causal window the first blocks
    take longest, so the closing lanes start those together, and leave short ones to level the end.

    In a fixed order, programs wait for those of lower numbers. So they count off in `started`: CUDA does not promise to
    start them by index.
    """
    number = gl.program_id(0) if started is None else gl.atomic_add(started, 1, sem="relaxed")
    places, single = reveal(grid.places), reveal(grid.lanes) - reveal(grid.closing)
    first_lane = gl.minimum(number // places, single)
    width = gl.where(first_lane < single, 1, reveal(grid.closing))
    within = number - first_lane * places
    lane = first_lane + within % width
    place = lane // reveal(grid.request_lanes) * places + within // width
    lane %= reveal(grid.request_lanes)
    request, block = tile_at(grid.batch, grid.batch.keys, place, BLOCK_N)
    if IS_RANKED:
        last = reveal(grid.lists.tiles) - 1
        block = gl.load(
            order_word(grid.lists, list_of(grid.lists, request, 0, lane // reveal(grid.shares), last - block))
        )
    sequence = load_sequences(grid.batch, request)
    if WINDOWED:  # only then can it change anything, and under Triton 3.9 it costs registers
        sequence = without_keyless_tail(sequence, grid.window)
    first_tile, end_tile = _tiles(block * BLOCK_N, sequence, grid, BLOCK_N)
    previous_end_tile = 0
    if started is not None and grid.lists is None:
        # Offsets that go backwards can leave a block without a program, and waiting for that one would hang.
        previous = tile_at(grid.batch, grid.batch.keys, gl.maximum(place - 1, 0), BLOCK_N)
        follows = (previous[0] == request) & (previous[1] == block - 1)
        previous_end_tile = gl.where(follows, _tiles((block - 1) * BLOCK_N, sequence, grid, BLOCK_N)[1], 0)
    shares, group = reveal(grid.shares), reveal(grid.group)
    kv_head, share = lane // shares, lane % shares
    # The first shares take a head more, if the group does not divide evenly.
    fewest, extra = group // shares, group % shares
    heads = fewest + (share < extra).to(gl.int32)
    entries: gl.tuple = ()
    if grid.lists is not None:
        own, positions = own_positions(grid.lists, request, sequence.kv_start, kv_head, block, (first_tile, end_tile))
        first_tile, end_tile = positions
        entries = (entries_of(grid.lists, own),)
    return Block(
        request,
        kv_head,
        share,
        kv_head * group + share * fewest + gl.minimum(share, extra),
        heads,
        block * BLOCK_N,
        sequence,
        first_token(0, sequence, grid.window),
        first_place(grid.batch.queries, request, BLOCK_M),
        end_tile,
        (end_tile - first_tile) * heads,
        previous_end_tile,
        entries,
    )


@gluon.jit
def step_at(block: Block, step: gl.tensor) -> gl.tuple:
    """A step's query tile and head. From the last tile down, so that all blocks of a lane meet the same rows in L2."""
    tiles_done = step // block.heads
    tile = block.end_tile - 1 - tiles_done
    if len(block.entries) > 0:
        tile = block_of(gl.load(block.entries[0] + tile))
    return tile, block.first_head + step - tiles_done * block.heads


@gluon.jit
def opening_place(block: Block) -> gl.tuple:
    if len(block.entries) == 0:
        return Place((block.end_tile - 1) * BLOCK_M, block.first_head)
    else:
        return _listed_place(block, block.end_tile - 1, block.first_head)


@gluon.jit
def next_place(block: Block, place: gl.tuple) -> gl.tuple:
    """The order of `step_at`, without its division."""
    last_head = place.head == block.first_head + block.heads - 1
    if len(block.entries) == 0:
        token = gl.where(last_head, place.token - BLOCK_M, place.token)
        return Place(token, gl.where(last_head, block.first_head, place.head + 1))
    else:
        head = gl.where(last_head, block.first_head, place.head + 1)
        return _listed_place(block, place.position - last_head.to(gl.int32), head)


@gluon.jit
def _listed_place(block: Block, position: gl.tensor, head: gl.tensor) -> ListedPlace:
    """Position -1, after the last step, is still a word of the list."""
    return ListedPlace(position, head, gl.load(block.entries[0] + position))


@gluon.jit
def token_of(block: Block, place: gl.tuple) -> gl.tensor:
    return place.token if len(block.entries) == 0 else block_of(place.entry) * BLOCK_M


@gluon.jit
def turn_at(block: Block, turns: BlockLists | None, tile: gl.tensor, BLOCK_N: gl.constexpr) -> gl.tuple:
    """The block's rank in the fixed order of a Q tile's sums, and whether it has to wait for the one before."""
    if turns is None:
        return block.key // BLOCK_N, tile < block.previous_end_tile
    else:
        rank = own_positions(turns, block.request, 0, block.kv_head, tile, (block.key // BLOCK_N,))[1][0]
        return rank, rank > 0
