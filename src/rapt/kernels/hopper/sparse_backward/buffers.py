"""What the kernel's partitions share: a work tile, shared memory, and the scaling of P and dS."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.results import Rows
from rapt.kernels.common.sparse_rows import SparseParams, head_rows, listed
from rapt.kernels.gluon.pipeline import (
    PANEL,
    SWIZZLED,
    VECTOR,
    Pipeline,
    beside,
    init_barriers,
    make_load_pipeline,
    make_pipeline,
    make_private_buffer,
    stage_of,
    widened,
)
from rapt.kernels.gluon.ptx import from_here
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, V_DIM
from rapt.runtime.gluon_compat import reinterpret

BLOCK_N = gl.constexpr(32)  # the scatter takes two blocks at once, since a product has 64 rows
KEY_STAGES = gl.constexpr(2)
VALUE_PANELS = gl.constexpr(V_DIM.value // PANEL.value)
_COPYING_THREADS = gl.constexpr(256)
_MOST_GAIN_BITS = gl.constexpr(14)  # fp16 holds 2**14


class TokenTile(NamedTuple):
    token: gl.tensor
    first_head: gl.tensor
    start: gl.tensor  # of the token's list
    length: gl.tensor


class Buffers(NamedTuple):
    """The tuples are as from `widened`. Q, dO and the statistics are committed together, once."""

    q: tuple[Pipeline, ...]
    d_out: Pipeline
    stats: gl.shared_memory_descriptor  # [2, heads]: the LSEs, negated and in base 2, and the deltas
    keys: tuple[Pipeline, ...]  # never released, as their producer is the last to read them
    p: Pipeline  # [keys, heads], times the gain. Only the scatter releases it: dQ is done before the next keys come.
    d_scores: Pipeline  # beside P; times the gain and the scale


@gluon.jit
def make_buffers(DTYPE: gl.constexpr, DIM: gl.constexpr, SCATTERS: gl.constexpr) -> Buffers:
    P_STAGES: gl.constexpr = 4 if DIM == V_DIM else 2  # as many as fit
    p = init_barriers(make_pipeline(DTYPE, P_STAGES, BLOCK_N, BLOCK_M), 1, SCATTERS)
    return Buffers(
        widened(init_barriers(make_load_pipeline(DTYPE, 1, BLOCK_M, V_DIM)), DIM - V_DIM),
        make_private_buffer(DTYPE, BLOCK_M, V_DIM),
        gl.allocate_shared_memory(gl.float32, [2, BLOCK_M], VECTOR),
        widened(init_barriers(make_load_pipeline(DTYPE, KEY_STAGES, BLOCK_N, V_DIM), _COPYING_THREADS), DIM - V_DIM),
        p,
        beside(p, gl.allocate_shared_memory(DTYPE, [P_STAGES, BLOCK_N, BLOCK_M], SWIZZLED)),
    )


@gluon.jit
def two_stages(pipeline: Pipeline, block: gl.tensor) -> gl.shared_memory_descriptor:
    """The buffers of an even block and of the next, as one."""
    SHAPE: gl.constexpr = _paired_shape(pipeline.buffers.shape)
    return reinterpret(pipeline.buffers, SHAPE, SWIZZLED).index(stage_of(pipeline, block) >> 1)


@gluon.constexpr_function
def _paired_shape(shape: list[int]) -> list[int]:
    return [shape[0] // 2, 2 * shape[1], shape[2]]


@gluon.jit
def block_count(tile: TokenTile) -> gl.tensor:
    return 2 * gl.cdiv(tile.length, 2 * BLOCK_N)


@gluon.jit
def tile_heads(args: SparseParams, tile: TokenTile, LAYOUT: gl.constexpr) -> Rows:
    return head_rows(args, tile.token, tile.first_head + gl.arange(0, BLOCK_M, LAYOUT))


@gluon.jit
def block_indices(
    args: SparseParams, tile: TokenTile, block: gl.tensor, LAYOUT: gl.constexpr, BLOCKS: gl.constexpr = 1
) -> gl.tensor:
    places = gl.arange(0, BLOCKS * BLOCK_N, LAYOUT)
    first = from_here(gl.to_tensor(block * BLOCK_N))  # or the loop would count in 64 bits
    return listed(args.lists, tile.token, tile.start, tile.length, first, places)


@gluon.jit
def gain_of(scale: gl.tensor) -> gl.tensor:
    """The exponent of the gain, a power of two near 1 / scale.

    dK and dV share an accumulator, so dS takes the scale before it is rounded. Without a gain, fp16 would underflow.
    """
    bits = 126 - (gl.cast(scale, gl.float32).to(gl.int32, bitcast=True) >> 23)
    return gl.minimum(gl.maximum(bits, 0), _MOST_GAIN_BITS)
