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
from rapt.kernels.hopper.mla.common.pipelines import COPYING_THREADS, HIGH, LOW, make_mla_pipelines
from rapt.kernels.hopper.sparse.arguments import with_own_arguments
from rapt.kernels.hopper.sparse.mainloop import pv_mainloop, qk_mainloop
from rapt.kernels.hopper.sparse.producer import producer
from rapt.problem.sparse import SparseOperands, SparseProblem
from rapt.runtime.launch import launch_kernel

_PROBES = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def hopper_sparse(args: SparseParams, shares: Shares, scoring: Scoring, G: SparseGeometry, DIM: gl.constexpr) -> None:
    IS_FP8: gl.constexpr = args.pool.format is not None
    COMMITS: gl.constexpr = 1 if IS_FP8 else COPYING_THREADS
    pipelines = make_mla_pipelines(args.q.data.dtype.element_ty, DIM, COMMITS, COPYING_THREADS if IS_FP8 else 1)
    pdl_wait(G)
    pdl_launch_dependents(G)
    worker, first_head = [pinned(number) for number in worker_and_first_head(shares, G)]
    stretch = find_stretch(args.lists, shares, worker, gl.arange(0, 128, _PROBES), G)
    gl.warp_specialize(
        [
            (with_own_arguments, (gl.constexpr(pv_mainloop), args, shares, (stretch, first_head, pipelines, LOW, G))),
            (with_own_arguments, (gl.constexpr(pv_mainloop), args, shares, (stretch, first_head, pipelines, HIGH, G))),
            (
                with_own_arguments,
                (gl.constexpr(qk_mainloop), args, shares, (scoring, stretch, first_head, pipelines, G)),
            ),
            (with_own_arguments, (gl.constexpr(producer), args, shares, (stretch, first_head, pipelines, G))),
        ],
        [4, 4, 4],
        [168, 80, 96] if IS_FP8 else [168, 104, 72],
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
