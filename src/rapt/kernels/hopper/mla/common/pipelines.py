"""The shared memory through which the warpgroups pass a block on.

There is room for only two blocks of keys, so each passes in two halves of its columns. The high half is scored, summed
and refilled first. The low half is summed during the next block's softmax, when the tensor cores would be idle.
A block that the producer widens from registers passes whole, which is quicker.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.gluon.pipeline import (
    VECTOR,
    Pipeline,
    beside,
    init_barriers,
    make_pipeline,
    make_signal,
    pipeline_of,
    widened,
)
from rapt.kernels.hopper.mla.common import config

BLOCK_M = gl.constexpr(config.MLA_BLOCK_M)
BLOCK_N = gl.constexpr(config.MLA_BLOCK_N)
V_DIM = gl.constexpr(config.MLA_V_DIM)
KEY_STAGES = gl.constexpr(config.MLA_STAGES)
HALF_DIM = gl.constexpr(config.MLA_V_DIM // 2)
LOW, HIGH = gl.constexpr(0), gl.constexpr(1)  # the high half includes the columns that the values lack
COPYING_THREADS = gl.constexpr(128)


class MlaPipelines(NamedTuple):
    """The pipelines. Queries and keys have one for the value's columns and, at dim 576, a second for the rest."""

    queries: tuple[Pipeline, ...]
    keys: tuple[Pipeline, ...]
    halves: tuple[Pipeline, Pipeline]  # the barriers of the keys
    scored: tuple[Pipeline, ...]  # unless blocks pass whole, one signal: a block's Q K^T has been issued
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
    DTYPE: gl.constexpr,
    DIM: gl.constexpr,
    COMMITS: gl.constexpr,
    RELEASES: gl.constexpr,
    FACTORS: gl.constexpr = 1,
    WHOLE: gl.constexpr = False,
) -> MlaPipelines:
    """COMMITS and RELEASES count the arrivals for a half of the keys: 1, or COPYING_THREADS if by cp.async."""
    # The queries and two blocks leave little for P.
    P_STAGES: gl.constexpr = 2 if DIM == V_DIM else 1
    queries = _make_head_pipelines(DTYPE, 1, BLOCK_M, DIM, COPYING_THREADS, 1)
    # The scoring warpgroup need not give a block back: it is done with it before the other two can start.
    keys = _make_head_pipelines(DTYPE, KEY_STAGES, BLOCK_N, DIM, COMMITS, 2 * RELEASES if WHOLE else RELEASES)
    if WHOLE:
        halves = keys[0], keys[0]
        scored: gl.tuple = ()
    else:
        halves = init_barriers(pipeline_of(keys[0].buffers), COMMITS, RELEASES), keys[0]
        scored = (init_barriers(make_signal(KEY_STAGES)),)
    p = init_barriers(make_pipeline(DTYPE, P_STAGES, BLOCK_M, BLOCK_N), CONSUMERS=2)
    row_scales = beside(p, gl.allocate_shared_memory(gl.float32, [P_STAGES, BLOCK_M], VECTOR))
    factors = init_barriers(
        pipeline_of(gl.allocate_shared_memory(gl.float32, [1, FACTORS * BLOCK_M], VECTOR)), CONSUMERS=2
    )
    return MlaPipelines(queries, keys, halves, scored, p, row_scales, factors)
