"""The warpgroup that computes each block's dKV, and adds it to the sums of the rows that the block lists."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from rapt.kernels.common.sparse_rows import SparseParams, is_row
from rapt.kernels.gluon.pipeline import PANEL, consumer_release, consumer_wait
from rapt.kernels.gluon.ptx import aligned_rows, keep_loop_rolled, pinned
from rapt.kernels.gluon.smem_views import strip
from rapt.kernels.hopper.backward.mma import product
from rapt.kernels.hopper.common.accumulator import accumulator_layout
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, V_DIM
from rapt.kernels.hopper.sparse_backward.buffers import BLOCK_N, Buffers, TokenTile, block_count, block_indices, two_stages
from rapt.kernels.passes.sparse_sums import Sums, add_to_bounds, fixed_point, interleave, magnitudes, pair, power_of_2
from rapt.runtime.gluon_compat import own_mma_wait, thread_barrier

_PANELS = gl.constexpr(V_DIM.value // PANEL.value)
_TERMS = gl.constexpr(accumulator_layout(PANEL.value))
_ROW = gl.constexpr(gl.SliceLayout(1, _TERMS.value))


@gluon.constexpr_function
def _runs_layout(run: int, columns: int, spread: int) -> gl.DistributedLinearLayout:
    """Like an accumulator's, in which a thread has runs of 2 columns, but with runs of 1 or 4."""
    lanes, rows = [run << bit for bit in range(2 + spread)], [[1, 0], [2, 0], [4, 0]]
    registers = [[0, column] for column in (1, 2, 4, 8, 16, 32) if column < columns and column not in lanes]
    threads = [[0, column] for column in lanes] + rows[spread:]
    return gl.DistributedLinearLayout([*registers, *rows[:spread], [8, 0]], threads, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def _value_panel(buffers: Buffers, block: gl.tensor, panel: gl.tensor) -> gl.tensor:
    """64 columns of a block's dKV, times the gain. The last panel releases P and dS."""
    keep_loop_rolled()
    zero = pinned(0)  # as `hidden_zero`
    p, d_scores = two_stages(buffers.p, block), two_stages(buffers.d_scores, block)
    terms = product(d_scores, strip(buffers.q[0], zero, panel, 0, BLOCK_M))  # dK = dS^T Q
    terms = warpgroup_mma(p, strip(buffers.d_out, zero, panel, 0, BLOCK_M), terms, is_async=True)  # dV = P^T dO
    terms = own_mma_wait(0, deps=[terms])
    if panel == _PANELS - 1:
        thread_barrier()
        consumer_release(buffers.p, block)
        consumer_release(buffers.p, block + 1)
    return terms


@gluon.jit
def _key_panel(buffers: Buffers, block: gl.tensor) -> gl.tensor:
    """The columns past the values, at dim 576. It must come before them."""
    d_scores = two_stages(buffers.d_scores, block)
    return own_mma_wait(0, deps=[product(d_scores, buffers.q[1].buffers.index(pinned(0)))])


@gluon.jit
def _largest(terms: gl.tensor, gain: gl.tensor) -> gl.tensor:
    return magnitudes(gl.max(magnitudes(terms), 1).to(gl.float32, bitcast=True) * power_of_2(-gain))


@gluon.jit
def find_bounds(args: SparseParams, sums: Sums, gain: gl.tensor, tile: TokenTile, buffers: Buffers, X: gl.constexpr) -> None:
    for block in range(0, block_count(tile), 2):
        index = block_indices(args, tile, block, _ROW, 2)
        largest = gl.zeros([2 * BLOCK_N], gl.int32, _ROW)
        consumer_wait(buffers.p, block + 1)
        if len(buffers.q) > 1:
            largest = _largest(_key_panel(buffers, block), gain)
        for panel in range(_PANELS):
            largest = gl.maximum(largest, _largest(_value_panel(buffers, block, panel), gain))
        add_to_bounds(sums, index, is_row(args.pool, index), largest)


@gluon.jit
def scatter(args: SparseParams, sums: Sums, gain: gl.tensor, tile: TokenTile, buffers: Buffers, X: gl.constexpr) -> None:
    WORDS: gl.constexpr = PANEL if sums.bounds is None else PANEL // 2
    LAYOUT: gl.constexpr = _runs_layout(4 if sums.bounds is None else 1, WORDS, X.SPREAD)
    following = block_indices(args, tile, 0, gl.SliceLayout(1, LAYOUT), 2)
    for block in range(0, block_count(tile), 2):
        index, following = following, block_indices(args, tile, block + 2, gl.SliceLayout(1, LAYOUT), 2)
        real = is_row(args.pool, index)
        if X.ABLATE == 1:
            real = real & (index == 0x7654321)
        exponent = gain
        if sums.bounds is not None:
            own = block_indices(args, tile, block, _ROW, 2)
            exponent += gl.load(sums.bounds + own, is_row(args.pool, own), 0)[:, None]
        starts = aligned_rows(sums.data + index.to(gl.int64) * ((_PANELS + len(buffers.q) - 1) * WORDS))
        pointers = starts + gl.arange(0, WORDS, gl.SliceLayout(0, LAYOUT))[None, :]
        consumer_wait(buffers.p, block + 1)
        if len(buffers.q) > 1:
            _add(pointers + _PANELS * WORDS, real, _key_panel(buffers, block), exponent, X)
        for panel in range(_PANELS):
            _add(pointers + panel * WORDS, real, _value_panel(buffers, block, panel), exponent, X)


@gluon.jit
def _add(pointers: gl.tensor, real: gl.tensor, terms: gl.tensor, exponent: gl.tensor, X: gl.constexpr) -> None:
    """`exponent` is the gain's, plus in fixed point that of each row's bound."""
    if pointers.dtype.element_ty == gl.float32:
        words = interleave(terms * power_of_2(-exponent))
    else:
        words = pair(fixed_point(terms, exponent, gl.int32))
    words = gl.convert_layout(words, pointers.type.layout)
    if X.KEEP:
        gl.inline_asm_elementwise("{ .reg .pred p; .reg .b64 c; createpolicy.fractional.L2::evict_last.b64 c, 1.0; setp.ne.s32 p, $12, 0; @p red.relaxed.gpu.global.add.L2::cache_hint.v4.f32 [$4], {$8, $9, $10, $11}, c; }", "=r,=r,=r,=r,l,l,l,l,f,f,f,f,r,r,r,r", [pointers.to(gl.int64), words, real[:, None].to(gl.int32)], gl.int32, False, 4)
    else:
        gl.atomic_add(pointers, words, real[:, None], sem="relaxed")
