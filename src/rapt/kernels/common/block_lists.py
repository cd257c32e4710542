"""Block lists: for each tile of one axis, the blocks of the other that a call's masks do not hide.

A tile's list is a row of int32 words. Of n blocks, it holds

    order     1      of the lane's tiles by rising count, the one at this row's rank; only in a ranked table
    starts    n + 1  for each block, the position of the first entry at or after it
    entries   n      in rising order: 16 * block, plus two bits of state for each half of the tile

So a kernel turns any range of blocks, such as a window or a split, into a range of positions, and walks that. A *lane*
is a request and a KV head; those that share their masks share their lists. Packed requests number their tiles by the
places of `tiles.py`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import MaybeNone, Opaque, Pointer, opaque, reveal
from rapt.problem.functions import code
from rapt.problem.spec import Listed

CELL = tl.constexpr(code.CELL)
HIDDEN, PARTIAL, WHOLE = map(tl.constexpr, (code.HIDDEN, code.PARTIAL, code.WHOLE))


class BlockLists(NamedTuple):
    data: Pointer
    requests: Opaque
    heads: Opaque
    tiles: Opaque
    blocks: Opaque
    packing: tuple[Opaque, ...]  # if the tiles' axis is packed, the rows of a token and those of a tile; or empty


def block_lists(listed: Listed | None) -> BlockLists | MaybeNone:
    if listed is None:
        return None
    words, packing = listed
    requests, heads, tiles, width = words.shape
    sizes = opaque(requests), opaque(heads), opaque(tiles), opaque(width // 2 - 1)
    return BlockLists(words, *sizes, tuple(map(opaque, packing)))


@triton.jit
def _clamped(index: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.cast(index, tl.uint32), (reveal(count) - 1).to(tl.uint32)).to(tl.int32)


@triton.jit
def list_of(lists: BlockLists, request: tl.tensor, start: tl.tensor, head: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """The number of a tile's list, for a request that is stored from `start` on. A vacant tile gets another's."""
    if len(lists.packing) > 0:
        tile += start * reveal(lists.packing[0]) // reveal(lists.packing[1]) + request
    lane = _clamped(request, lists.requests) * reveal(lists.heads) + _clamped(head, lists.heads)
    return lane * reveal(lists.tiles) + _clamped(tile, lists.tiles)


@triton.jit
def order_word(lists: BlockLists, own: tl.tensor) -> tl.tensor:
    return lists.data + tl.cast(own, tl.int64) * (2 * reveal(lists.blocks) + 2)


@triton.jit
def starts_of(lists: BlockLists, own: tl.tensor) -> tl.tensor:
    return order_word(lists, own) + 1


@triton.jit
def entries_of(lists: BlockLists, own: tl.tensor) -> tl.tensor:
    return starts_of(lists, own) + reveal(lists.blocks) + 1


@triton.jit
def position_of(lists: BlockLists, own: tl.tensor, block: tl.tensor) -> tl.tensor:
    return tl.load(starts_of(lists, own) + tl.minimum(tl.maximum(block, 0), reveal(lists.blocks)))


@triton.jit
def to_entry(block: tl.tensor, first_state: tl.tensor, second_state: tl.tensor) -> tl.tensor:
    return block * 16 + second_state * 4 + first_state


@triton.jit
def block_of(entry: tl.tensor) -> tl.tensor:
    return entry >> 4


@triton.jit
def state_of(entry: tl.tensor, half: tl.tensor) -> tl.tensor:
    return entry >> 2 * half & 3


@triton.jit
def is_whole(entry: tl.tensor) -> tl.tensor:
    return entry & 15 == to_entry(0, WHOLE, WHOLE)


@triton.jit
def has_partial_half(entry: tl.tensor) -> tl.tensor:
    return entry & to_entry(0, PARTIAL, PARTIAL) != 0


@triton.jit
def block_at(lists: BlockLists | None, own: tl.tensor, position: tl.tensor) -> tl.tuple:
    """The block at a position, and whether the mask must be evaluated there. Without lists, positions are blocks."""
    if lists is None:
        block, is_partial = position, True
    else:
        entry = tl.load(entries_of(lists, own) + position)
        block, is_partial = block_of(entry), ~is_whole(entry)
    return block, is_partial


@triton.jit
def own_positions(
    lists: BlockLists | None, request: tl.tensor, start: tl.tensor, head: tl.tensor, tile: tl.tensor, blocks: tl.tuple
) -> tl.tuple:
    """A tile's list, and the position of each of `blocks` in it."""
    own = 0
    if lists is not None:
        own = list_of(lists, request, start, head, tile)
        blocks = [position_of(lists, own, block) for block in blocks]
    return own, blocks
