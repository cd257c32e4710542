"""The warpgroup that brings a token's queries and its listed rows into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import locate
from rapt.kernels.common.sparse_rows import SparseCall, head_rows, is_row, listed, row_starts
from rapt.kernels.common.sparse_work import Shares, Stretch, part_of
from rapt.kernels.hopper.channel import PANEL, buffer, publish_copies, wait_empty
from rapt.kernels.hopper.compat import async_load
from rapt.kernels.hopper.sparse.buffers import V_DIM, Buffers
from rapt.kernels.hopper.steering import aligned_rows

# Eight threads copy a cache line of one row.
_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_PREFETCHES = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def gather(
    call: SparseCall, shares: Shares, stretch: Stretch, first_head: gl.tensor, buffers: Buffers, G: gl.constexpr
) -> None:
    """It waits only for a free buffer, never for a copy, so both buffers can be on their way at once."""
    ROW: gl.constexpr = gl.SliceLayout(1, _LINES)
    count = 0
    for token in range(stretch.first_token, stretch.end_token):
        part = part_of(call.lists, shares, stretch, token, G)
        heads = head_rows(call, token, first_head + gl.arange(0, G.HEADS, ROW))
        _copy(buffers.queries, token - stretch.first_token, locate(call.q, 0, token, heads.head), heads.real)
        for block in range(part.first_block, part.end_block):
            index = listed(call.lists, token, part.start, part.length, block * G.KEYS, gl.arange(0, G.KEYS, ROW))
            _copy(buffers.rows, count, row_starts(call.pool, index, G.PAGE_SIZE), is_row(call.pool, index))
            count += 1
        if token + 1 < stretch.end_token:
            _prefetch_queries(call, token + 1, first_head, G)


@gluon.jit
def _copy(channels: gl.tuple, count: gl.tensor, starts: gl.tensor, real: gl.tensor) -> None:
    """Rows that are not real are filled with zeros: a zero weight would not stop a NaN."""
    starts = aligned_rows(starts)
    wait_empty(channels[0], count)
    for chunk in gl.static_range(len(channels)):
        target = buffer(channels[chunk], count)
        columns = chunk * V_DIM + gl.arange(0, target.shape[1], gl.SliceLayout(0, _LINES))
        async_load(target, starts + columns[None, :], real[:, None])
    publish_copies(channels[0], count)


@gluon.jit
def _prefetch_queries(call: SparseCall, token: gl.tensor, first_head: gl.tensor, G: gl.constexpr) -> None:
    """Into L2. Their one buffer is free only when they are already needed."""
    heads = head_rows(call, token, first_head + gl.arange(0, G.HEADS, gl.SliceLayout(1, _PREFETCHES)))
    lines = gl.arange(0, V_DIM // PANEL, gl.SliceLayout(0, _PREFETCHES)) * PANEL
    pointers = locate(call.q, 0, token, heads.head)[:, None] + lines[None, :]
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], gl.int32, False, 1)
