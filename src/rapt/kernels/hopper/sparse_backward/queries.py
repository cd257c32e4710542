"""The two warpgroups that load a token's Q and dO, and hold its dQ, half of the columns each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from rapt.kernels.common.arguments import locate
from rapt.kernels.common.softmax import LOG2_E
from rapt.kernels.common.sparse_gradients import Derivatives, keep_statistics, output_products
from rapt.kernels.common.sparse_rows import SparseParams
from rapt.kernels.common.stats import Stats
from rapt.kernels.gluon.pipeline import Pipeline, buffer, consumer_release, consumer_wait, producer_commit
from rapt.kernels.gluon.ptx import aligned_rows, pinned
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, BLOCK_N, V_DIM
from rapt.kernels.hopper.sparse_backward.buffers import Buffers, TokenTile, tile_heads
from rapt.kernels.hopper.sparse_backward.gather import copy_rows, lines, wait_for_copies
from rapt.kernels.passes.sparse_sums import power_of_2
from rapt.runtime.gluon_compat import own_mma_wait, thread_barrier

_LINES = gl.constexpr(lines(8))
_HEAD = gl.constexpr(gl.SliceLayout(1, _LINES.value))


@gluon.constexpr_function
def _sums_layout(columns: int) -> gl.NVMMADistributedLayout:
    """ptxas refuses a wider instruction, which needs more registers than a thread has at the kernel's entry."""
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, min(columns // 2, 128), 16])


@gluon.jit
def queries(
    args: SparseParams,
    d: Derivatives,
    stats: Stats,
    gain: gl.tensor,
    tile: TokenTile,
    buffers: Buffers,
    ONLY_BOUNDS: gl.constexpr,
    X: gl.constexpr,
) -> None:
    _load(args, d, stats, tile, buffers, X)
    d_q = [_no_sums(part) for part in buffers.q]
    for block in range(gl.cdiv(tile.length, BLOCK_N)):
        consumer_wait(buffers.p, block)
        if not ONLY_BOUNDS:
            d_q = _add_to_d_q(d_q, buffer(buffers.d_scores, block), buffers.keys)
        thread_barrier()
        consumer_release(buffers.keys[0], block)
    if not ONLY_BOUNDS:
        _store_d_q(args, d, tile, buffers.keys, d_q, power_of_2(-gain), X)


@gluon.jit
def _load(args: SparseParams, d: Derivatives, stats: Stats, tile: TokenTile, buffers: Buffers, X: gl.constexpr) -> None:
    """Loads Q and dO, and finds the statistics."""
    heads = tile_heads(args, tile, _HEAD)
    copy_rows((buffers.d_out,), locate(d.out, 0, tile.token, heads.head), heads.real)
    copy_rows(buffers.q, locate(args.q, 0, tile.token, heads.head), heads.real)
    columns = gl.arange(0, V_DIM, gl.SliceLayout(0, _LINES))
    out = gl.load(aligned_rows(locate(args.results.out, 0, tile.token, heads.head)) + columns[None, :], eviction_policy=X.EVICT)
    wait_for_copies()
    products = output_products(out, buffers.d_out.buffers.index(0).load(_LINES))
    lse, delta = keep_statistics(args, d, stats, heads, products)
    buffers.stats.index(0).store(lse * -LOG2_E)
    buffers.stats.index(1).store(delta)
    thread_barrier()
    producer_commit(buffers.q[0], gl.to_tensor(0))


@gluon.jit
def _no_sums(part: Pipeline) -> gl.tensor:
    COLUMNS: gl.constexpr = part.buffers.shape[2]
    return gl.zeros([BLOCK_M, COLUMNS], gl.float32, _sums_layout(COLUMNS))


@gluon.jit
def _add_to_d_q(d_q: gl.tuple, d_scores: gl.shared_memory_descriptor, keys: gl.tuple) -> gl.tuple:
    only_stage = pinned(0)  # as `hidden_zero`
    pending: gl.tuple = ()
    for part in gl.static_range(len(keys)):
        rows = keys[part].buffers.index(only_stage)
        pending += (warpgroup_mma(d_scores, rows, d_q[part], is_async=True),)  # dQ += dS K
    return [own_mma_wait(0, deps=[part]) for part in pending]


@gluon.jit
def _store_d_q(
    args: SparseParams, d: Derivatives, tile: TokenTile, keys: gl.tuple, d_q: gl.tuple, factor: gl.tensor, X: gl.constexpr
) -> None:
    """By way of the keys' buffer, so that each thread stores 16 bytes."""
    for part in gl.static_range(len(keys)):
        keys[part].buffers.index(0).store((d_q[part] * factor).to(keys[part].buffers.dtype))
    thread_barrier()
    heads = tile_heads(args, tile, _HEAD)
    starts = aligned_rows(locate(d.q, 0, tile.token, heads.head))
    for part in gl.static_range(len(keys)):
        staged = keys[part].buffers.index(0)
        columns = part * V_DIM + gl.arange(0, staged.shape[1], gl.SliceLayout(0, _LINES))
        gl.store(starts + columns[None, :], staged.load(_LINES), heads.real[:, None], eviction_policy=X.EVICT)
