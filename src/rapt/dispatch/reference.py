"""The `torch` back end's implementations. They take every problem, and need no config."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt.dispatch.impl import Impl, Rule
from rapt.problem.features import Feature
from rapt.problem.spec import Lengths, Operands, Problem
from rapt.reference.attention import attend
from rapt.runtime.workspace import Workspace

_NOT_ON_A_GPU = Rule(
    lambda problem, hardware: not hardware.is_gpu,
    'is far slower than the kernels, so on a GPU it runs only when asked for with pipeline="torch"',
)


def reference_impl(name: str, function: Callable[[Any, Any], None]) -> Impl:
    """`function` takes the problem and the operands."""

    def launch(problem: Any, config: None, scratch: None, operands: Any) -> None:
        function(problem, operands)

    return Impl(f"torch.{name}", launch, tuple(Feature), preferences=(_NOT_ON_A_GPU,))


def _lay_out(problem: Problem, config: None, workspace: Workspace) -> Tensor | None:
    words = problem.batch + (problem.batch + 1) * problem.ragged_q
    return workspace.take("planned_for", (words,), torch.int32) if problem.page_size else None


def _words(lengths: Lengths) -> Tensor:
    return torch.cat([vector.int() for vector in lengths if vector is not None])


def _schedule(problem: Problem, config: None, planned_for: Tensor | None, operands: Operands) -> None:
    if planned_for is not None:
        with torch.inference_mode():  # the scratch may have been made in that mode
            planned_for.copy_(_words(operands.lengths))


def _launch(problem: Problem, config: None, planned_for: Tensor | None, operands: Operands) -> None:
    """It has no work list to go stale, but gives NaN where the kernels would, or tests on a CPU would hide that."""
    attend(problem, operands)
    if planned_for is not None:
        stale = (planned_for != _words(operands.lengths)).any()
        for result in (operands.out, operands.lse):
            if result is not None:
                result.masked_fill_(stale, torch.nan)


FORWARD = reference_impl("forward", attend)._replace(lay_out=_lay_out, schedule=_schedule, launch=_launch)
