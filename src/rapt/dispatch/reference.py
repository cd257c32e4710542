"""The `torch` back end's attention pipelines."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt.dispatch.impl import Pipeline, Rule
from rapt.problem.spec import Lengths, Operands, Problem
from rapt.reference.attention import attend
from rapt.reference.backward import differentiate
from rapt.runtime.workspace import Workspace

NOT_ON_A_GPU = Rule(
    lambda problem, hardware: not hardware.is_gpu,
    'is far slower than the kernels, so on a GPU it runs only when asked for with pipeline="torch"',
)


def _lay_out(problem: Problem, config: None, workspace: Workspace) -> Tensor | None:
    words = problem.batch + (problem.batch + 1) * problem.ragged_q
    return workspace.take("planned_for", (words,), torch.int32) if problem.page_size else None


def _words(lengths: Lengths) -> Tensor:
    return torch.cat([vector.int() for vector in lengths if vector is not None])


def _schedule(problem: Problem, config: None, planned_for: Tensor | None, lengths: Lengths) -> None:
    if planned_for is not None:
        with torch.inference_mode():  # the scratch may have been made in that mode
            planned_for.copy_(_words(lengths))


def _launch(problem: Problem, config: None, planned_for: Tensor | None, operands: Operands) -> None:
    """It has no work list to go stale, but gives NaN where the kernels would, or tests on a CPU would hide that."""
    attend(problem, operands)
    if planned_for is not None:
        stale = (planned_for != _words(operands.lengths)).any()
        for result in (operands.out, operands.lse):
            if result is not None:
                result.masked_fill_(stale, torch.nan)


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
