"""The warpgroup that computes each block's dKV, and adds it to the sums of the rows that the block lists."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from rapt.kernels.common.sparse_rows import SparseParams, is_row
from rapt.kernels.gluon.pipeline import PANEL, buffer, consumer_release, consumer_wait
from rapt.kernels.gluon.ptx import aligned_rows, pinned
from rapt.kernels.gluon.smem_views import wide_strip
from rapt.kernels.hopper.backward.mma import product
from rapt.kernels.hopper.common.accumulator import accumulator_layout
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, BLOCK_N, V_DIM
from rapt.kernels.hopper.sparse_backward.buffers import Buffers, TokenTile, block_indices, gain
from rapt.kernels.passes.sparse_sums import Sums, fixed_point, fraction_bits, interleave, magnitudes
from rapt.runtime.gluon_compat import own_mma_wait, thread_barrier


@gluon.constexpr_function
def _runs_layout(run: int, lines: bool) -> gl.DistributedLinearLayout:
    """Like an accumulator's, in which a thread has runs of 2 columns, but with runs of 1 or 4."""
    lanes = [run, 2 * run, 4 * run][: 2 + lines]
    registers = [[0, 1 << bit] for bit in range(6) if 1 << bit not in lanes] + [[1, 0]] * lines + [[8, 0]]
    threads = [[0, column] for column in lanes] + [[1, 0], [2, 0], [4, 0]][lines:]
    return gl.DistributedLinearLayout(registers, threads, [[16, 0], [32, 0]], [], [64, 64])


@gluon.constexpr_function
def _reduce_assembly(run: int, keep: bool) -> str:
    kind, values = ("v4.f32", "{$8, $9, $10, $11}") if run == 4 else ("u64", "$2")
    policy = ".reg .b64 c; createpolicy.fractional.L2::evict_last.b64 c, 1.0; " * keep
    add = f"red.relaxed.gpu.global.add{'.L2::cache_hint' * keep}.{kind} [${run}], {values}{', c' * keep};"
    return f"{{ .reg .pred p; {policy}setp.ne.s32 p, ${3 * run}, 0; @p {add} }}"


@gluon.constexpr_function
def _reduce_constraints(run: int) -> str:
    return ",".join(kind for kind in ("=r", "l", "f" if run == 4 else "l", "r") for _ in range(run))


@gluon.jit
def _reduce_add(pointers: gl.tensor, terms: gl.tensor, real: gl.tensor, X: gl.constexpr) -> None:
    """`atomic_add`, around each instruction of which ptxas would put a branch."""
    RUN: gl.constexpr = 4 if terms.dtype == gl.float32 else 1
    if X.PLAIN:
        gl.atomic_add(pointers, terms, real != 0, sem="relaxed")
    else:
      gl.inline_asm_elementwise(_reduce_assembly(RUN, X.KEEP), _reduce_constraints(RUN), [pointers.to(gl.int64), terms, real], gl.int32, False, RUN)


@gluon.jit
def _start_panel(buffers: Buffers, block: gl.tensor, INDEX: gl.constexpr) -> Any:
    zero = pinned(0)  # as `hidden_zero`
    d_scores = buffer(buffers.d_scores, block).permute((1, 0))
    terms = product(d_scores, wide_strip(buffers.q, zero, INDEX, zero, BLOCK_M))  # dK = dS^T Q
    if INDEX * PANEL < V_DIM:
        d_out = wide_strip((buffers.d_out,), zero, INDEX, zero, BLOCK_M)
        terms = warpgroup_mma(buffer(buffers.p, block).permute((1, 0)), d_out, terms, is_async=True)  # dV = P^T dO
    return terms


@gluon.jit
def _finish_panel(buffers: Buffers, block: gl.tensor, pending: gl.tensor, factor: gl.tensor, INDEX: gl.constexpr, PANELS: gl.constexpr, OVERLAP: gl.constexpr) -> gl.tuple:
    terms = own_mma_wait(0, deps=[pending]) * factor
    if INDEX + 1 < PANELS and OVERLAP:
        pending = _start_panel(buffers, block, INDEX + 1)
    if INDEX + 1 == PANELS:
        thread_barrier()
        consumer_release(buffers.p, block)
    return terms, pending


@gluon.jit
def scatter(
    args: SparseParams, sums: Sums, scale: gl.tensor, tile: TokenTile, buffers: Buffers, ONLY_BOUNDS: gl.constexpr, X: gl.constexpr
) -> None:
    PANELS: gl.constexpr = V_DIM // PANEL + len(buffers.q) - 1
    RUN: gl.constexpr = 4 if sums.bounds is None else 1
    LAYOUT: gl.constexpr = accumulator_layout(PANEL) if ONLY_BOUNDS else _runs_layout(RUN, X.LINES)
    ROW: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    factor = gain(scale, -1)
    following = block_indices(args, tile, 0, ROW)
    for block in range(gl.cdiv(tile.length, BLOCK_N)):
        real, index = is_row(args.pool, following), following.to(gl.int32)
        following = block_indices(args, tile, block + 1, ROW)
        if X.ABLATE == 1:
            real = real & (index == 0x7654321)
        if ONLY_BOUNDS:
            largest = gl.zeros([BLOCK_N], gl.int32, ROW)
        elif sums.bounds is not None:
            exponent = fraction_bits(sums, gl.load(sums.bounds + index, real, 0))[:, None]
        starts = aligned_rows(sums.data + index.to(gl.int64) * (PANELS * PANEL))
        consumer_wait(buffers.p, block)
        pending = _start_panel(buffers, block, 0)
        for panel in gl.static_range(PANELS):
            if panel > 0 and X.REGS < 96:
                pending = _start_panel(buffers, block, panel)
            terms, pending = _finish_panel(buffers, block, pending, factor, panel, PANELS, X.REGS >= 96)
            if ONLY_BOUNDS:
                largest = gl.maximum(largest, gl.max(magnitudes(terms), 1))
            else:
                runs = gl.convert_layout(interleave(terms, RUN), LAYOUT)
                if sums.bounds is not None:
                    runs = fixed_point(runs, exponent)
                columns = panel * PANEL + gl.arange(0, PANEL, gl.SliceLayout(0, LAYOUT))
                _reduce_add(starts + columns[None, :], runs, real[:, None].to(gl.int32), X)
        if ONLY_BOUNDS:
            gl.atomic_max(sums.bounds + index, largest, real, sem="relaxed")
