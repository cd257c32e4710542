"""The shared memory through which the warpgroups pass a block on."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.gluon.pipeline import VECTOR, arm, beside, channel_of, open_channel, widened
from rapt.kernels.hopper.mla.common import config

ROWS = gl.constexpr(config.RELAY_ROWS)
KEYS = gl.constexpr(config.RELAY_KEYS)
V_DIM = gl.constexpr(config.RELAY_V_DIM)
_KEY_STAGES = gl.constexpr(config.RELAY_STAGES)
_COPYING_THREADS = gl.constexpr(128)


class Buffers(NamedTuple):
    """Queries and keys have a channel for the value's columns and, at dim 576, a second for the rest."""

    queries: Any
    keys: Any
    weights: Any
    decays: Any  # beside the weights
    factors: Any  # one a job, which turn sums into results


@gluon.jit
def _open_heads(
    DTYPE: gl.constexpr, STAGES: gl.constexpr, HEIGHT: gl.constexpr, DIM: gl.constexpr, READERS: gl.constexpr
) -> gl.tuple:
    return widened(arm(open_channel(DTYPE, STAGES, HEIGHT, V_DIM), _COPYING_THREADS, READERS), DIM - V_DIM)


@gluon.jit
def open_buffers(DTYPE: gl.constexpr, DIM: gl.constexpr) -> Buffers:
    # The queries and two blocks leave little for the weights.
    WEIGHT_STAGES: gl.constexpr = 2 if DIM == V_DIM else 1
    queries = _open_heads(DTYPE, 1, ROWS, DIM, 1)
    # The scoring warpgroup need not give a block back: it is done with it before the other two can start.
    keys = _open_heads(DTYPE, _KEY_STAGES, KEYS, DIM, 2)
    weights = arm(open_channel(DTYPE, WEIGHT_STAGES, ROWS, KEYS), READERS=2)
    decays = beside(weights, gl.allocate_shared_memory(gl.float32, [WEIGHT_STAGES, ROWS], VECTOR))
    factors = arm(channel_of(gl.allocate_shared_memory(gl.float32, [1, ROWS], VECTOR)), READERS=2)
    return Buffers(queries, keys, weights, decays, factors)
