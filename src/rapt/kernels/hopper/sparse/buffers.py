"""The sparse kernel's shared memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.hopper.channel import SWIZZLED, VECTOR, beside, open_counted

V_DIM = gl.constexpr(512)
_GATHERING_THREADS = gl.constexpr(128)


class Buffers(NamedTuple):
    """Queries and rows have a channel for the value's columns and, at dim 576, a second for the rest."""

    queries: Any
    rows: Any
    weights: Any
    decays: Any  # beside the weights
    factors: Any  # one a token, which turn sums into results


@gluon.jit
def _open_heads(
    DTYPE: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr, DIM: gl.constexpr, READERS: gl.constexpr
) -> gl.tuple:
    values = open_counted(
        gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, V_DIM], SWIZZLED), _GATHERING_THREADS, READERS
    )
    if DIM == V_DIM:
        return (values,)
    else:
        return values, beside(values, gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, DIM - V_DIM], SWIZZLED))


@gluon.jit
def open_buffers(DTYPE: gl.constexpr, DIM: gl.constexpr, WEIGHT_STAGES: gl.constexpr, G: gl.constexpr) -> Buffers:
    queries = _open_heads(DTYPE, 1, G.HEADS, DIM, 1)
    # The scoring warpgroup need not give a block back: it is done with it before the other two can start.
    rows = _open_heads(DTYPE, 2, G.KEYS, DIM, 2)
    weights = open_counted(gl.allocate_shared_memory(DTYPE, [WEIGHT_STAGES, G.HEADS, G.KEYS], SWIZZLED), 1, 2)
    decays = beside(weights, gl.allocate_shared_memory(gl.float32, [WEIGHT_STAGES, G.HEADS], VECTOR))
    factors = open_counted(gl.allocate_shared_memory(gl.float32, [1, G.HEADS], VECTOR), 1, 2)
    return Buffers(queries, rows, weights, decays, factors)
