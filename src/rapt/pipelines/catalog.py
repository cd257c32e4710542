"""The attention pipelines, best first, and the choice among them."""

from functools import lru_cache

from rapt.pipelines.hopper import FORWARD as HOPPER_FORWARD
from rapt.pipelines.hopper_backward import BACKWARD as HOPPER_BACKWARD
from rapt.pipelines.pipeline import Selection
from rapt.pipelines.portable import FORWARD as PORTABLE_FORWARD
from rapt.pipelines.portable_backward import BACKWARD as PORTABLE_BACKWARD
from rapt.pipelines.reference import BACKWARD as TORCH_BACKWARD
from rapt.pipelines.reference import FORWARD as TORCH_FORWARD
from rapt.pipelines.selection import select_among
from rapt.problem.hardware import Hardware
from rapt.problem.spec import Problem

PIPELINES = (HOPPER_FORWARD, PORTABLE_FORWARD, TORCH_FORWARD)
BACKWARD_PIPELINES = (HOPPER_BACKWARD, PORTABLE_BACKWARD, TORCH_BACKWARD)
_KNOWN = PIPELINES + BACKWARD_PIPELINES


@lru_cache(maxsize=4096)
def select(problem: Problem, hardware: Hardware, forced: str | None = None) -> Selection:
    """The pipeline of a forward pass. See `select_among` for `forced`."""
    return select_among(PIPELINES, problem, hardware, forced, known=_KNOWN, invariant=problem.invariant)


@lru_cache(maxsize=4096)
def select_backward(problem: Problem, hardware: Hardware, forced: str | None = None) -> Selection:
    return select_among(BACKWARD_PIPELINES, problem, hardware, forced, known=_KNOWN, task="this call's backward pass")
