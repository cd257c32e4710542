"""The list of items, as the listing kernel hands it to the bucketing kernel."""

from typing import NamedTuple

import triton.language as tl

from rapt.kernels.common.arguments import Pointer

# A weight is cost << COST_SHIFT | tiles. For the greedy rule, whose costs take all 31 bits, it is the cost alone.
COST_SHIFT = tl.constexpr(2)
TILES_MASK = tl.constexpr(3)

# The entries of `Items.summary`.
ITEM_COUNT = tl.constexpr(0)
WORK = tl.constexpr(1)
IS_GREEDY = tl.constexpr(2)
SUMMARY_SIZE = 3


class Items(NamedTuple):
    """Parallel int32 vectors with an entry for each item, in the order of assignment, and their summary."""

    summary: Pointer
    weights: Pointer
    requests: Pointer
    heads: Pointer
    tiles: Pointer
    partners: Pointer  # a pair's second tile, or -1
