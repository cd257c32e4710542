"""The arguments that every forward kernel takes. Kernels name them `args`: Triton's binder takes `params`."""

from typing import NamedTuple

from rapt.kernels.common.arguments import MaybeNone, Opaque, Reach, Table, View, opaque, table, view, window_reach
from rapt.kernels.common.block_lists import BlockLists, block_lists
from rapt.kernels.common.results import Results, results
from rapt.kernels.common.tile_scheduler import Work
from rapt.problem.spec import Operands, Problem


class FwdParams(NamedTuple):
    q: View
    q_rope: View | MaybeNone
    results: Results
    work: Work | MaybeNone
    window: Reach
    page_table: Table | None
    tree: Table | None
    tree_width: Opaque
    lists: BlockLists | MaybeNone
    max_logits: Table | MaybeNone


def fwd_params(problem: Problem, operands: Operands, work: Work | None) -> FwdParams:
    tables = table(operands.page_table), table(operands.tree_mask)
    return FwdParams(
        view(operands.q),
        view(operands.q_rope),
        results(operands),
        work,
        window_reach(problem),
        *tables,
        opaque(problem.tree_width),
        block_lists(operands.block_lists),
        table(operands.max_logits),
    )
