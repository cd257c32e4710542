"""One row of a tile that is split into many parts, as the sum of them all."""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import reveal
from rapt.kernels.common.pdl import pdl_wait
from rapt.kernels.common.softmax import LOG2_E, NO_KEY_YET
from rapt.kernels.common.tile_scheduler import Partials


class RowSum(NamedTuple):
    out: tl.tensor  # [1, columns]
    row_max: tl.tensor
    row_sum: tl.tensor


@triton.jit
def no_parts(COLUMNS: tl.constexpr) -> RowSum:
    return RowSum(tl.zeros([1, COLUMNS], tl.float32), tl.full([1], NO_KEY_YET, tl.float32), tl.zeros([1], tl.float32))


@triton.jit
def add_parts(
    total: RowSum,
    partials: Partials,
    cuts: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    row: tl.tensor,
    PARTS: tl.constexpr,
    G: tl.constexpr,
    S: tl.constexpr,
) -> RowSum:
    """Adds a row's parts from the workers `first` to `last`, PARTS at a time."""
    workers, columns = tl.num_programs(0), tl.arange(0, S.COLUMNS)
    out, row_max, row_sum = total
    for lowest in range(first, last + 1, PARTS):
        part = lowest + tl.arange(0, PARTS)
        # A worker between the first and the last may have got no block.
        exists = (part == first) | (tl.load(cuts + 2 * workers + part, part <= last, 0) != 0)
        # The slots have a stride of 1 here, so offsets fit 32 bits, which halves this loop's code.
        at = tl.where(part == first, part, workers + part) * reveal(partials.rows) + row
        pdl_wait(G)
        lse = tl.load(partials.lse + at, exists, float("-inf"))
        stored = exists[:, None] & (columns < S.V_DIM)[None, :]
        outs = tl.load(partials.out + (at[:, None] * S.V_DIM + columns[None, :]), stored, 0.0)
        new_row_max = tl.maximum(row_max, tl.max(lse))
        weights, row_scale = tl.exp2((lse - new_row_max) * LOG2_E), tl.exp2((row_max - new_row_max) * LOG2_E)
        out = out * row_scale[:, None] + tl.sum(outs * weights[:, None], 0)[None, :]
        row_max, row_sum = new_row_max, row_sum * row_scale + tl.sum(weights)
    return RowSum(out, row_max, row_sum)
