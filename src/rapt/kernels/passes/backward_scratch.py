"""What the backward preprocess writes, for any back end's kernels. Host arithmetic only."""

import torch
from torch import Tensor

from rapt.problem.spec import Addressing, Problem
from rapt.runtime.workspace import Workspace


def lay_out_stats(problem: Problem, workspace: Workspace) -> Tensor:
    return workspace.take("stats", (2 + problem.may_offset_rows, problem.heads, problem.tokens), torch.float32)


def lay_out_cleared(problem: Problem, workspace: Workspace) -> Tensor | None:
    """A copy of dO with zeros in the rows that a mask or a bias leaves without keys.

    Their zero weights would not stop NaN from reaching every key's gradient. Kernels skip rows with no key in their
    window, but skipping these too would stall their pipelined loads.
    """
    if not (problem.has_masks or problem.may_offset_rows):
        return None
    entries = problem.batch if problem.addressing is Addressing.DENSE else 1
    return workspace.take("d_out", (entries, problem.q_rows, problem.heads, problem.v_dim), problem.dtype)
