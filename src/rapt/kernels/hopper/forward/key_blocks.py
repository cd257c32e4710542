"""How the producers and the consumers walk a work tile's blocks of keys, from the last to the first.

Without block lists a *position* is a block. With them it is a position in the tile's list, whose entries are at most a
cell wide. A wider block joins any two, so that a mask of small blocks wastes no keys. A tile's last block is filled up
with a hidden cell past the end of the keys, which reads as zeros. Those of `passes.quantize` are never joined.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import reveal
from rapt.kernels.common.block_lists import CELL, HIDDEN, PARTIAL, block_of, entries_of, state_of, to_entry
from rapt.kernels.common.params import FwdParams


@gluon.constexpr_function
def cells_per_block(joins: bool, keys: int) -> int:
    """The positions that a block takes."""
    return max(keys // CELL.value, 1) if joins else 1


@gluon.jit
def count_blocks(first: gl.tensor, end: gl.tensor, CELLS: gl.constexpr) -> gl.tensor:
    """A tile that sees nothing gets a block all the same, and so writes its zeros."""
    return gl.maximum((end - first + (CELLS - 1)) // CELLS, 1)


@gluon.jit
def entry_at(args: FwdParams, own: gl.tensor, position: gl.tensor, first: gl.tensor) -> gl.tensor:
    filler = to_entry(reveal(args.lists.blocks), HIDDEN, HIDDEN)
    return gl.load(entries_of(args.lists, own) + position, position >= first, filler)


@gluon.jit
def block_at(args: FwdParams, own: gl.tensor, position: gl.tensor, first: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """The block that ends at a position, as its entries. They are left as loaded, so that the loads have time."""
    entries: gl.tuple = (position,)
    if args.lists is not None:
        entries = (entry_at(args, own, position, first),)
        if cells_per_block(G.JOINS_CELLS, G.BLOCK_N) == 2:
            entries = entry_at(args, own, position - 1, first), entries[0]
    return entries


@gluon.jit
def keys_of(args: FwdParams, block: gl.tuple, G: gl.constexpr) -> gl.tuple:
    return [(entry if args.lists is None else block_of(entry)) * (G.BLOCK_N // len(block)) for entry in block]


@gluon.jit
def states_of(args: FwdParams, block: gl.tuple, WARPGROUP: gl.constexpr) -> gl.tuple:
    return [gl.to_tensor(PARTIAL) if args.lists is None else state_of(entry, WARPGROUP) for entry in block]
