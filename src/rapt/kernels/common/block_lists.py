"""Block lists: for each tile of one axis, the blocks of the other that a call's masks do not hide.

A tile's list is a row of int32 words. Of n blocks, it holds

    order     1      of the lane's tiles by rising count, the one at this row's rank; only in a ranked table
    starts    n + 1  for each block, the position of the first entry at or after it
    entries   n + 1  2 * block, plus 1 if the mask must be evaluated, in rising order; at position n, block n

So a kernel turns any range of blocks, such as a window or a split, into a range of positions, and walks that. A *lane*
is a request and a KV head; those that share their masks share their lists.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import MaybeNone, Opaque, Pointer, opaque, reveal


class BlockLists(NamedTuple):
    data: Pointer
    requests: Opaque
    heads: Opaque
    tiles: Opaque
    blocks: Opaque


def block_lists(words: Tensor | None) -> BlockLists | MaybeNone:
    if words is None:
        return None
    requests, heads, tiles, width = words.shape
    return BlockLists(words, *map(opaque, (requests, heads, tiles, (width - 3) // 2)))


@triton.jit
def _clamped(index: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.cast(index, tl.uint32), (reveal(count) - 1).to(tl.uint32)).to(tl.int32)


@triton.jit
def list_of(lists: BlockLists, request: tl.tensor, head: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """The number of a tile's list. A vacant work item gets some other tile's."""
    lane = _clamped(request, lists.requests) * reveal(lists.heads) + _clamped(head, lists.heads)
    return lane * reveal(lists.tiles) + _clamped(tile, lists.tiles)


@triton.jit
def order_word(lists: BlockLists, own: tl.tensor) -> tl.tensor:
    return lists.data + tl.cast(own, tl.int64) * (2 * reveal(lists.blocks) + 3)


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
def block_at(lists: BlockLists | None, own: tl.tensor, position: tl.tensor) -> tl.tuple:
    """The block at a position, and whether the mask must be evaluated there. Without lists, positions are blocks."""
    if lists is None:
        block, is_partial = position, True
    else:
        entry = tl.load(entries_of(lists, own) + position)
        block, is_partial = entry >> 1, (entry & 1) == 1
    return block, is_partial


@triton.jit
def own_positions(
    lists: BlockLists | None, request: tl.tensor, head: tl.tensor, tile: tl.tensor, blocks: tl.tuple
) -> tl.tuple:
    """A tile's list, and the position of each of `blocks` in it."""
    own = 0
    if lists is not None:
        own = list_of(lists, request, head, tile)
        blocks = [position_of(lists, own, block) for block in blocks]
    return own, blocks
