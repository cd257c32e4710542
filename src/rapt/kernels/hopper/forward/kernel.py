"""The Hopper forward kernel and its launcher.

There is one program an SM. A warp walks its work list and posts the jobs, and another streams K and V by TMA. Two
warpgroups own 64 rows of the tile each and take turns at the tensor cores; each has a warp that brings its queries and
takes away its output. With tiles of 64 rows there is one warpgroup, and room for more blocks of keys on their way.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from rapt.kernels.common.arguments import Geometry, geometry
from rapt.kernels.common.call import Call, call_record
from rapt.kernels.common.chain import launch_options, let_next_kernel_start, wait_for_previous_kernel
from rapt.kernels.common.work import Work
from rapt.kernels.hopper.boxes import descriptor
from rapt.kernels.hopper.channel import open_channel, open_ring
from rapt.kernels.hopper.forward.consumer import consume
from rapt.kernels.hopper.forward.jobs import CONSUMER_ROWS, open_jobs, post_jobs
from rapt.kernels.hopper.forward.keys import stream_keys
from rapt.kernels.hopper.forward.rows import move_rows
from rapt.kernels.hopper.scoring import Scoring, scoring_record
from rapt.problem.spec import Operands, Problem
from rapt.problem.tiling import Tiling
from rapt.recording import launch_kernel


@gluon.jit
def hopper_forward(
    call: Call,
    scoring: Scoring,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    G: Geometry,
    DIM: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    Q_STAGES: gl.constexpr,
    K_STAGES: gl.constexpr,
    V_STAGES: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = k_source.dtype
    TALL: gl.constexpr = G.ROWS > CONSUMER_ROWS
    upper = open_channel(DTYPE, Q_STAGES, CONSUMER_ROWS, DIM)
    lower = open_channel(DTYPE, Q_STAGES, CONSUMER_ROWS, DIM) if TALL else None
    keys = open_ring(DTYPE, K_STAGES, G.KEYS, DIM, 0)
    values = open_ring(DTYPE, V_STAGES, G.KEYS, DIM, K_STAGES)
    # A consumer does not release a job: the warp that stores its output does, later.
    jobs = open_jobs(READERS=3 if TALL else 2)
    wait_for_previous_kernel(G)
    let_next_kernel_start(G)
    if TALL:
        gl.warp_specialize(
            [
                (consume, (call, scoring, jobs, upper, keys, values, 0, G)),
                (consume, (call, scoring, jobs, lower, keys, values, 1, G)),
                (stream_keys, (call, jobs, k_source, v_source, keys, values, G, PAGE_SIZE)),
                (post_jobs, (call, jobs, G)),
                (move_rows, (call, jobs, upper, 0, G)),
                (move_rows, (call, jobs, lower, 1, G)),
            ],
            [4, 1, 1, 1, 1],
            [224, 56, 56, 56, 56],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (call, scoring, jobs, upper, keys, values, 0, G)),
                (stream_keys, (call, jobs, k_source, v_source, keys, values, G, PAGE_SIZE)),
                (post_jobs, (call, jobs, G)),
                (move_rows, (call, jobs, upper, 0, G)),
            ],
            [1, 1, 1],
            [88, 88, 88],
        )


def launch(
    problem: Problem, tiling: Tiling, stages: tuple[int, int, int], operands: Operands, work: Work, workers: int
) -> None:
    box_rows = math.gcd(problem.page_size, tiling.keys)
    launch_kernel(
        hopper_forward,
        (workers,),
        call_record(problem, operands, work),
        scoring_record(problem, operands),
        descriptor(operands.k, box_rows),
        descriptor(operands.v, box_rows),
        geometry(problem, tiling),
        problem.dim,
        problem.page_size,
        *stages,
        num_warps=4,
        **launch_options(tiling.chained, registers=168),
    )
