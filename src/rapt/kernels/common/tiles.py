"""Numbers a ragged batch's tiles with no prefix table. `places.py` is the host's side.

With offsets, request r's tiles of T rows take the *places* from `start_r // T + r` on: the spare place that each
request adds makes room for its last, partial tile. Without offsets, every request has the places of the longest.
With a GROUP, each token counts as that many rows.
"""

import triton
import triton.language as tl

from rapt.kernels.common.arguments import entry, reveal
from rapt.kernels.common.lengths import Axis, Batch


@triton.jit
def _most_tiles(axis: Axis, T: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    return (reveal(axis.longest) * GROUP + (T - 1)) // T


@triton.jit
def first_place(axis: Axis, request: tl.tensor, T: tl.constexpr, GROUP: tl.constexpr = 1) -> tl.tensor:
    """First place of a request, whose number runs from 0 up to the batch size."""
    if axis.offsets is None:
        place = request * _most_tiles(axis, T, GROUP)
    else:
        start = tl.load(entry(axis.offsets, (request,)))
        place = tl.minimum(tl.maximum(start, 0), reveal(axis.longest)).to(tl.int32) * GROUP // T + request
    return place


@triton.jit
def tile_at(
    batch: Batch, axis: Axis, place: tl.tensor, T: tl.constexpr, GROUP: tl.constexpr = 1, lanes: tl.tensor | None = None
) -> tl.tuple:
    """The request and the tile at a place. The place is vacant unless `tile * T` is below the request's length.

    The search for one place can try several requests at a time, as many as there are `lanes`, which count from 0.
    """
    most = _most_tiles(axis, T, GROUP)
    if axis.offsets is None:
        request = place // tl.maximum(most, 1)
    else:
        request = place * 0
        candidates = reveal(batch.requests)
        while candidates > 1:
            if lanes is None:
                half = candidates >> 1
                request = tl.where(first_place(axis, request + half, T, GROUP) <= place, request + half, request)
                candidates -= half
            else:
                stride = (candidates + (lanes.shape[0] - 1)) // lanes.shape[0]
                tried = tl.minimum(lanes * stride, candidates - 1)
                passed = tl.max(tl.where(first_place(axis, request + tried, T, GROUP) <= place, tried, 0), 0)
                request, candidates = request + passed, tl.minimum(stride, candidates - passed)
    tile = place - first_place(axis, request, T, GROUP)
    # Places before the first request are vacant too, and no tile may overflow the caller's product.
    return request, tl.where(tile < 0, most, tl.minimum(tile, most))
