"""The Hopper MLA kernel and its launcher.

There is one program an SM, which takes 64 rows through a planned work list, by the steps in `common`. The two halves of
a 128-row tile go to two programs that walk the same list at the same time, and so share its keys in L2.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import Geometry, View, geometry, opaque, view
from rapt.kernels.common.params import FwdParams, fwd_params
from rapt.kernels.common.pdl import launch_options, pdl_launch_dependents, pdl_wait
from rapt.kernels.common.tile_scheduler import Work
from rapt.kernels.common.tiling import Tiling
from rapt.kernels.hopper.common.scoring import Scoring, plain_scoring
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, make_mla_pipelines
from rapt.kernels.hopper.mla.mainloop import producer, pv_mainloop, qk_mainloop
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel


@gluon.jit
def hopper_mla(
    args: FwdParams,
    scoring: Scoring,
    cache: View,
    pages: gl.tensor,
    G: Geometry,
    DIM: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
) -> None:
    pipelines = make_mla_pipelines(cache.data.dtype.element_ty, DIM)
    pdl_wait(G)
    pdl_launch_dependents(G)
    gl.warp_specialize(
        [
            (pv_mainloop, (args, pipelines, 0, G)),
            (pv_mainloop, (args, pipelines, 1, G)),
            (qk_mainloop, (args, scoring, pipelines, G)),
            (producer, (args, cache, pages, pipelines, PAGE_SIZE, G)),
        ],
        [4, 4, 4],
        [168, 104, 72],
    )


def launch(problem: Problem, tiling: Tiling, tuning: None, operands: Operands, work: Work, workers: int) -> None:
    launch_kernel(
        hopper_mla,
        (workers, tiling.rows // BLOCK_M.value),
        fwd_params(problem, operands, work),
        plain_scoring(problem.scale, problem.softcap),
        view(operands.k),
        opaque(operands.k.shape[0]),
        geometry(problem, tiling),
        problem.dim,
        problem.page_size,
        num_warps=4,
        **launch_options(tiling.pdl, registers=128),
    )
