"""From the states of cells to one kernel's block lists."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Table, constants, entry, opaque, reveal, table
from rapt.kernels.common.block_lists import BlockLists, block_lists, entries_of, order_word, starts_of
from rapt.kernels.passes.masks.classify import CELL, HIDDEN, WHOLE
from rapt.kernels.passes.masks.config import Walk
from rapt.problem.arithmetic import ceil_div
from rapt.problem.spec import Problem
from rapt.runtime.launch import launch_kernel

_CHUNK = tl.constexpr(128)
_RANKED = tl.constexpr(32)


class Cut(NamedTuple):
    """An axis's tiles: SIZE rows each, of which GROUP share a token."""

    SIZE: tl.constexpr
    GROUP: tl.constexpr


@triton.jit
def _cells(tile: tl.tensor, length: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The first and the last cell that a tile touches."""
    last = tl.minimum((tile * C.SIZE + C.SIZE - 1) // C.GROUP, length - 1)
    return tile * C.SIZE // C.GROUP // CELL, last // CELL


@triton.jit
def list_blocks(lists: BlockLists, states: Table, sizes: tl.tuple, HELD: Cut, WALKED: Cut) -> None:
    """`states` has the held axis third. `sizes` are the heads of a lane, and the lengths of the two axes."""
    own, blocks = tl.program_id(0), reveal(lists.blocks)
    lane, tile = own // reveal(lists.tiles), own % reveal(lists.tiles)
    request, first_head = lane // reveal(lists.heads), lane % reveal(lists.heads) * reveal(sizes[0])
    first_line, last_line = _cells(tile, reveal(sizes[1]), HELD)
    count = own * 0
    for first in range(0, blocks + 1, _CHUNK):
        block = tl.arange(0, _CHUNK) + first
        first_cell, last_cell = _cells(tl.minimum(block, blocks - 1), reveal(sizes[2]), WALKED)
        least, most = tl.full([_CHUNK], WHOLE, tl.int32), tl.full([_CHUNK], HIDDEN, tl.int32)
        for head in range(first_head, first_head + reveal(sizes[0])):
            for line in range(first_line, last_line + 1):
                for cell in tl.static_range(WALKED.SIZE // CELL + 2):
                    at = entry(states, (request, head, line, tl.minimum(first_cell + cell, last_cell)))
                    state = tl.load(at).to(tl.int32)
                    least, most = tl.minimum(least, state), tl.maximum(most, state)
        is_listed = (most != HIDDEN) & (block < blocks)
        listed = is_listed.to(tl.int32)
        position = count + tl.cumsum(listed, 0) - listed
        tl.store(starts_of(lists, own) + block, position, block <= blocks)
        tl.store(entries_of(lists, own) + position, 2 * block + (least != WHOLE).to(tl.int32), is_listed)
        count += tl.sum(listed, 0)
    tl.store(entries_of(lists, own) + blocks, 2 * blocks)


@triton.jit
def _counts(lists: BlockLists, lane: tl.tensor, tile: tl.tensor) -> tl.tensor:
    ends = starts_of(lists, lane * reveal(lists.tiles) + tile) + reveal(lists.blocks)
    return tl.load(ends, tile < reveal(lists.tiles), 2**31 - 1)


@triton.jit
def rank_tiles(lists: BlockLists) -> None:
    """Equal counts stay in order, so a causal window's ramp survives."""
    tiles = reveal(lists.tiles)
    runs = (tiles + (_RANKED - 1)) // _RANKED
    lane, tile = tl.program_id(0) // runs, tl.program_id(0) % runs * _RANKED + tl.arange(0, _RANKED)
    own, rank = _counts(lists, lane, tile)[:, None], tl.zeros([_RANKED], tl.int32)
    for first in range(0, tiles, _CHUNK):
        other = tl.arange(0, _CHUNK) + first
        counts = _counts(lists, lane, other)[None, :]
        rank += tl.sum(((counts < own) | ((counts == own) & (other[None, :] < tile[:, None]))).to(tl.int32), 1)
    tl.store(order_word(lists, lane * tiles + rank), tile, tile < tiles)


_OPTIONS = {"num_stages": 1, "enable_fp_fusion": False}


def launch(problem: Problem, walk: Walk, states: Tensor, words: Tensor) -> None:
    cuts = constants(Cut, walk.rows, walk.group), constants(Cut, walk.keys, 1)
    lengths = problem.q_rows, problem.kv_rows
    if walk.over_rows:
        states, cuts, lengths = states.transpose(2, 3), cuts[::-1], lengths[::-1]
    requests, heads, tiles, _ = words.shape
    sizes = tuple(map(opaque, (problem.group if problem.masks_by_head else 1, *lengths)))
    lists = block_lists(words)
    launch_kernel(list_blocks, (requests * heads * tiles,), lists, table(states), sizes, *cuts, **_OPTIONS)
    if walk.is_ranked:
        launch_kernel(rank_tiles, (requests * heads * ceil_div(tiles, _RANKED.value),), lists, **_OPTIONS)
