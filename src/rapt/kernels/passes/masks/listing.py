"""From the states of cells to one kernel's block lists."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Pointer, Reach, constants, entry, opaque, reveal, table, window_reach
from rapt.kernels.common.block_lists import (
    CELL,
    HIDDEN,
    PARTIAL,
    WHOLE,
    BlockLists,
    block_lists,
    entries_of,
    order_word,
    starts_of,
    to_entry,
)
from rapt.kernels.common.lengths import Batch, batch_record, load_sequences
from rapt.kernels.common.mask import Sequence, end_key, first_key
from rapt.kernels.common.pdl import launch_options
from rapt.kernels.common.tiles import tile_at
from rapt.kernels.passes.masks.config import MOST_SLICES, Walk
from rapt.problem.arithmetic import ceil_div
from rapt.problem.spec import Lengths, Listed, Problem
from rapt.runtime.launch import launch_kernel

_CHUNK = tl.constexpr(256)
_RANKED = tl.constexpr(16)
_SLICES = tl.constexpr(MOST_SLICES)


class Cuts(NamedTuple):
    """The constants of a `Walk`."""

    ROWS: tl.constexpr
    KEYS: tl.constexpr
    GROUP: tl.constexpr
    OVER_ROWS: tl.constexpr


class Lane(NamedTuple):
    request: tl.tensor
    first_head: tl.tensor
    heads: tl.tensor
    sequence: Sequence
    first_line: tl.tensor  # of the states


@triton.jit
def list_blocks(
    lists: BlockLists, sources: tl.tuple, batch: Batch, window: Reach, lane_heads: tl.tensor, C: Cuts
) -> None:
    """`sources` are the states of each of the call's masks."""
    own, blocks = tl.program_id(0), reveal(lists.blocks)
    number, tile = own // reveal(lists.tiles), own % reveal(lists.tiles)
    request, first_head = number // reveal(lists.heads), number % reveal(lists.heads) * reveal(lane_heads)
    if len(lists.packing) > 0:
        if C.OVER_ROWS:
            request, tile = tile_at(batch, batch.keys, tile, C.KEYS)
        else:
            request, tile = tile_at(batch, batch.queries, tile, C.ROWS, C.GROUP)
    sequence = load_sequences(batch, request)
    first_line = 0 if batch.queries.offsets is None else sequence.q_start // CELL + request
    lane = Lane(request, first_head, reveal(lane_heads), sequence, first_line)
    real_blocks = tl.cdiv(sequence.q_len * C.GROUP, C.ROWS) if C.OVER_ROWS else tl.cdiv(sequence.kv_len, C.KEYS)
    count = own * 0
    for first in range(0, blocks + 1, _CHUNK):
        block = tl.arange(0, _CHUNK) + first
        position = count + block * 0
        if first < real_blocks:
            first_half = _state(sources, lane, window, tile + block * 0, 0, block, C)
            second_half = _state(sources, lane, window, tile + block * 0, 1, block, C)
            listed = ((first_half != HIDDEN) | (second_half != HIDDEN)).to(tl.int32)
            position += tl.cumsum(listed, 0) - listed
            tl.store(entries_of(lists, own) + position, to_entry(block, first_half, second_half), listed != 0)
            count += tl.sum(listed, 0)
        tl.store(starts_of(lists, own) + block, position, block <= blocks)


@triton.jit
def _state(
    sources: tl.tuple, lane: Lane, window: Reach, tile: tl.tensor, HALF: tl.constexpr, block: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The state of each block, for one half of a tile."""
    ROWS: tl.constexpr = C.ROWS if C.OVER_ROWS else C.ROWS // 2
    KEYS: tl.constexpr = C.KEYS // 2 if C.OVER_ROWS else C.KEYS
    row, key = (block if C.OVER_ROWS else 2 * tile + HALF) * ROWS, (2 * tile + HALF if C.OVER_ROWS else block) * KEYS
    sequence = lane.sequence
    token, last_token = row // C.GROUP, tl.minimum((row + ROWS - 1) // C.GROUP, sequence.q_len - 1)
    last_key = tl.minimum(key + KEYS, sequence.kv_len) - 1
    start, end = first_key(token, sequence, window), end_key(last_token, sequence, window)
    real = (token <= last_token) & (key < end) & (last_key >= start)
    least, most = tl.where(real, WHOLE, HIDDEN), tl.zeros_like(block)
    for head in range(lane.first_head, lane.first_head + lane.heads):
        for down in tl.static_range(_most_cells(ROWS, C.GROUP)):
            line = lane.first_line + tl.minimum(token // CELL + down, last_token // CELL)
            for across in tl.static_range(_most_cells(KEYS, 1)):
                column = tl.minimum(key // CELL + across, last_key // CELL)
                # Cell by cell, so that lists along either axis name the same pairs: a fixed order waits for them all.
                state = tl.where((column * CELL < end) & (column * CELL + CELL > start), WHOLE, HIDDEN)
                for source in tl.static_range(len(sources)):
                    stored = tl.load(entry(sources[source], (lane.request, head, line, column)), real, HIDDEN)
                    state = tl.minimum(state, stored.to(tl.int32))
                least, most = tl.minimum(least, state), tl.maximum(most, state)
    return tl.where(least == most, least, PARTIAL)


@triton.constexpr_function
def _most_cells(rows: int, group: int) -> int:
    """Upper bound on the cells that a block of rows touches, if `group` rows share a token."""
    side = CELL.value * group
    return -(-rows // side) + (rows % side != 0 and side % rows != 0)


@triton.jit
def _counts(lists: BlockLists, lane: tl.tensor, tile: tl.tensor) -> tl.tensor:
    ends = starts_of(lists, lane * reveal(lists.tiles) + tile) + reveal(lists.blocks)
    return tl.load(ends, tile < reveal(lists.tiles), 2**31 - 1)


@triton.jit
def rank_tiles(lists: BlockLists, claims: Pointer) -> None:
    """Equal counts stay in order."""
    tl.store(claims + tl.arange(0, _SLICES), 0)
    tiles = reveal(lists.tiles)
    runs = (tiles + (_RANKED - 1)) // _RANKED
    lane, tile = tl.program_id(0) // runs, tl.program_id(0) % runs * _RANKED + tl.arange(0, _RANKED)
    own, rank = _counts(lists, lane, tile)[:, None], tl.zeros([_RANKED], tl.int32)
    for first in range(0, tiles, _CHUNK):
        other = tl.arange(0, _CHUNK) + first
        counts = _counts(lists, lane, other)[None, :]
        rank += tl.sum(((counts < own) | ((counts == own) & (other[None, :] < tile[:, None]))).to(tl.int32), 1)
    tl.store(order_word(lists, lane * tiles + rank), tile, tile < tiles)


def launch(
    problem: Problem, walk: Walk, sources: list[Tensor], lengths: Lengths, listed: Listed, claims: Tensor | None
) -> None:
    requests, heads, tiles, _ = listed.words.shape
    lists, lane_heads = block_lists(listed), opaque(problem.group if problem.masks_by_head else 1)
    arguments = tuple(map(table, sources)), batch_record(problem, lengths), window_reach(problem), lane_heads
    options = {"num_stages": 1, **launch_options(pdl=False, registers=None)}
    launch_kernel(list_blocks, (requests * heads * tiles,), lists, *arguments, constants(Cuts, *walk[:4]), **options)
    if walk.is_ranked:
        launch_kernel(rank_tiles, (requests * heads * ceil_div(tiles, _RANKED.value),), lists, claims, **options)
