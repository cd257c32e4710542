"""Lengths that changed since a plan's refresh give NaN, as on the kernels, though this back end has no work list."""

import math

import torch
from torch import Tensor

from rapt.problem.spec import Lengths, Operands, Problem
from rapt.reference.tiling import spans


def _summary(problem: Problem, lengths: Lengths, device: torch.device) -> Tensor:
    queries, keys = spans(problem, lengths, device)
    return torch.stack([queries.start, queries.length, keys.length.masked_fill(queries.is_cut | keys.is_cut, -1)])


def note_lengths(problem: Problem, lengths: Lengths, planned_for: Tensor) -> None:
    planned_for.copy_(_summary(problem, lengths, planned_for.device))


def nan_if_stale(problem: Problem, operands: Operands, planned_for: Tensor) -> None:
    stale = (planned_for != _summary(problem, operands.lengths, planned_for.device)).any()
    for result in (operands.out, operands.lse):
        if result is not None:
            result.masked_fill_(stale, math.nan)
