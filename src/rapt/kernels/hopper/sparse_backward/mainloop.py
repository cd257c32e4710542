"""The two warpgroups that gather a token's rows and hold its dQ, half of the columns each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma

from rapt.kernels.common.arguments import locate
from rapt.kernels.common.softmax import LOG2_E
from rapt.kernels.common.sparse_gradients import Derivatives, keep_statistics, output_products
from rapt.kernels.common.sparse_rows import SparseParams, is_row, row_starts
from rapt.kernels.common.stats import Stats
from rapt.kernels.gluon.pipeline import PANEL, Pipeline, buffer, consumer_wait, producer_commit
from rapt.kernels.gluon.ptx import aligned_rows, pinned
from rapt.kernels.hopper.common.scoring import Scoring
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, BLOCK_N, V_DIM
from rapt.kernels.hopper.sparse_backward.buffers import Buffers, TokenTile, block_indices, gain, tile_heads
from rapt.kernels.hopper.sparse_backward.softmax import commit_block, refine_delta
from rapt.runtime.gluon_compat import async_load, own_mma_wait, thread_barrier

# Eight threads copy a cache line of one row.
_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
_COPIED_ROW = gl.constexpr(gl.SliceLayout(1, _LINES.value))
_PREFETCHES = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [8, 1], [1, 0]))


@gluon.constexpr_function
def _sums_layout(columns: int) -> gl.NVMMADistributedLayout:
    """ptxas refuses a wider instruction, which needs more registers than a thread has at the kernel's entry."""
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, min(columns // 2, 128), 16])


@gluon.jit
def mainloop(
    args: SparseParams,
    d: Derivatives,
    stats: Stats,
    scoring: Scoring,
    scale: gl.tensor,
    tile: TokenTile,
    buffers: Buffers,
    PAGE_SIZE: gl.constexpr,
    ONLY_BOUNDS: gl.constexpr,
    X: gl.constexpr,
) -> None:
    _start(args, d, stats, tile, buffers, PAGE_SIZE, X)
    blocks = gl.cdiv(tile.length, BLOCK_N)
    if X.ROLES == 3:
        if blocks == 1:
            _wait_for_copies()
            refine_delta(args, d, scoring, tile, buffers)
    d_q = [_no_sums(part) for part in buffers.q]
    for block in range(blocks):
        following = block_indices(args, tile, pinned(block + 1), _COPIED_ROW)
        _wait_for_copies()
        if X.ROLES == 4:
            producer_commit(buffers.keys[0], block)
        if X.PREFETCH:
            _prefetch(row_starts(args.pool, following, PAGE_SIZE), is_row(args.pool, following))
        if X.ROLES == 4:
            consumer_wait(buffers.p, block)
        else:
            commit_block(scoring, scale, buffers, block)
        if not ONLY_BOUNDS:
            d_q = _add_to_d_q(d_q, buffer(buffers.d_scores, block), buffers.keys)
        if block + 1 < blocks:
            _gather(args, buffers, following, PAGE_SIZE)
    if not ONLY_BOUNDS:
        _store_d_q(args, d, tile, buffers.keys, d_q, gain(scale, -1), X)


@gluon.jit
def _no_sums(part: Pipeline) -> gl.tensor:
    COLUMNS: gl.constexpr = part.buffers.shape[2]
    return gl.zeros([BLOCK_M, COLUMNS], gl.float32, _sums_layout(COLUMNS))


@gluon.jit
def _copy_rows(parts: gl.tuple, starts: gl.tensor, real: gl.tensor) -> None:
    """Rows that are not real are filled with zeros: a zero weight would not stop a NaN."""
    for part in gl.static_range(len(parts)):
        target = parts[part].buffers.index(0)
        columns = part * V_DIM + gl.arange(0, target.shape[1], gl.SliceLayout(0, _LINES))
        async_load(target, aligned_rows(starts) + columns[None, :], real[:, None])
    async_copy.commit_group()


@gluon.jit
def _wait_for_copies() -> None:
    async_copy.wait_group(0)
    fence_async_shared()
    thread_barrier()


@gluon.jit
def _gather(args: SparseParams, buffers: Buffers, index: gl.tensor, PAGE_SIZE: gl.constexpr) -> None:
    real = is_row(args.pool, index)
    _copy_rows(buffers.keys, row_starts(args.pool, index, PAGE_SIZE), real)
    buffers.are_rows.store(real.to(gl.int32))


@gluon.jit
def _prefetch(starts: gl.tensor, real: gl.tensor) -> None:
    """Brings the next block into L2. Its one buffer is free only when it is already needed."""
    ROW: gl.constexpr = gl.SliceLayout(1, _PREFETCHES)
    starts, real = gl.convert_layout(starts, ROW, True), gl.convert_layout(real, ROW, True)
    pointers = starts[:, None] + gl.arange(0, 8, gl.SliceLayout(0, _PREFETCHES))[None, :] * PANEL
    PREFETCH: gl.constexpr = "@$2 prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(PREFETCH, "=r,l,b", [pointers, real[:, None]], gl.int32, False, 1)


@gluon.jit
def _start(
    args: SparseParams,
    d: Derivatives,
    stats: Stats,
    tile: TokenTile,
    buffers: Buffers,
    PAGE_SIZE: gl.constexpr,
    X: gl.constexpr,
) -> None:
    """Loads Q, dO and the first block, and finds the statistics."""
    index, heads = block_indices(args, tile, 0, _COPIED_ROW), tile_heads(args, tile, _COPIED_ROW)
    _copy_rows((buffers.d_out,), locate(d.out, 0, tile.token, heads.head), heads.real)
    _copy_rows(buffers.q, locate(args.q, 0, tile.token, heads.head), heads.real)
    columns = gl.arange(0, V_DIM, gl.SliceLayout(0, _LINES))
    out = gl.load(aligned_rows(locate(args.results.out, 0, tile.token, heads.head)) + columns[None, :], eviction_policy=X.EVICT)
    _gather(args, buffers, index, PAGE_SIZE)
    _wait_for_copies()
    products = output_products(out, buffers.d_out.buffers.index(0).load(_LINES))
    lse, delta = keep_statistics(args, d, stats, heads, products)
    buffers.stats.index(0).store(lse * -LOG2_E)
    buffers.stats.index(1).store(delta)


@gluon.jit
def _add_to_d_q(d_q: gl.tuple, d_scores: gl.shared_memory_descriptor, keys: gl.tuple) -> gl.tuple:
    only_stage, pending = pinned(0), ()
    for part in gl.static_range(len(keys)):
        rows = keys[part].buffers.index(only_stage)
        pending += (warpgroup_mma(d_scores, rows, d_q[part], is_async=True),)  # dQ += dS K
    d_q = [own_mma_wait(0, deps=[part]) for part in pending]
    thread_barrier()  # the other warpgroup has read the rows too
    return d_q


@gluon.jit
def _store_d_q(
    args: SparseParams, d: Derivatives, tile: TokenTile, keys: gl.tuple, d_q: gl.tuple, factor: gl.tensor, X: gl.constexpr
) -> None:
    """By way of the keys' buffer, so that each thread stores 16 bytes."""
    for part in gl.static_range(len(keys)):
        keys[part].buffers.index(0).store((d_q[part] * factor).to(keys[part].buffers.dtype))
    thread_barrier()
    heads = tile_heads(args, tile, _COPIED_ROW)
    starts = aligned_rows(locate(d.q, 0, tile.token, heads.head))
    for part in gl.static_range(len(keys)):
        staged = keys[part].buffers.index(0)
        columns = part * V_DIM + gl.arange(0, staged.shape[1], gl.SliceLayout(0, _LINES))
        gl.store(starts + columns[None, :], staged.load(_LINES), heads.real[:, None], eviction_policy=X.EVICT)
