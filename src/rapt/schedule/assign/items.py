"""The list of items, as the listing kernel hands it to the dealing kernel."""

from typing import Any, NamedTuple

import triton.language as tl

# A weight is cost << COST_SHIFT | tiles, so that one sum of weights gives a bucket's load and its tile count.
COST_SHIFT = tl.constexpr(16)
TILES_MASK = tl.constexpr((1 << 16) - 1)

# The entries of `Items.summary`.
ITEM_COUNT = tl.constexpr(0)
WORK = tl.constexpr(1)
IS_GREEDY = tl.constexpr(2)
SUMMARY_SIZE = 3


class Items(NamedTuple):
    """Parallel vectors with an entry for each item, in the order of dealing, and their summary."""

    summary: Any  # int64
    weights: Any  # int64
    requests: Any
    heads: Any
    tiles: Any
    partners: Any  # a pair's second tile, or -1
