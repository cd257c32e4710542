"""The Hopper sparse kernel and its launcher.

There is one program an SM, which takes 64 heads through one worker's stretch of tokens, by the steps in `mla.common`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.pdl import launch_options, pdl_launch_dependents, pdl_wait
from rapt.kernels.common.sparse_rows import SparseParams, sparse_params
from rapt.kernels.common.sparse_scheduler import (
    Shares,
    SparseGeometry,
    find_stretch,
    shares_record,
    sparse_geometry,
    worker_and_first_head,
)
from rapt.kernels.common.sparse_tiling import SparseTiling, SplitResults, head_tiles
from rapt.kernels.gluon.ptx import pinned
from rapt.kernels.hopper.common.scoring import Scoring, plain_scoring
from rapt.kernels.hopper.mla.common.pipelines import make_mla_pipelines
from rapt.kernels.hopper.sparse.mainloop import producer, pv_mainloop, qk_mainloop
from rapt.problem.sparse import SparseOperands, SparseProblem
from rapt.runtime.launch import launch_kernel

_PROBES = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def hopper_sparse(args: SparseParams, shares: Shares, scoring: Scoring, G: SparseGeometry, DIM: gl.constexpr) -> None:
    pdl_wait(G)
    pdl_launch_dependents(G)
    worker, first_head = [pinned(number) for number in worker_and_first_head(shares, G)]
    stretch = find_stretch(args.lists, shares, worker, gl.arange(0, 128, _PROBES), G)
    pipelines = make_mla_pipelines(args.q.data.dtype.element_ty, DIM)
    gl.warp_specialize(
        [
            (pv_mainloop, (args, shares, stretch, first_head, pipelines, 0, G)),
            (pv_mainloop, (args, shares, stretch, first_head, pipelines, 1, G)),
            (qk_mainloop, (args, shares, scoring, stretch, first_head, pipelines, G)),
            (producer, (args, shares, stretch, first_head, pipelines, G)),
        ],
        [4, 4, 4],
        [168, 104, 72],
    )


def launch(problem: SparseProblem, tiling: SparseTiling, split: SplitResults, operands: SparseOperands) -> None:
    blocking = tiling.blocking
    launch_kernel(
        hopper_sparse,
        (tiling.workers * head_tiles(problem, blocking),),
        sparse_params(problem, operands),
        shares_record(problem, tiling, split),
        plain_scoring(problem.scale, problem.softcap),
        sparse_geometry(tiling, operands.inputs),
        problem.dim,
        num_warps=blocking.warps,
        **launch_options(tiling.pdl, blocking.registers),
    )
