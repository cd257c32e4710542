"""The shared memory through which the warpgroups pass a block on."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.gluon.pipeline import VECTOR, Pipeline, beside, init_barriers, make_pipeline, pipeline_of, widened
from rapt.kernels.hopper.mla.common import config

BLOCK_M = gl.constexpr(config.MLA_BLOCK_M)
BLOCK_N = gl.constexpr(config.MLA_BLOCK_N)
V_DIM = gl.constexpr(config.MLA_V_DIM)
_KEY_STAGES = gl.constexpr(config.MLA_STAGES)
_COPYING_THREADS = gl.constexpr(128)


class MlaPipelines(NamedTuple):
    """The pipelines. Queries and keys have one for the value's columns and, at dim 576, a second for the rest."""

    queries: tuple[Pipeline, ...]
    keys: tuple[Pipeline, ...]
    p: Pipeline
    row_scales: Pipeline  # beside P
    factors: Pipeline  # one a work tile, which turn sums into results; or with `invariant`, four: see `mla.epilogue`


@gluon.jit
def _make_head_pipelines(
    DTYPE: gl.constexpr,
    STAGES: gl.constexpr,
    HEIGHT: gl.constexpr,
    DIM: gl.constexpr,
    PRODUCERS: gl.constexpr,
    CONSUMERS: gl.constexpr,
) -> gl.tuple:
    return widened(init_barriers(make_pipeline(DTYPE, STAGES, HEIGHT, V_DIM), PRODUCERS, CONSUMERS), DIM - V_DIM)


@gluon.jit
def make_mla_pipelines(
    DTYPE: gl.constexpr, DIM: gl.constexpr, IS_FP8: gl.constexpr = False, FACTORS: gl.constexpr = 1
) -> MlaPipelines:
    # The queries and two blocks leave little for P.
    P_STAGES: gl.constexpr = 2 if DIM == V_DIM else 1
    queries = _make_head_pipelines(DTYPE, 1, BLOCK_M, DIM, _COPYING_THREADS, 1)
    # The scoring warpgroup need not give a block back: it is done with it before the other two can start.
    keys = _make_head_pipelines(DTYPE, _KEY_STAGES, BLOCK_N, DIM, 1 if IS_FP8 else _COPYING_THREADS, 2)
    p = init_barriers(make_pipeline(DTYPE, P_STAGES, BLOCK_M, BLOCK_N), CONSUMERS=2)
    row_scales = beside(p, gl.allocate_shared_memory(gl.float32, [P_STAGES, BLOCK_M], VECTOR))
    factors = init_barriers(
        pipeline_of(gl.allocate_shared_memory(gl.float32, [1, FACTORS * BLOCK_M], VECTOR)), CONSUMERS=2
    )
    return MlaPipelines(queries, keys, p, row_scales, factors)
