"""The pipelines of `sparse_attention`, best first."""

from functools import lru_cache, partial

import torch

from rapt.dispatch import self_check
from rapt.dispatch.impl import Pipeline, Selection
from rapt.dispatch.reference import without_scratch
from rapt.dispatch.selection import Obstacle, select_among
from rapt.dispatch.trials import sparse_trial
from rapt.kernels.hopper.sparse import config as sparse_hopper
from rapt.kernels.portable.sparse import config as sparse_portable
from rapt.problem.hardware import Hardware
from rapt.problem.sparse import SparseProblem
from rapt.reference.sparse import attend_sparse, differentiate_sparse

_TORCH = without_scratch("torch.sparse", attend_sparse)
_TORCH_BACKWARD = without_scratch("torch.sparse_backward", differentiate_sparse)

PIPELINES: tuple[Pipeline, ...] = (sparse_hopper.FORWARD, sparse_portable.FORWARD, _TORCH)
BACKWARD_PIPELINES: tuple[Pipeline, ...] = (sparse_portable.BACKWARD, _TORCH_BACKWARD)
_KNOWN = PIPELINES + BACKWARD_PIPELINES


def select_sparse(problem: SparseProblem, hardware: Hardware, forced: str | None) -> Selection:
    """Found without touching a device."""
    return _forward(problem, hardware, forced, self_check.failures)


def select_sparse_to_run(
    problem: SparseProblem, hardware: Hardware, forced: str | None, device: torch.device
) -> Selection:
    """Likewise, but the pipeline has checked itself, if it must."""
    return self_check.vetted(partial(_forward, problem, hardware, forced), sparse_trial, hardware, device, bool(forced))


@lru_cache(maxsize=4096)
def _forward(
    problem: SparseProblem, hardware: Hardware, forced: str | None, obstacles: tuple[Obstacle, ...]
) -> Selection:
    return select_among(PIPELINES, problem, hardware, forced, obstacles=obstacles)


@lru_cache(maxsize=4096)
def select_sparse_backward(problem: SparseProblem, hardware: Hardware, forced: str | None) -> Selection:
    """Hopper has no backward kernel of its own for this call, so forcing it leaves the backward pass free."""
    if forced is not None and forced.partition(".")[0] == "hopper":
        forced = None
    return select_among(BACKWARD_PIPELINES, problem, hardware, forced, known=_KNOWN, task="this call's backward pass")
