"""Whole-K prefetch on Hopper: the forward kernel with 64-row tiles, for calls too small to fill the GPU otherwise.

With one warpgroup, no other hides a wait for memory. The second's query buffers go to keys and values instead, so whole
blocks are in flight while this one is multiplied.
"""

from rapt.pipelines import hopper, portable_whole_k, tiled
from rapt.pipelines.hopper import Buffers
from rapt.pipelines.pipeline import Rule, Tiles
from rapt.problem.hardware import Hardware
from rapt.problem.spec import Problem

_BUFFERS = {64: Buffers(2, 3, 4), 128: Buffers(2, 3, 3), 192: Buffers(1, 2, 3), 256: Buffers(1, 3, 3)}


def _choices(problem: Problem, hardware: Hardware) -> list[Buffers]:
    """Less and less lookahead, down to none for keys. An edge's values are cleared a step early, so they need two."""
    best = _BUFFERS[hopper.key_width(problem)]
    return [best, *(Buffers(best.q_buffers, keys, 2) for keys in (2, 1))]


def _configure_buffers(problem: Problem, hardware: Hardware, buffers: Buffers) -> tiled.Config:
    return hopper.configure_buffers(problem, hardware, buffers, portable_whole_k.ROWS)


FORWARD = hopper.FORWARD._replace(
    name="hopper.whole_k",
    rules=(
        *hopper.SHARED_RULES,
        hopper.dims_up_to(256),
        hopper.NO_BIAS,
        Rule(lambda problem, _: not problem.invariant, "does not take invariant=True"),
    ),
    preferences=(
        *portable_whole_k.UNDERFILLED,
        Rule(
            lambda problem, _: not (problem.ragged_q or problem.ragged_kv),
            "leaves calls with lengths on the device to the planner, which fills the GPU by splitting keys",
        ),
    ),
    configure=lambda problem, hardware: _configure_buffers(problem, hardware, _choices(problem, hardware)[0]),
    tiles=Tiles(_choices, _configure_buffers),
)
