"""The Hopper MLA kernel and its launcher.

There is one program an SM, which takes 64 rows through a planned work list, by the steps in `common`. The two halves of
a 128-row tile go to two programs that walk the same list at the same time, and so share its keys in L2.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import Geometry, constants, geometry
from rapt.kernels.common.cache import Cache, cache_record
from rapt.kernels.common.params import FwdParams, fwd_params
from rapt.kernels.common.pdl import launch_options, pdl_launch_dependents, pdl_wait
from rapt.kernels.common.tile_scheduler import Work
from rapt.kernels.common.tiling import Tiling
from rapt.kernels.hopper.common.scoring import Scoring, plain_scoring
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, COPYING_THREADS, make_mla_pipelines
from rapt.kernels.hopper.mla.epilogue import INVARIANT_FACTORS
from rapt.kernels.hopper.mla.mainloop import MlaTraits, producer, pv_mainloop, qk_mainloop
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel


@gluon.jit
def hopper_mla(args: FwdParams, scoring: Scoring, cache: Cache, G: Geometry, S: MlaTraits) -> None:
    COMMITS: gl.constexpr = 1 if S.IS_FP8 else COPYING_THREADS
    pipelines = make_mla_pipelines(
        args.q.data.dtype.element_ty, S.DIM, COMMITS, 1, INVARIANT_FACTORS if G.INVARIANT else 1, S.IS_FP8
    )
    pdl_wait(G)
    pdl_launch_dependents(G)
    gl.warp_specialize(
        [
            (pv_mainloop, (args, pipelines, 0, G)),
            (pv_mainloop, (args, pipelines, 1, G)),
            (qk_mainloop, (args, scoring, cache, pipelines, G, S)),
            (producer, (args, cache, pipelines, G, S)),
        ],
        [4, 4, 4],
        [160, 96, 96] if S.IS_FP8 else [168, 104, 72],
    )


def launch(problem: Problem, tiling: Tiling, tuning: None, operands: Operands, work: Work, workers: int) -> None:
    if problem.has_fp8_cache:
        q_rope = None if operands.q_rope is None else operands.q_rope.view(torch.float16)
        operands = operands._replace(q=operands.q.view(torch.float16), q_rope=q_rope)
    launch_kernel(
        hopper_mla,
        (workers, tiling.rows // BLOCK_M.value),
        fwd_params(problem, operands, work),
        plain_scoring(problem.scale, problem.softcap),
        cache_record(operands),
        geometry(problem, tiling),
        constants(MlaTraits, problem.dim, problem.page_size, problem.has_fp8_cache, problem.dtype == torch.bfloat16),
        num_warps=4,
        **launch_options(tiling.pdl, registers=128),
    )
