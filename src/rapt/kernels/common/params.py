"""The arguments that every forward kernel takes, in one record."""

from typing import Any, NamedTuple

from rapt.kernels.common.arguments import opaque, table, view, window_reach
from rapt.kernels.common.results import results
from rapt.kernels.common.tile_scheduler import Work
from rapt.problem.spec import Operands, Problem


class Call(NamedTuple):
    q: Any
    results: Any
    work: Any
    window: Any
    page_table: Any
    tree: Any
    tree_width: Any  # opaque


def call_record(problem: Problem, operands: Operands, work: Work | None) -> Call:
    tables = table(operands.page_table), table(operands.tree_mask)
    return Call(view(operands.q), results(operands), work, window_reach(problem), *tables, opaque(problem.tree_width))
