"""The Hopper forward kernel and its launcher."""

import math

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from rapt.kernels.common.arguments import Geometry, View, constants, geometry
from rapt.kernels.common.cache import Cache, cache_record
from rapt.kernels.common.params import FwdParams, fwd_params
from rapt.kernels.common.pdl import launch_options, pdl_launch_dependents
from rapt.kernels.common.tile_scheduler import Work
from rapt.kernels.common.tiling import Tiling
from rapt.kernels.gluon.pipeline import (
    SWIZZLED,
    VECTOR,
    Pipeline,
    allocate_tiles,
    beside,
    make_pipeline,
    make_tma_pipeline,
    pipeline_of,
    tma_pipeline_of,
    widened,
)
from rapt.kernels.gluon.tma import bias_descriptor, descriptor
from rapt.kernels.hopper.common.fp8 import half_dtype
from rapt.kernels.hopper.common.long_requests import FORWARD, has_long_work, outlast_the_other, wait_if_first
from rapt.kernels.hopper.common.scoring import Scoring, scoring_record
from rapt.kernels.hopper.common.widths import padded_widths, value_slices
from rapt.kernels.hopper.forward.config import gathers, has_short_tiles, listed_keys
from rapt.kernels.hopper.forward.consumer import consume
from rapt.kernels.hopper.forward.eight_bit import host as eight_bit
from rapt.kernels.hopper.forward.eight_bit.config import reads_scratch
from rapt.kernels.hopper.forward.eight_bit.consumer import make_ones
from rapt.kernels.hopper.forward.eight_bit.gather import IN_PIECES, gather_keys, gather_values
from rapt.kernels.hopper.forward.eight_bit.params import FIRST_MEAN, SCALE_WORDS, TERM_WORDS, EightBitParams
from rapt.kernels.hopper.forward.gather import Slots, gather_rows, make_slots, produce_slots, widen_rows
from rapt.kernels.hopper.forward.params import FwdTraits, KvPipelines, Queries
from rapt.kernels.hopper.forward.producer import produce_kv
from rapt.kernels.hopper.forward.row_io import load_q_store_o
from rapt.kernels.hopper.forward.staging.config import Staged
from rapt.kernels.hopper.forward.staging.kernel import Spans, spans_record
from rapt.kernels.hopper.forward.tile_scheduler import (
    WARPGROUP_M,
    make_demand,
    make_scheduler_pipeline,
    post_work_tiles,
)
from rapt.problem.eight_bit import quantized_width
from rapt.problem.spec import Operands, Problem
from rapt.runtime.gluon_compat import SPILLS_SOONER, reinterpret
from rapt.runtime.launch import launch_kernel


@gluon.jit
def hopper_forward(
    args: FwdParams,
    scoring: Scoring,
    cache: Cache,
    spans: Spans | None,
    eight: EightBitParams | None,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    bias_source: tma.tensor_descriptor | None,
    G: Geometry,
    S: FwdTraits,
) -> None:
    """Attention over a work list. The partitions initialise the pipelines while the first work tile is being found."""
    DTYPE: gl.constexpr = args.q.data.dtype.element_ty
    upper, lower = _make_queries(DTYPE, S), _make_queries(DTYPE, S)
    keys = widened(make_tma_pipeline(DTYPE, S.K_STAGES, G.BLOCK_N, S.K_WIDTH, 0), S.K_REST)
    pipelines = KvPipelines(
        keys,
        _make_values(DTYPE, G, S),
        make_tma_pipeline(DTYPE, S.BIAS_STAGES, WARPGROUP_M, 2 * G.BLOCK_N, S.K_STAGES + S.V_STAGES)
        if S.BIAS_STAGES
        else None,
        _words_beside(keys[0], SCALE_WORDS) if S.INT8_SCORES else None,
        make_ones(G.BLOCK_N) if S.FP8_WEIGHTS else None,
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
                (consume, (args, scoring, scheduler, upper, pipelines, 0, G, S)),
                (consume, (args, scoring, scheduler, lower, pipelines, 1, G, S)),
                (_gather, (slots, cache.k, k_source, pipelines.k, False, G, S)),
                (_gather, (slots, cache.v, v_source, (pipelines.v,), True, G, S)),
                (produce_slots, (args, cache, spans, scheduler, slots, G, S)),
                (post_work_tiles, (args, cache, scheduler, demand, G, S)),
                (load_q_store_o, (args, eight, scheduler, upper, 0, G, S)),
                (load_q_store_o, (args, eight, scheduler, lower, 1, G, S)),
            ],
            [4, 2, 2, 1, 1, 1, 1],
            [216, 40, 40, 40, 40, 40, 40],
        )
    else:
        # Elsewhere the producers would lose more by giving up registers than the consumers gain.
        CROWDED: gl.constexpr = S.EIGHT_BIT or (SPILLS_SOONER and S.V_WIDTH == 128 and not S.BIAS_STAGES)
        gl.warp_specialize(
            [
                (consume, (args, scoring, scheduler, upper, pipelines, 0, G, S)),
                (consume, (args, scoring, scheduler, lower, pipelines, 1, G, S)),
                (produce_kv, (args, eight, scheduler, demand, k_source, v_source, bias_source, pipelines, G, S)),
                (post_work_tiles, (args, cache, scheduler, demand, G, S)),
                (load_q_store_o, (args, eight, scheduler, upper, 0, G, S)),
                (load_q_store_o, (args, eight, scheduler, lower, 1, G, S)),
            ],
            [4, 1, 1, 1, 1],
            [232, 40, 40, 40, 40] if CROWDED else [224, 56, 56, 56, 56],
        )
    outlast_the_other(args.work.long, G)


