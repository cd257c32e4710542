"""The Hopper forward kernel and its launcher."""

import math

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from rapt.kernels.common.arguments import Geometry, constants, geometry
from rapt.kernels.common.cache import Cache, cache_record
from rapt.kernels.common.params import FwdParams, fwd_params
from rapt.kernels.common.pdl import launch_options, pdl_launch_dependents
from rapt.kernels.common.tile_scheduler import Work
from rapt.kernels.common.tiling import Tiling
from rapt.kernels.gluon.pipeline import VECTOR, beside, make_pipeline, make_tma_pipeline, widened
from rapt.kernels.gluon.tma import bias_descriptor, descriptor
from rapt.kernels.hopper.common.long_requests import FORWARD, has_long_work, outlast_the_other, wait_if_first
from rapt.kernels.hopper.common.scoring import Scoring, scoring_record
from rapt.kernels.hopper.common.widths import padded_widths, value_slices
from rapt.kernels.hopper.forward.config import gathers, listed_keys
from rapt.kernels.hopper.forward.gather import gather_rows, make_slots, produce_slots, widen_rows
from rapt.kernels.hopper.forward.mainloop import mainloop
from rapt.kernels.hopper.forward.params import FwdTraits, KvPipelines, Queries
from rapt.kernels.hopper.forward.producer import produce_kv
from rapt.kernels.hopper.forward.row_io import load_q_store_o
from rapt.kernels.hopper.forward.tile_scheduler import (
    WARPGROUP_M,
    make_demand,
    make_scheduler_pipeline,
    post_work_tiles,
)
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel


@gluon.jit
def hopper_forward(
    args: FwdParams,
    scoring: Scoring,
    cache: Cache,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    bias_source: tma.tensor_descriptor | None,
    G: Geometry,
    S: FwdTraits,
) -> None:
    """Attention over a work list. The partitions initialise the pipelines while the first work tile is being found."""
    DTYPE: gl.constexpr = args.q.data.dtype.element_ty
    upper, lower = _make_queries(DTYPE, S), _make_queries(DTYPE, S)
    pipelines = KvPipelines(
        widened(make_tma_pipeline(DTYPE, S.K_STAGES, G.BLOCK_N, S.K_WIDTH, 0), S.K_REST),
        make_tma_pipeline(DTYPE, S.V_STAGES, G.BLOCK_N, S.V_WIDTH, S.K_STAGES),
        make_tma_pipeline(DTYPE, S.BIAS_STAGES, WARPGROUP_M, 2 * G.BLOCK_N, S.K_STAGES + S.V_STAGES)
        if S.BIAS_STAGES
        else None,
    )
    scheduler = make_scheduler_pipeline()
    demand = make_demand(args)
    wait_if_first(args.work.long, FORWARD, G)
    pdl_launch_dependents(G)
    if args.work.long is not None:
        if ~has_long_work(args.work, args.window, G):
            outlast_the_other(args.work.long, G)
            return
    if S.GATHERS:
        slots = make_slots(G)
        gl.warp_specialize(
            [
                (mainloop, (args, scoring, scheduler, upper, pipelines, 0, G, S)),
                (mainloop, (args, scoring, scheduler, lower, pipelines, 1, G, S)),
                (widen_rows if S.IS_FP8 else gather_rows, (slots, cache.k, pipelines.k, False, G, S)),
                (widen_rows if S.IS_FP8 else gather_rows, (slots, cache.v, (pipelines.v,), True, G, S)),
                (produce_slots, (args, cache, scheduler, slots, G, S)),
                (post_work_tiles, (args, cache, scheduler, demand, G, S)),
                (load_q_store_o, (args, scheduler, upper, 0, G, S)),
                (load_q_store_o, (args, scheduler, lower, 1, G, S)),
            ],
            [4, 2, 2, 1, 1, 1, 1],
            [216, 40, 40, 40, 40, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (mainloop, (args, scoring, scheduler, upper, pipelines, 0, G, S)),
                (mainloop, (args, scoring, scheduler, lower, pipelines, 1, G, S)),
                (produce_kv, (args, scheduler, demand, k_source, v_source, bias_source, pipelines, G, S)),
                (post_work_tiles, (args, cache, scheduler, demand, G, S)),
                (load_q_store_o, (args, scheduler, upper, 0, G, S)),
                (load_q_store_o, (args, scheduler, lower, 1, G, S)),
            ],
            [4, 1, 1, 1, 1],
            [224, 56, 56, 56, 56],
        )
    outlast_the_other(args.work.long, G)


@gluon.jit
def _make_queries(DTYPE: gl.constexpr, S: gl.constexpr) -> Queries:
    first = make_pipeline(DTYPE, S.Q_STAGES, WARPGROUP_M, S.K_WIDTH)
    factors = beside(first, gl.allocate_shared_memory(gl.float32, [S.Q_STAGES, WARPGROUP_M], VECTOR)) if S.IS_FP8 else 0
    return Queries(widened(first, S.K_REST), factors)


def launch(
    problem: Problem, tiling: Tiling, buffers: tuple[int, ...], operands: Operands, work: Work, workers: int
) -> None:
    box_rows = math.gcd(problem.page_size, listed_keys(tiling) if problem.skips_blocks else tiling.keys)
    sizes = problem.dim, problem.v_dim, *padded_widths(problem), problem.page_size
    sharing, is_gathered, is_fp8 = problem.kv_heads // operands.k.shape[2], gathers(problem), problem.has_fp8_cache
    warps, threads, registers = (2, 512, 128) if is_gathered else (1, 384, 168)
    if is_fp8:
        operands = operands._replace(q=operands.q.view(torch.float16), out=operands.out.view(torch.float16))
    launch_kernel(
        hopper_forward,
        (workers, value_slices(problem)),
        fwd_params(problem, operands, work),
        scoring_record(problem, operands),
        cache_record(operands) if is_gathered else None,
        *(None if is_gathered else descriptor(tensor, box_rows) for tensor in (operands.k, operands.v)),
        None if operands.bias is None else bias_descriptor(operands.bias, WARPGROUP_M.value),
        geometry(problem, tiling),
        constants(
            FwdTraits, *sizes, sharing, *buffers, is_gathered, warps, threads, is_fp8, problem.dtype == torch.bfloat16
        ),
        num_warps=4,
        **launch_options(tiling.pdl, registers=registers),
    )
