"""The Hopper backward kernel and its launcher. A program keeps BLOCK_N keys at a time on chip, with dK and dV.

Where that fills the GPU better, a GQA group's heads are split into *shares*, whose fp32 dK and dV are added in order.
So only the additions to dQ can change order between runs, and `reducer` fixes that if the bits must repeat.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from rapt.kernels.common.arguments import View, constants, opaque, view, window_reach
from rapt.kernels.common.block_lists import BlockLists, block_lists
from rapt.kernels.common.lengths import batch_record
from rapt.kernels.common.pdl import launch_options
from rapt.kernels.common.places import key_places
from rapt.kernels.common.stats import Stats, stats_record
from rapt.kernels.gluon.pipeline import (
    SWIZZLED,
    UNSWIZZLED,
    VECTOR,
    beside,
    init_barriers,
    make_keys_pipeline,
    make_pipeline,
    make_stats_pipeline,
    make_tma_pipeline,
    pipeline_of,
    store_pipeline_of,
    widened,
)
from rapt.kernels.gluon.ptx import instruction
from rapt.kernels.gluon.tma import bias_descriptor, bounded_descriptor, descriptor
from rapt.kernels.hopper.backward.config import HopperBwdConfig, backward_widths, is_ranked, key_parts
from rapt.kernels.hopper.backward.consumer import BwdParams, consumer, consumer_d64, d_q_consumer_d64
from rapt.kernels.hopper.backward.epilogue import Outputs
from rapt.kernels.hopper.backward.postprocess import Progress
from rapt.kernels.hopper.backward.producer import BwdPipelines, produce_stats, produce_tiles
from rapt.kernels.hopper.backward.reducer import reducer
from rapt.kernels.hopper.backward.tile_scheduler import BLOCK_M, Grid, make_block_pipeline
from rapt.kernels.hopper.common.scoring import Scoring, scoring_record
from rapt.problem.arithmetic import ceil_div
from rapt.problem.spec import Listed, Operands, Problem
from rapt.runtime.launch import launch_kernel

# The sums are added as rows of the widest TMA box.
_SUM_COLUMNS = 256
_NARROW = 64


class BwdTraits(NamedTuple):
    """The kernel's compile-time constants. TMA pads the head dims with zeros to the widths."""

    BLOCK_N: gl.constexpr
    DIM: gl.constexpr
    V_DIM: gl.constexpr
    K_WIDTH: gl.constexpr
    K_REST: gl.constexpr
    V_WIDTH: gl.constexpr
    Q_STAGES: gl.constexpr
    D_OUT_STAGES: gl.constexpr
    D_Q_STAGES: gl.constexpr
    WINDOWED: gl.constexpr
    REMAINDERS: gl.constexpr  # `stats` has a third plane
    IS_RANKED: gl.constexpr
    ORDERED: gl.constexpr  # the additions to dQ
    HAS_SHARES: gl.constexpr  # a group's heads are split into shares
    IS_NARROW: gl.constexpr  # see `mainloop_d64`


