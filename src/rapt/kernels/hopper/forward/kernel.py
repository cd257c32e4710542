"""The Hopper forward kernel and its launcher.

There is one program an SM. A warp walks its work list and posts the jobs, and another streams K and V by TMA. Two
warpgroups own 64 rows of the tile each and take turns at the tensor cores; each has a warp that brings its queries and
takes away its output.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from rapt.kernels.common.arguments import Geometry, constants, geometry
from rapt.kernels.common.params import Call, call_record
from rapt.kernels.common.pdl import launch_options, let_next_kernel_start, wait_for_previous_kernel
from rapt.kernels.common.tile_scheduler import Work
from rapt.kernels.common.tiling import Tiling
from rapt.kernels.gluon.pipeline import open_channel, open_ring, widened
from rapt.kernels.gluon.tma import bias_descriptor, descriptor
from rapt.kernels.hopper.common.scoring import Scoring, scoring_record
from rapt.kernels.hopper.common.widths import padded_widths, value_slices
from rapt.kernels.hopper.forward.mainloop import consume
from rapt.kernels.hopper.forward.params import Rings, Shape
from rapt.kernels.hopper.forward.producer import stream_keys
from rapt.kernels.hopper.forward.row_io import move_rows
from rapt.kernels.hopper.forward.tile_scheduler import CONSUMER_ROWS, open_jobs, post_jobs
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel


@gluon.jit
def hopper_forward(
    call: Call,
    scoring: Scoring,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    bias_source: tma.tensor_descriptor | None,
    G: Geometry,
    S: Shape,
) -> None:
    """The partitions arm the channels, while the first job is being found."""
    DTYPE: gl.constexpr = k_source.dtype
    upper = widened(open_channel(DTYPE, S.Q_STAGES, CONSUMER_ROWS, S.K_WIDTH), S.K_REST)
    lower = widened(open_channel(DTYPE, S.Q_STAGES, CONSUMER_ROWS, S.K_WIDTH), S.K_REST)
    rings = Rings(
        widened(open_ring(DTYPE, S.K_STAGES, G.KEYS, S.K_WIDTH, 0), S.K_REST),
        open_ring(DTYPE, S.V_STAGES, G.KEYS, S.V_WIDTH, S.K_STAGES),
        open_ring(DTYPE, S.BIAS_STAGES, CONSUMER_ROWS, 2 * G.KEYS, S.K_STAGES + S.V_STAGES) if S.BIAS_STAGES else None,
    )
    jobs = open_jobs()
    wait_for_previous_kernel(G)
    let_next_kernel_start(G)
    gl.warp_specialize(
        [
            (consume, (call, scoring, jobs, upper, rings, 0, G, S)),
            (consume, (call, scoring, jobs, lower, rings, 1, G, S)),
            (stream_keys, (call, jobs, k_source, v_source, bias_source, rings, G, S)),
            (post_jobs, (call, jobs, G)),
            (move_rows, (call, jobs, upper, 0, G, S)),
            (move_rows, (call, jobs, lower, 1, G, S)),
        ],
        [4, 1, 1, 1, 1],
        [224, 56, 56, 56, 56],
    )


def launch(
    problem: Problem, tiling: Tiling, buffers: tuple[int, ...], operands: Operands, work: Work, workers: int
) -> None:
    box_rows, widths = math.gcd(problem.page_size, tiling.keys), padded_widths(problem)
    sharing = problem.kv_heads // operands.k.shape[2]
    launch_kernel(
        hopper_forward,
        (workers, value_slices(problem)),
        call_record(problem, operands, work),
        scoring_record(problem, operands),
        descriptor(operands.k, box_rows),
        descriptor(operands.v, box_rows),
        None if operands.bias is None else bias_descriptor(operands.bias, CONSUMER_ROWS.value),
        geometry(problem, tiling),
        constants(Shape, problem.dim, problem.v_dim, *widths, problem.page_size, sharing, *buffers),
        num_warps=4,
        **launch_options(tiling.chained, registers=168),
    )