@gluon.jit
def _gather(
    slots: Slots,
    cache: View,
    staged: tma.tensor_descriptor | None,
    parts: gl.tuple,
    IS_V: gl.constexpr,
    G: gl.constexpr,
    S: gl.constexpr,
) -> None:
    if S.EIGHT_BIT:
        (gather_values if IS_V else gather_keys)(slots, cache, parts[0], G, S)
    else:
        (widen_rows if S.IS_FP8 else gather_rows)(slots, cache, staged, parts, IS_V, G, S)


@gluon.jit
def _make_queries(DTYPE: gl.constexpr, S: gl.constexpr) -> Queries:
    if S.EIGHT_BIT:
        # Each buffer of 16-bit outputs starts with the queries, and may have room for them several times.
        TILES: gl.constexpr = max(2 * S.V_WIDTH // S.K_WIDTH, 1)
        narrow = allocate_tiles(DTYPE, S.Q_STAGES * TILES, WARPGROUP_M, S.K_WIDTH)
        SHAPE: gl.constexpr = (S.Q_STAGES, WARPGROUP_M, gl.constexpr(TILES * S.K_WIDTH // 2))
        first = pipeline_of(reinterpret(narrow, SHAPE, SWIZZLED, half_dtype(S.IS_BF16)))
        queries = Queries(
            (first,), _words_beside(first, TERM_WORDS if S.FP8_WEIGHTS else FIRST_MEAN), beside(first, narrow)
        )
    else:
        first = make_pipeline(DTYPE, S.Q_STAGES, WARPGROUP_M, S.K_WIDTH)
        factors = _words_beside(first, WARPGROUP_M) if S.IS_FP8 else 0
        queries = Queries(widened(first, S.K_REST), factors, 0)
    return queries


@gluon.jit
def _make_values(Q_DTYPE: gl.constexpr, G: gl.constexpr, S: gl.constexpr) -> Pipeline:
    if S.FP8_WEIGHTS and S.GATHERS:
        buffers = gl.allocate_shared_memory(gl.float8e4nv, [S.V_STAGES, S.V_WIDTH, G.BLOCK_N], IN_PIECES)
        values = tma_pipeline_of(buffers, S.K_STAGES)
    elif S.FP8_WEIGHTS:
        values = make_tma_pipeline(gl.float8e4nv, S.V_STAGES, S.V_WIDTH, G.BLOCK_N, S.K_STAGES)
    else:
        DTYPE: gl.constexpr = half_dtype(S.INT8_SCORES and S.IS_BF16) if S.EIGHT_BIT else Q_DTYPE
        values = make_tma_pipeline(DTYPE, S.V_STAGES, G.BLOCK_N, S.V_WIDTH, S.K_STAGES)
    return values


@gluon.jit
def _words_beside(pipeline: Pipeline, WORDS: gl.constexpr) -> Pipeline:
    STAGES: gl.constexpr = pipeline.buffers.shape[0]
    return beside(pipeline, gl.allocate_shared_memory(gl.float32, [STAGES, WORDS], VECTOR))


def _traits(problem: Problem, buffers: tuple[int, ...], operands: Operands) -> FwdTraits:
    dim = quantized_width(problem.dim) if problem.quantize else problem.dim
    sizes = dim, problem.v_dim, *padded_widths(problem), problem.page_size, problem.kv_heads // operands.k.shape[2]
    producers = (True, 2, 512) if gathers(problem) else (False, 1, 384)
    dtypes = problem.has_fp8_cache and not problem.fp8_queries, operands.out.dtype == torch.bfloat16
    modes = problem.is_eight_bit, problem.quantize is not None, problem.has_fp8_weights
    return constants(FwdTraits, *sizes, has_short_tiles(problem), *buffers, *producers, *dtypes, *modes)


def launch(
    problem: Problem,
    tiling: Tiling,
    buffers: tuple[int, ...],
    operands: Operands,
    work: Work,
    workers: int,
    staged: Staged | None = None,
) -> None:
    traits, is_gathered, eight = _traits(problem, buffers, operands), gathers(problem), None
    if problem.is_eight_bit:
        q, sources, eight = eight_bit.prepare(problem, operands, tiling.keys)
        operands = operands._replace(q=q, k_scale=None, v_scale=None)
    else:
        box_rows = math.gcd(problem.page_size, listed_keys(problem, tiling) if problem.skips_blocks else tiling.keys)
        sources = tuple(None if is_gathered else descriptor(tensor, box_rows) for tensor in (operands.k, operands.v))
        if staged is not None:
            sources = descriptor(staged.k, tiling.keys), descriptor(staged.v, tiling.keys)
        if problem.has_fp8_cache:
            operands = operands._replace(q=operands.q.view(torch.float16), out=operands.out.view(torch.float16))
    launch_kernel(
        hopper_forward,
        (workers, value_slices(problem)),
        fwd_params(problem, operands, work),
        scoring_record(problem, operands),
        cache_record(operands) if is_gathered else None,
        None if staged is None else spans_record(staged),
        eight,
        *sources,
        None if operands.bias is None else bias_descriptor(operands.bias, WARPGROUP_M.value),
        geometry(problem, tiling)._replace(JOINS_CELLS=gl.constexpr(not reads_scratch(problem))),
        traits,
        num_warps=4,
        **launch_options(tiling.pdl, registers=128 if is_gathered else 168),
    )
