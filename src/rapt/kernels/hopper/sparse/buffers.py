"""The sparse kernel's shared memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.hopper.channel import VECTOR, arm, beside, channel_of, open_channel, widened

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
    return widened(arm(open_channel(DTYPE, STAGES, ROWS, V_DIM), _GATHERING_THREADS, READERS), DIM - V_DIM)


@gluon.jit
def open_buffers(DTYPE: gl.constexpr, DIM: gl.constexpr, WEIGHT_STAGES: gl.constexpr, G: gl.constexpr) -> Buffers:
    queries = _open_heads(DTYPE, 1, G.HEADS, DIM, 1)
    # The scoring warpgroup need not give a block back: it is done with it before the other two can start.
    rows = _open_heads(DTYPE, 2, G.KEYS, DIM, 2)
    weights = arm(open_channel(DTYPE, WEIGHT_STAGES, G.HEADS, G.KEYS), READERS=2)
    decays = beside(weights, gl.allocate_shared_memory(gl.float32, [WEIGHT_STAGES, G.HEADS], VECTOR))
    factors = arm(channel_of(gl.allocate_shared_memory(gl.float32, [1, G.HEADS], VECTOR)), READERS=2)
    return Buffers(queries, rows, weights, decays, factors)
