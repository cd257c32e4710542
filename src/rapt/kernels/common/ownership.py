"""Which stored rows belong to a request. The others are padding, and are cleared in every result."""

import triton
import triton.language as tl

from rapt.kernels.common.arguments import entry, reveal
from rapt.kernels.common.lengths import Axis, Batch, span


@triton.jit
def owned(batch: Batch, axis: Axis, row: tl.tensor) -> tl.tensor:
    """Whether each row, numbered through the whole batch, belongs to a request."""
    requests = reveal(batch.requests)
    if axis.offsets is None:
        stored = reveal(axis.longest)
        request, row = (row // stored).to(tl.int32), row % stored
        start, length = span(axis, request, request < requests)
        end = start + length
    elif axis.lens is None:  # no gaps between requests
        start, end = tl.load(entry(axis.offsets, (requests * 0,))), tl.load(entry(axis.offsets, (requests,)))
    else:
        request = (row * 0).to(tl.int32)
        candidates = requests
        while candidates > 1:
            half = candidates >> 1
            request = tl.where(tl.load(entry(axis.offsets, (request + half,))) <= row, request + half, request)
            candidates -= half
        start, length = span(axis, request, request < requests)
        end = start + length
    return (row >= start) & (row < end)
