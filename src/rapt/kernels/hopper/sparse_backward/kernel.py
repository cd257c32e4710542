"""The Hopper sparse backward kernel and its launcher."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import constants, reveal
from rapt.kernels.common.lengths import span
from rapt.kernels.common.pdl import launch_options
from rapt.kernels.common.sparse_gradients import Derivatives, derivatives_record
from rapt.kernels.common.sparse_rows import SparseParams, page_size, sparse_params
from rapt.kernels.common.sparse_tiling import SparseSums, head_tiles
from rapt.kernels.common.stats import Stats
from rapt.kernels.common.tiling import BlockConfig
from rapt.kernels.gluon.pipeline import PANEL
from rapt.kernels.hopper.common.scoring import Scoring, plain_scoring
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M
from rapt.kernels.hopper.sparse_backward.buffers import TokenTile, gain_of, make_buffers
from rapt.kernels.hopper.sparse_backward.mainloop import mainloop
from rapt.kernels.hopper.sparse_backward.scatter import find_bounds, scatter
from rapt.kernels.hopper.sparse_backward.softmax import softmax
from rapt.kernels.passes import sparse_sums
from rapt.kernels.passes.sparse_sums import Sums
from rapt.problem.sparse import SparseOperands, SparseProblem
from rapt.runtime.launch import launch_kernel


class Switches(NamedTuple):
    STAGES: int = 2
    SPREAD: int = 1
    RS: int = 0
    PIPE: int = 1
    REGS: int = 0
    SREGS: int = 0


SWITCHES = Switches()
_START = gl.constexpr(0)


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
    X: Switches,
) -> None:
    # A token's tiles are neighbours in the grid, so they run together and share its rows and their sums in L2.
    tiles = gl.cdiv(reveal(args.heads), BLOCK_M)
    token = gl.program_id(0) // tiles
    start, length = span(args.lists.spans, token, True)
    tile = TokenTile(token, gl.program_id(0) % tiles * BLOCK_M, start, length)
    buffers, gain = make_buffers(args.q.data.dtype.element_ty, DIM, 1 if FIRST_PASS else 2, X), gain_of(scale)
    PANELS: gl.constexpr = DIM // PANEL
    if FIRST_PASS:
        gl.warp_specialize(
            [
                (mainloop, (args, d, stats, gain, tile, buffers, PAGE_SIZE, FIRST_PASS)),
                (softmax, (args, d, scoring, scale, tile, buffers)),
                (scatter if sums.bounds is None else find_bounds, (args, sums, gain, tile, buffers, _START, PANELS, X)),
            ],
            [4, 4],
            [X.SREGS if X.SREGS else 72 if sums.bounds is None else 80, X.REGS if X.REGS else 104 if sums.bounds is None else 80],
        )
    else:
        HALF: gl.constexpr = PANELS // 2
        gl.warp_specialize(
            [
                (mainloop, (args, d, stats, gain, tile, buffers, PAGE_SIZE, FIRST_PASS)),
                (softmax, (args, d, scoring, scale, tile, buffers)),
                (scatter, (args, sums, gain, tile, buffers, _START, HALF, X)),
                (scatter, (args, sums, gain, tile, buffers, HALF, PANELS, X)),
            ],
            [4, 4, 4],
            [80, X.REGS if X.REGS else 120, X.REGS if X.REGS else 120],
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
            constants(Switches, *(Switches() if for_bounds else SWITCHES)),
            num_warps=blocking.warps,
            **launch_options(False, blocking.registers if first_pass else 96),
        )

    sparse_sums.launch(launch_pass, problem, scratch, operands)
