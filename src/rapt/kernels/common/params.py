"""The arguments that every forward kernel takes, in one record."""

from typing import Any, NamedTuple

from rapt.kernels.common.arguments import opaque, table, view, window_reach
from rapt.kernels.common.results import results
from rapt.kernels.common.tile_scheduler import Work
from rapt.problem.spec import Operands, Problem


class FwdParams(NamedTuple):
    q: Any
    results: Any
    work: Any
    window: Any
    page_table: Any
    tree: Any
    tree_width: Any  # opaque


def fwd_params(problem: Problem, operands: Operands, work: Work | None) -> FwdParams:
    tables = table(operands.page_table), table(operands.tree_mask)
    return FwdParams(
        view(operands.q), results(operands), work, window_reach(problem), *tables, opaque(problem.tree_width)
    )
