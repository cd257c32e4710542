"""What the kernel's partitions share: a work tile, shared memory, and the scaling of P and dS."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.results import Rows
from rapt.kernels.common.sparse_rows import SparseParams, head_rows, listed
from rapt.kernels.gluon.pipeline import (
    SWIZZLED,
    VECTOR,
    Pipeline,
    beside,
    init_barriers,
    make_load_pipeline,
    make_pipeline,
    make_private_buffer,
    store_pipeline_of,
    widened,
)
from rapt.kernels.hopper.mla.common.pipelines import BLOCK_M, BLOCK_N, V_DIM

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
    keys: tuple[Pipeline, ...]  # never committed, since P follows them
    are_rows: gl.shared_memory_descriptor  # beside the keys: whether each entry names a row
    p: Pipeline  # [heads, keys], times the gain; only the scatter releases it
    d_scores: Pipeline  # beside P; times the gain and the scale


@gluon.jit
def make_buffers(DTYPE: gl.constexpr, DIM: gl.constexpr, X: gl.constexpr) -> Buffers:
    STAGES: gl.constexpr = 2 if DIM == V_DIM and X.STAGES == 2 else 1
    p = init_barriers(make_pipeline(DTYPE, STAGES, BLOCK_M, BLOCK_N))
    keys = init_barriers(store_pipeline_of(gl.allocate_shared_memory(DTYPE, [1, BLOCK_N, V_DIM], SWIZZLED)))
    return Buffers(
        widened(init_barriers(make_load_pipeline(DTYPE, 1, BLOCK_M, V_DIM)), DIM - V_DIM),
        make_private_buffer(DTYPE, BLOCK_M, V_DIM),
        gl.allocate_shared_memory(gl.float32, [2, BLOCK_M], VECTOR),
        widened(keys, DIM - V_DIM),
        gl.allocate_shared_memory(gl.int32, [BLOCK_N], VECTOR),
        p,
        beside(p, gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_M, BLOCK_N], SWIZZLED)),
    )


@gluon.jit
def tile_heads(args: SparseParams, tile: TokenTile, LAYOUT: gl.constexpr) -> Rows:
    return head_rows(args, tile.token, tile.first_head + gl.arange(0, BLOCK_M, LAYOUT))


@gluon.jit
def block_indices(args: SparseParams, tile: TokenTile, block: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return listed(args.lists, tile.token, tile.start, tile.length, block * BLOCK_N, gl.arange(0, BLOCK_N, LAYOUT))


@gluon.jit
def gain_of(scale: gl.tensor) -> gl.tensor:
    """The exponent of the gain, a power of two near 1 / scale.

    dK and dV share an accumulator, so dS takes the scale before it is rounded. Without a gain, fp16 would underflow.
    """
    bits = 126 - (gl.cast(scale, gl.float32).to(gl.int32, bitcast=True) >> 23)
    return gl.minimum(gl.maximum(bits, 0), _MOST_GAIN_BITS)
