"""The `hopper` back end's attention pipeline."""

from typing import NamedTuple

import torch

from rapt.pipelines import tiled
from rapt.pipelines.pipeline import Pipeline, Rule, Tiles
from rapt.pipelines.portable import HAS_TRITON
from rapt.problem.hardware import Hardware
from rapt.problem.spec import Operands, Problem
from rapt.problem.tiling import Tiling, WorkLists
from rapt.schedule.lists import persistent_order

# Head dim: keys of a block, and the buffers for queries, keys and values, which together fill shared memory.
_BLOCKS = {64: (128, (3, 3, 4)), 128: (128, (3, 2, 2)), 256: (64, (1, 2, 3))}

# Those of every Hopper kernel.
COMMON_RULES = (
    Rule(lambda problem, hardware: hardware.arch == "sm90", "needs an H100 or H200 (sm90), not {hardware.arch}"),
    HAS_TRITON,
    Rule(
        lambda problem, _: problem.dtype in (torch.float16, torch.bfloat16), "takes fp16 and bf16, not {problem.dtype}"
    ),
)
POSITIVE_SCALE = Rule(lambda problem, _: problem.scale > 0, "takes a positive scale, not {problem.scale}")
# Each buffer of keys or values needs one of the named barriers that `kernels/hopper/channel.py` sets aside.
_RING_BARRIERS = 7

RULES = (
    *COMMON_RULES,
    Rule(lambda problem, _: problem.kv_dtype == problem.dtype, "takes no FP8 cache"),
    Rule(
        lambda problem, _: problem.dim in _BLOCKS and problem.v_dim == problem.dim,
        "takes head dims 64, 128 and 256, equal for keys and values, not {problem.dim} and {problem.v_dim}",
    ),
    Rule(
        lambda problem, _: problem.page_size % 16 == 0,
        "takes page sizes that are multiples of 16, not {problem.page_size}",
    ),
    Rule(lambda problem, _: not problem.has_bias, "takes no bias"),
    Rule(lambda problem, _: not problem.has_mask, "takes no mask tensor"),
    Rule(lambda problem, _: not problem.has_alibi, "takes no ALiBi slopes"),
    POSITIVE_SCALE,
    Rule(
        lambda problem, _: problem.kv_aligned,
        "needs k and v that are not empty, with contiguous rows aligned to 16 bytes",
    ),
    Rule(
        lambda problem, _: problem.q_aligned,
        "needs q and out with contiguous rows aligned to 16 bytes",
        varies_by_step=True,
    ),
)


PREFERENCES = (
    Rule(
        lambda problem, _: problem.invariant or problem.longest_query > 1 or problem.ragged_q or problem.group > 16,
        "starts up more slowly than the portable kernel, which reads as fast when each request has one token",
    ),
)


class Buffers(NamedTuple):
    q_buffers: int
    k_buffers: int
    v_buffers: int


def _choices(problem: Problem, hardware: Hardware) -> list[Buffers]:
    """Other ways to share out the same memory. Only at head dim 256 is a buffer of queries larger than one of keys."""
    queries, keys, values = stages = _BLOCKS[problem.dim][1]
    others = [(queries, values, keys)]
    if problem.dim != 256:
        others += [(queries - 1, keys + 1, values), (queries - 1, keys, values + 1)]
    if problem.page_size and problem.dim == 128:
        stages, others = (2, 3, 2), [stages, *others]  # a block of pages takes longer to ask for
    return [Buffers(*own) for own in dict.fromkeys([stages, *others]) if sum(own[1:]) <= _RING_BARRIERS]


def configure_buffers(problem: Problem, hardware: Hardware, buffers: Buffers, rows: int = 128) -> tiled.Config:
    keys = _BLOCKS[problem.dim][0]
    tiling = Tiling(rows, keys, hardware.processors, overhead=2, stream_costs=(14, 29), stream_slack=8, chained=True)
    order = None if tiled.needs_plan(problem, tiling) else persistent_order(problem, tiling)
    return tiled.Config(tiling, tuple(buffers), order)


def configure(problem: Problem, hardware: Hardware) -> tiled.Config:
    return configure_buffers(problem, hardware, _choices(problem, hardware)[0])


def _launch(problem: Problem, config: tiled.Config, lists: WorkLists | None, operands: Operands) -> None:
    from rapt.kernels.hopper.forward import kernel

    tiled.launch(kernel.launch, problem, config, lists, operands)


FORWARD = Pipeline(
    "hopper.forward",
    RULES,
    configure,
    tiled.lay_out,
    tiled.schedule,
    _launch,
    PREFERENCES,
    Tiles(_choices, configure_buffers),
)
