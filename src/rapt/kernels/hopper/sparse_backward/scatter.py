"""The warpgroup that computes each block's dKV, and adds it to the sums of the rows that the block lists."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from rapt.kernels.common.sparse_rows import SparseParams, is_row
from rapt.kernels.gluon.pipeline import PANEL, consumer_release, consumer_wait
from rapt.kernels.gluon.ptx import aligned_rows, from_here, keep_loop_rolled, pinned, scheduling_fence
from rapt.kernels.gluon.smem_views import strip
from rapt.kernels.hopper.backward.mma import product
from rapt.kernels.hopper.common.accumulator import accumulator_layout
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, V_DIM
from rapt.kernels.hopper.sparse_backward.buffers import BLOCK_N, Buffers, TokenTile, block_count, block_indices, two_stages
from rapt.kernels.passes.sparse_sums import Sums, add_to_bounds, fixed_point, interleave, magnitudes, pair, power_of_2
from rapt.runtime.gluon_compat import own_mma_wait, thread_barrier

_PANELS = gl.constexpr(V_DIM.value // PANEL.value)
_TERMS = gl.constexpr(accumulator_layout(PANEL.value))
_LEFT = gl.constexpr(gl.DotOperandLayout(0, _TERMS.value, 2))
_ROW = gl.constexpr(gl.SliceLayout(1, _TERMS.value))


@gluon.constexpr_function
def _runs_layout(run: int, columns: int, spread: int) -> gl.DistributedLinearLayout:
    """Like an accumulator's, in which a thread has runs of 2 columns, but with runs of 1 or 4."""
    lanes, rows = [run << bit for bit in range(2 + spread)], [[1, 0], [2, 0], [4, 0]]
    registers = [[0, column] for column in (1, 2, 4, 8, 16, 32) if column < columns and column not in lanes]
    threads = [[0, column] for column in lanes] + rows[spread:]
    return gl.DistributedLinearLayout([*registers, *rows[:spread], [8, 0]], threads, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def _release(buffers: Buffers, block: gl.tensor) -> None:
    thread_barrier()
    consumer_release(buffers.p, block)
    consumer_release(buffers.p, block + 1)


@gluon.jit
def _receive(buffers: Buffers, block: gl.tensor, RS: gl.constexpr) -> gl.tuple:
    """P and dS of an even block and the next."""
    consumer_wait(buffers.p, block + 1)
    p, d_scores = two_stages(buffers.p, block), two_stages(buffers.d_scores, block)
    if RS >= 1:
        d_scores = d_scores.load(_LEFT)
    if RS == 2:
        p = p.load(_LEFT)
        _release(buffers, block)
    return p, d_scores


@gluon.jit
def _value_panel(buffers: Buffers, p: gl.tensor, d_scores: gl.tensor, panel: gl.tensor) -> Any:
    """Starts 64 columns of dKV, times the gain."""
    zero = pinned(0)  # as `hidden_zero`
    terms = product(d_scores, strip(buffers.q[0], zero, panel, 0, BLOCK_M))  # dK = dS^T Q
    return warpgroup_mma(p, strip(buffers.d_out, zero, panel, 0, BLOCK_M), terms, is_async=True)  # dV = P^T dO


@gluon.jit
def _last_panel(buffers: Buffers, p: gl.tensor, d_scores: gl.tensor, END: gl.constexpr) -> gl.tensor:
    """At dim 576, it may be past the values."""
    if END > _PANELS:
        pending = product(d_scores, buffers.q[1].buffers.index(pinned(0)))
    else:
        pending = _value_panel(buffers, p, d_scores, END - 1)
    return own_mma_wait(0, deps=[pending])


@gluon.jit
def _largest(terms: gl.tensor) -> gl.tensor:
    """Of every eighth column, which needs no shuffle."""
    return gl.max(magnitudes(terms).reshape([2 * BLOCK_N, PANEL // 8, 8]), 1)


@gluon.jit
def find_bounds(args: SparseParams, sums: Sums, gain: gl.tensor, tile: TokenTile, buffers: Buffers, START: gl.constexpr, END: gl.constexpr, X: gl.constexpr) -> None:
    for block in range(0, block_count(tile), 2):
        index = block_indices(args, tile, block, _ROW, 2)
        p, d_scores = _receive(buffers, block, 0)
        largest = _largest(_last_panel(buffers, p, d_scores, END))
        for panel in range(START, END - 1):
            keep_loop_rolled()
            largest = gl.maximum(largest, _largest(own_mma_wait(0, deps=[_value_panel(buffers, p, d_scores, panel)])))
        _release(buffers, block)
        largest = gl.convert_layout(gl.max(largest, 1), _ROW, True)
        largest = magnitudes(largest.to(gl.float32, bitcast=True) * power_of_2(-gain))
        add_to_bounds(sums, index, is_row(args.pool, index), largest)


@gluon.jit
def scatter(args: SparseParams, sums: Sums, gain: gl.tensor, tile: TokenTile, buffers: Buffers, START: gl.constexpr, END: gl.constexpr, X: gl.constexpr) -> None:
    WORDS: gl.constexpr = PANEL if sums.bounds is None else PANEL // 2
    LAYOUT: gl.constexpr = _runs_layout(4 if sums.bounds is None else 1, WORDS, X.SPREAD)
    PANELS: gl.constexpr = _PANELS + len(buffers.q) - 1
    following = block_indices(args, tile, 0, _ROW, 2)
    for block in range(0, block_count(tile), 2):
        keep_loop_rolled()
        index = gl.where(is_row(args.pool, following), following, -1).to(gl.int32)
        following = block_indices(args, tile, block + 2, _ROW, 2)
        exponent = -gain
        if sums.bounds is not None:
            exponent += 31 - gl.load(sums.bounds + index, index >= 0, 0)[:, None]
        index = gl.convert_layout(index, gl.SliceLayout(1, LAYOUT))
        p, d_scores = _receive(buffers, block, X.RS)
        terms, at = _first(_last_panel(buffers, p, d_scores, END), sums, exponent), END - 1
        for panel in range(START, END - 1):
            keep_loop_rolled()
            if X.PIPE:
                pending = _value_panel(buffers, p, d_scores, panel)
                _add(sums, index, at, terms, exponent, PANELS, X)
            else:
                _add(sums, index, at, terms, exponent, PANELS, X)
                pending = _value_panel(buffers, p, d_scores, panel)
            terms, at = _first(own_mma_wait(0, deps=[pending]), sums, exponent), panel
        if X.RS < 2:
            _release(buffers, block)
        _add(sums, index, END - 2, terms, exponent, PANELS, X)


@gluon.jit
def _first(terms: gl.tensor, sums: Sums, exponent: gl.tensor) -> gl.tensor:
    return terms * power_of_2(exponent if sums.bounds is None else from_here(exponent) >> 1)


@gluon.jit
def _add(sums: Sums, index: gl.tensor, panel: gl.tensor, terms: gl.tensor, exponent: gl.tensor, PANELS: gl.constexpr, X: gl.constexpr) -> None:
    if sums.bounds is None:
        words = interleave(terms)
    else:
        exponent = from_here(exponent)
        terms *= power_of_2(exponent - (exponent >> 1))
        if X.SPREAD == 2:
            terms = gl.convert_layout(terms, _runs_layout(2, PANEL, 1))
        words = pair(terms.to(gl.int32))
    WORDS: gl.constexpr = words.shape[1]
    LAYOUT: gl.constexpr = _runs_layout(4 if sums.bounds is None else 1, WORDS, X.SPREAD)
    index = from_here(index)
    starts = aligned_rows(sums.data + panel * WORDS + index.to(gl.int64) * (PANELS * WORDS))
    pointers = starts + gl.arange(0, WORDS, gl.SliceLayout(0, LAYOUT))[None, :]
    real = index >= 0
    gl.atomic_add(pointers, gl.convert_layout(words, LAYOUT), real[:, None], sem="relaxed")
