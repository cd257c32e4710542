"""The `hopper` back end's pipeline for a paged latent cache."""

from rapt.pipelines import tiled
from rapt.pipelines.pipeline import Pipeline, Rule
from rapt.pipelines.rules import (
    EVERY_HOPPER_KERNEL,
    KEYS_ALIGNED,
    NO_ALIBI,
    NO_FP8,
    POSITIVE_SCALE,
    QUERIES_ALIGNED,
    RELAY_DIMS,
)
from rapt.problem.hardware import Hardware
from rapt.problem.spec import Operands, Problem
from rapt.problem.tiling import RELAY_KEYS, RELAY_ROWS, Tiling, WorkLists

RULES = (
    *EVERY_HOPPER_KERNEL,
    Rule(
        lambda problem, _: problem.page_size > 0 and problem.v_in_k,
        "takes only a paged cache whose values are a view of its keys",
    ),
    RELAY_DIMS,
    Rule(lambda problem, _: not problem.invariant, "does not take invariant=True"),
    NO_FP8,
    NO_ALIBI,
    POSITIVE_SCALE,
    KEYS_ALIGNED,
    QUERIES_ALIGNED,
)


def _configure(problem: Problem, hardware: Hardware) -> tiled.Config:
    # A worker with one program would take a token's two tiles in turn, and read its keys from memory twice.
    programs = 2 if problem.group > RELAY_ROWS else 1
    workers = max(hardware.processors // programs, 1)
    tiling = Tiling(programs * RELAY_ROWS, RELAY_KEYS, workers, overhead=2, chained=True)
    return tiled.Config(tiling, None, None)


def _launch(problem: Problem, config: tiled.Config, lists: WorkLists | None, operands: Operands) -> None:
    from rapt.kernels.hopper.latent import kernel

    tiled.launch(kernel.launch, problem, config, lists, operands)


FORWARD = Pipeline("hopper.latent", RULES, _configure, tiled.lay_out, tiled.schedule, _launch)
