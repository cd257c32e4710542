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
    PREFETCH: bool = False
    SPREAD: int = 1
    EVICT: str = "evict_first"
    RS: int = 0
    BRS: int = 2
    PIPE: int = 1
    AHEAD: int = -1
    DQ1: bool = False
    ABLATE: int = 0
    REGS: int = 104
    SREGS: int = 72
    BREGS: int = 128


SWITCHES = Switches()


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
    ONLY_BOUNDS: gl.constexpr,
    X: Switches,
) -> None:
    # A token's tiles are neighbours in the grid, so they run together and share its rows and their sums in L2.
    tiles = gl.cdiv(reveal(args.heads), BLOCK_M)
    token = gl.program_id(0) // tiles
    start, length = span(args.lists.spans, token, True)
    tile = TokenTile(token, gl.program_id(0) % tiles * BLOCK_M, start, length)
    buffers = make_buffers(args.q.data.dtype.element_ty, DIM, X)
    HAS_STATS: gl.constexpr = sums.bounds is not None and not ONLY_BOUNDS  # from the first pass
    gl.warp_specialize(
        [
            (mainloop, (args, d, stats, gain_of(scale), tile, buffers, PAGE_SIZE, ONLY_BOUNDS != X.DQ1, HAS_STATS, X)),
            (softmax, (args, d, scoring, scale, tile, buffers)),
            (find_bounds if ONLY_BOUNDS else scatter, (args, sums, gain_of(scale), tile, buffers, X)),
        ],
        [4, 4],
        [80 if ONLY_BOUNDS else X.SREGS, X.BREGS if ONLY_BOUNDS else X.REGS],
    )


def launch(problem: SparseProblem, blocking: BlockConfig, scratch: SparseSums, operands: SparseOperands) -> None:
    def launch_pass(sums: Sums, stats: Stats, only_bounds: bool) -> None:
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
            only_bounds,
            constants(Switches, *SWITCHES),
            num_warps=blocking.warps,
            **launch_options(False, blocking.registers),
        )

    sparse_sums.launch(launch_pass, problem, scratch, operands)
