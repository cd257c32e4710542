"""The Hopper latent kernel and its launcher.

There is one program an SM, which takes 64 rows through a planned work list, by the steps in `relay`. The two halves of
a 128-row tile go to two programs that walk the same list at the same time, and so share its keys in L2.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import Geometry, View, geometry, opaque, view
from rapt.kernels.common.params import Call, call_record
from rapt.kernels.common.pdl import launch_options, let_next_kernel_start, wait_for_previous_kernel
from rapt.kernels.common.tile_scheduler import Work
from rapt.kernels.common.tiling import Tiling
from rapt.kernels.hopper.common.scoring import Scoring, plain_scoring
from rapt.kernels.hopper.mla.common.buffers import ROWS, open_buffers
from rapt.kernels.hopper.mla.mainloop import copy, score, sum_values
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel


@gluon.jit
def hopper_latent(
    call: Call, scoring: Scoring, cache: View, pages: gl.tensor, G: Geometry, DIM: gl.constexpr, PAGE_SIZE: gl.constexpr
) -> None:
    buffers = open_buffers(cache.data.dtype.element_ty, DIM)
    wait_for_previous_kernel(G)
    let_next_kernel_start(G)
    gl.warp_specialize(
        [
            (sum_values, (call, buffers, 0, G)),
            (sum_values, (call, buffers, 1, G)),
            (score, (call, scoring, buffers, G)),
            (copy, (call, cache, pages, buffers, PAGE_SIZE, G)),
        ],
        [4, 4, 4],
        [168, 104, 72],
    )


def launch(problem: Problem, tiling: Tiling, tuning: None, operands: Operands, work: Work, workers: int) -> None:
    launch_kernel(
        hopper_latent,
        (workers, tiling.rows // ROWS.value),
        call_record(problem, operands, work),
        plain_scoring(problem.scale, problem.softcap),
        view(operands.k),
        opaque(len(operands.k)),
        geometry(problem, tiling),
        problem.dim,
        problem.page_size,
        num_warps=4,
        **launch_options(tiling.chained, registers=128),
    )