@gluon.jit(do_not_specialize=["share_rows"])
def hopper_backward(
    grid: Grid,
    scoring: Scoring,
    stats: Stats,
    progress: Progress,
    turns: BlockLists | None,
    stored_k: View,
    stored_v: View,
    d_k: View,
    d_v: View,
    share_rows: gl.tensor,
    scale: gl.tensor,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    bias: tma.tensor_descriptor | None,
    sums: tma.tensor_descriptor,
    rest_sums: tma.tensor_descriptor | None,
    d_k_boxes: tma.tensor_descriptor | None,
    d_v_boxes: tma.tensor_descriptor | None,
    S: BwdTraits,
) -> None:
    instruction("griddepcontrol.launch_dependents;")
    DTYPE: gl.constexpr = k.dtype
    STATS: gl.constexpr = 4 if scoring.unit is None else 2
    BIAS_COLUMNS: gl.constexpr = 0 if bias is None else S.BLOCK_N
    staging = gl.allocate_shared_memory(DTYPE, [S.D_Q_STAGES, 2 * BLOCK_M, S.K_WIDTH], SWIZZLED)
    if S.IS_NARROW:
        keys = init_barriers(make_pipeline(DTYPE, 2 if bias is None else 1, S.BLOCK_N, S.K_WIDTH), CONSUMERS=3)
        values = init_barriers(make_pipeline(DTYPE, 1, S.BLOCK_N, S.V_WIDTH), CONSUMERS=2)
        d_q = (init_barriers(pipeline_of(staging)),)
        d_kv = d_q
        if not S.HAS_SHARES:
            d_kv = (init_barriers(make_pipeline(DTYPE, 2, S.BLOCK_N, S.K_WIDTH), PRODUCERS=2),)
    else:
        keys = init_barriers(make_keys_pipeline(DTYPE, S.BLOCK_N, S.K_WIDTH, 0))
        values = init_barriers(make_keys_pipeline(DTYPE, S.BLOCK_N, S.V_WIDTH, 1))
        d_q = widened(init_barriers(store_pipeline_of(staging)), S.K_REST)
        d_kv = d_q
    statistics = init_barriers(make_stats_pipeline(2, STATS * BLOCK_M, S.Q_STAGES + S.D_OUT_STAGES))
    pipelines = BwdPipelines(
        widened(keys, S.K_REST),
        values,
        widened(init_barriers(make_tma_pipeline(DTYPE, S.Q_STAGES, BLOCK_M, S.K_WIDTH, 0)), S.K_REST),
        widened(init_barriers(make_tma_pipeline(DTYPE, S.D_OUT_STAGES, BLOCK_M, S.V_WIDTH, S.Q_STAGES)), BIAS_COLUMNS),
        statistics,
        beside(statistics, gl.allocate_shared_memory(gl.int32, [2, 1], VECTOR)),
        d_q,
        d_kv,
        make_block_pipeline(S.D_Q_STAGES),
    )
    args = BwdParams(grid, Outputs(d_k, d_v, share_rows, scale))
    targets = (sums,) if rest_sums is None else (sums, rest_sums)
    if S.IS_NARROW:
        d_scores_pipe = init_barriers(make_pipeline(DTYPE, 3, S.BLOCK_N, BLOCK_M), PRODUCERS=2)
        gl.warp_specialize(
            [
                (consumer_d64, (args, scoring, pipelines, d_scores_pipe, 0, S)),
                (consumer_d64, (args, scoring, pipelines, d_scores_pipe, 1, S)),
                (d_q_consumer_d64, (grid, pipelines, d_scores_pipe)),
                (produce_tiles, (grid, pipelines, q, k, v, d_out, bias, S)),
                (produce_stats, (grid, pipelines, stats, stored_k, stored_v, S)),
                (reducer, (grid, pipelines, targets, progress, turns, d_k_boxes, d_v_boxes, 0, S)),
                (reducer, (grid, pipelines, targets, progress, turns, d_k_boxes, d_v_boxes, 1, S)),
            ],
            [4, 4, 1, 1, 1, 1],
            [208, 72, 24, 24, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (args, scoring, pipelines, S)),
                (produce_tiles, (grid, pipelines, q, k, v, d_out, bias, S)),
                (produce_stats, (grid, pipelines, stats, stored_k, stored_v, S)),
                (reducer, (grid, pipelines, targets, progress, turns, d_k_boxes, d_v_boxes, 0, S)),
                (reducer, (grid, pipelines, targets, progress, turns, d_k_boxes, d_v_boxes, 1, S)),
            ],
            [1, 1, 1, 1],
            [24, 24, 24, 24],
        )


def _sums_descriptor(sums: Tensor, columns: range) -> TensorDescriptor:
    """TMA descriptor of dQ's sums, 16 columns of a warp's tokens a row. It omits padding, as this can saturate L2."""
    box = [BLOCK_M.value // 16, sums.shape[1] // 16, _SUM_COLUMNS]
    real = sums.view(-1, *box[1:])[:, : ceil_div(len(columns), 16)]
    return TensorDescriptor.from_tensor(real, box, UNSWIZZLED.value)


def launch(
    problem: Problem,
    config: HopperBwdConfig,
    operands: Operands,
    stats: Tensor,
    sums: Sequence[Tensor],
    tickets: Tensor,
    progress: Progress,
    turns: Listed | None,
    shares: tuple[Tensor, Tensor] | None,
) -> None:
    """Runs the kernel. `sums` take dQ, by parts of the key, and any `shares` dK and dV. `tickets` start at 0."""
    gradients = operands.gradients
    assert gradients is not None
    entries = problem.kv_entries
    lanes, places = problem.kv_heads * config.shares, key_places(problem, config.keys) // entries
    counts = map(opaque, (entries * lanes, lanes, places, config.width, config.closing, config.shares, problem.group))
    fields = *counts, block_lists(operands.block_lists)
    d_k, d_v = (gradients.k, gradients.v) if shares is None else (part[0] for part in shares)
    widths, windowed = backward_widths(problem), problem.window.left is not None
    is_narrow = widths[0] == _NARROW
    warps, registers = (4, 128) if is_narrow else (8, 168)
    first_sums, *rest_sums = map(_sums_descriptor, sums, key_parts(problem))
    launch_kernel(
        hopper_backward,
        (config.programs,),
        Grid(tickets, batch_record(problem, operands.lengths), window_reach(problem), *fields),
        scoring_record(problem, operands),
        stats_record(problem, operands, stats),
        progress,
        block_lists(turns),
        view(operands.k),
        view(operands.v),
        view(d_k),
        view(d_v),
        gradients.k.numel() // problem.dim,
        problem.scale,
        bounded_descriptor(operands.q, BLOCK_M.value),
        bounded_descriptor(operands.k, config.keys),
        bounded_descriptor(operands.v, config.keys),
        bounded_descriptor(gradients.out, BLOCK_M.value),
        None if operands.bias is None else bias_descriptor(operands.bias, BLOCK_M.value),
        first_sums,
        rest_sums[0] if rest_sums else None,
        *(descriptor(gradient, config.keys) if shares is None else None for gradient in (d_k, d_v)),
        constants(
            BwdTraits,
            config.keys,
            problem.dim,
            problem.v_dim,
            *widths,
            *config.stages,
            windowed,
            problem.may_offset_rows,
            is_ranked(problem),
            problem.deterministic,
            shares is not None,
            is_narrow,
        ),
        num_warps=warps,
        **launch_options(pdl=False, registers=registers),
    )
