"""The `torch` back end's attention pipelines."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt.pipelines.pipeline import Pipeline, Rule
from rapt.problem.spec import Lengths, Operands, Problem
from rapt.reference.attention import attend
from rapt.reference.backward import differentiate
from rapt.reference.staleness import nan_if_stale, note_lengths
from rapt.workspace import Workspace

NOT_ON_A_GPU = Rule(
    lambda problem, hardware: not hardware.is_gpu,
    'is far slower than the kernels, so on a GPU it runs only when asked for with pipeline="torch"',
)


def _lay_out(problem: Problem, config: None, workspace: Workspace) -> Tensor | None:
    return workspace.take("planned_for", (3, problem.batch), torch.int32) if problem.page_size else None


def _schedule(problem: Problem, config: None, planned_for: Tensor | None, lengths: Lengths) -> None:
    if planned_for is not None:
        note_lengths(problem, lengths, planned_for)


def _launch(problem: Problem, config: None, planned_for: Tensor | None, operands: Operands) -> None:
    attend(problem, operands)
    if planned_for is not None:
        nan_if_stale(problem, operands, planned_for)


def without_scratch(name: str, launch: Callable[[Any, Any], None]) -> Pipeline:
    """A pipeline of this back end, which takes every problem and needs no config."""
    return Pipeline(
        name,
        rules=(),
        configure=lambda problem, hardware: None,
        lay_out=lambda problem, config, workspace: None,
        schedule=lambda problem, config, scratch, lengths: None,
        launch=lambda problem, config, scratch, operands: launch(problem, operands),
        preferences=(NOT_ON_A_GPU,),
    )


FORWARD = without_scratch("torch.forward", attend)._replace(lay_out=_lay_out, schedule=_schedule, launch=_launch)
BACKWARD = without_scratch("torch.backward", differentiate)
