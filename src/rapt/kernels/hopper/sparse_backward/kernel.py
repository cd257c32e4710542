"""The Hopper sparse backward kernel and its launcher."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import reveal
from rapt.kernels.common.lengths import span
from rapt.kernels.common.pdl import launch_options
from rapt.kernels.common.sparse_gradients import Derivatives, derivatives_record
from rapt.kernels.common.sparse_rows import SparseParams, page_size, sparse_params
from rapt.kernels.common.sparse_tiling import SparseSums, head_tiles
from rapt.kernels.common.stats import Stats
from rapt.kernels.common.tiling import BlockConfig
from rapt.kernels.gluon.pipeline import PANEL
from rapt.kernels.hopper.common.scoring import Scoring, plain_scoring
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, V_DIM
from rapt.kernels.hopper.sparse_backward.buffers import TokenTile, gain_of, make_buffers
from rapt.kernels.hopper.sparse_backward.mainloop import mainloop
from rapt.kernels.hopper.sparse_backward.scatter import find_bounds, scatter
from rapt.kernels.hopper.sparse_backward.softmax import softmax
from rapt.kernels.passes import sparse_sums
from rapt.kernels.passes.sparse_sums import Sums
from rapt.problem.sparse import SparseOperands, SparseProblem
from rapt.runtime.launch import launch_kernel

_SECOND_PASS_REGISTERS = 96  # a thread's share among five warpgroups


@gluon.jit
def hopper_sparse_backward(
    args: SparseParams,
    d: Derivatives,
    sums: Sums,
    stats: Stats,
    scoring: Scoring,
    scale: gl.tensor,
    DIM: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    FIRST_PASS: gl.constexpr,
) -> None:
    # A token's tiles are neighbours in the grid, so they run together and share its rows and their sums in L2.
    tiles = gl.cdiv(reveal(args.heads), BLOCK_M)
    token = gl.program_id(0) // tiles
    start, length = span(args.lists.spans, token, True)
    tile = TokenTile(token, gl.program_id(0) % tiles * BLOCK_M, start, length)
    buffers, gain = make_buffers(args.q.data.dtype.element_ty, DIM, 1 if FIRST_PASS else 2), gain_of(scale)
    LAST: gl.constexpr = DIM // PANEL - 1
    if sums.bounds is None:
        OVERLAP: gl.constexpr = DIM == V_DIM  # a wider dQ leaves no registers for it
        gl.warp_specialize(
            [
                (mainloop, (args, d, stats, gain, tile, buffers, PAGE_SIZE, FIRST_PASS)),
                (softmax, (args, d, scoring, scale, tile, buffers)),
                (scatter, (args, sums, gain, tile, buffers, 0, LAST, OVERLAP)),
            ],
            [4, 4],
            [80, 112 if OVERLAP else 80],
        )
    elif FIRST_PASS:
        gl.warp_specialize(
            [
                (mainloop, (args, d, stats, gain, tile, buffers, PAGE_SIZE, FIRST_PASS)),
                (softmax, (args, d, scoring, scale, tile, buffers)),
                (find_bounds, (args, sums, gain, tile, buffers)),
            ],
            [4, 4],
            [80, 80],
        )
    else:
        gl.warp_specialize(
            [
                (mainloop, (args, d, stats, gain, tile, buffers, PAGE_SIZE, FIRST_PASS)),
                (softmax, (args, d, scoring, scale, tile, buffers)),
                (scatter, (args, sums, gain, tile, buffers, 0, LAST // 2, True)),
                (scatter, (args, sums, gain, tile, buffers, LAST // 2 + 1, LAST, True)),
            ],
            [4, 4, 4],
            [80, 120, 120],
        )


def launch(problem: SparseProblem, blocking: BlockConfig, scratch: SparseSums, operands: SparseOperands) -> None:
    def launch_pass(sums: Sums, stats: Stats, for_bounds: bool) -> None:
        first_pass = for_bounds or not problem.deterministic
        launch_kernel(
            hopper_sparse_backward,
            (problem.tokens * head_tiles(problem, blocking),),
            sparse_params(problem, operands),
            derivatives_record(operands),
            sums,
            stats,
            plain_scoring(problem.scale, problem.softcap),
            problem.scale,
            problem.dim,
            page_size(operands.inputs),
            first_pass,
            num_warps=blocking.warps,
            **launch_options(False, blocking.registers if first_pass else _SECOND_PASS_REGISTERS),
        )

    sparse_sums.launch(launch_pass, problem, scratch, operands)
