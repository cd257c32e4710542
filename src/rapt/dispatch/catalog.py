"""The attention pipelines, best first, and the choice among them."""

from functools import cache, lru_cache, partial
from typing import Any

import torch

from rapt.dispatch import reference, self_check
from rapt.dispatch.impl import Pipeline, Selection
from rapt.dispatch.selection import Obstacle, select_among
from rapt.dispatch.tables import Form, Key, pinned_tiles
from rapt.dispatch.trials import backward_trial, forward_trial
from rapt.kernels.hopper.backward import config as hopper_backward
from rapt.kernels.hopper.forward import config as hopper
from rapt.kernels.hopper.mla import config as hopper_latent
from rapt.kernels.hopper.whole_k import config as hopper_whole_k
from rapt.kernels.portable.backward import config as portable_backward
from rapt.kernels.portable.forward import config as portable
from rapt.kernels.portable.forward import whole_k as portable_whole_k
from rapt.problem.hardware import Hardware
from rapt.problem.spec import Problem

PIPELINES = (
    hopper_whole_k.FORWARD,
    hopper_latent.FORWARD,
    hopper.FORWARD,
    portable_whole_k.FORWARD,
    portable.FORWARD,
    reference.FORWARD,
)
BACKWARD_PIPELINES = (hopper_backward.BACKWARD, portable_backward.BACKWARD, reference.BACKWARD)
_KNOWN = PIPELINES + BACKWARD_PIPELINES


def select(problem: Problem, hardware: Hardware, forced: str | None = None) -> Selection:
    """The pipeline of a forward pass, found without touching a device. See `select_among` for `forced`."""
    return _forward(problem, hardware, forced, self_check.failures)


def select_backward(problem: Problem, hardware: Hardware, forced: str | None = None) -> Selection:
    return _backward(problem, hardware, forced, self_check.failures)


def select_to_run(problem: Problem, hardware: Hardware, forced: str | None, device: torch.device) -> Selection:
    """Like `select`, but the pipeline has checked itself, if it must."""
    selection = _forward(problem, hardware, forced, self_check.failures)
    if self_check.is_trusted(selection, hardware):
        return selection
    return self_check.vetted(
        partial(_forward, problem, hardware, forced), forward_trial, hardware, device, bool(forced)
    )


def select_backward_to_run(problem: Problem, hardware: Hardware, forced: str | None, device: torch.device) -> Selection:
    choose = partial(_backward, problem, hardware, forced)
    return self_check.vetted(choose, backward_trial, hardware, device, bool(forced))


def select_untuned(problem: Problem, hardware: Hardware, forced: str | None) -> Selection:
    """Reads no table, so that one that is damaged or missing can be made anew."""
    return select_among(PIPELINES, problem, hardware, forced, obstacles=self_check.failures)


def config_of(pipeline: Pipeline, problem: Problem, hardware: Hardware) -> Any:
    """With a table's tile, if there is one. An invariant call's bits may depend on no file, so it takes none."""
    if pipeline.tiles and not problem.invariant and (tiles := tuned_tiles(hardware)):
        if tile := tiles.get((pipeline.name, Form.of(problem))):
            return pipeline.tiles.configure(problem, hardware, tile)
    return pipeline.configure(problem, hardware)


@cache
def tuned_tiles(hardware: Hardware) -> dict[Key, Any]:
    """Read once, so that a table that is written anew changes no running program."""
    return pinned_tiles(PIPELINES, hardware)


@lru_cache(maxsize=4096)
def _forward(problem: Problem, hardware: Hardware, forced: str | None, obstacles: tuple[Obstacle, ...]) -> Selection:
    return select_among(
        PIPELINES, problem, hardware, forced, invariant=problem.invariant, obstacles=obstacles, configure=config_of
    )


@lru_cache(maxsize=4096)
def _backward(problem: Problem, hardware: Hardware, forced: str | None, obstacles: tuple[Obstacle, ...]) -> Selection:
    task = "this call's backward pass"
    return select_among(BACKWARD_PIPELINES, problem, hardware, forced, known=_KNOWN, task=task, obstacles=obstacles)
