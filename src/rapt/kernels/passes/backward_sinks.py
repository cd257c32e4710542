"""The sinks' gradient: a sink has no value, so each row adds only minus its weight times the row's delta.

One program sums a head in a fixed order. It reads 8 bytes a row, so it needs neither more programs nor scratch.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Table, entry, reveal, table
from rapt.kernels.common.numbers import narrow
from rapt.kernels.common.softmax import LOG2_E
from rapt.kernels.common.stats import Stats, locate_stats, stats_record
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel

_TOKENS = tl.constexpr(4096)


@triton.jit
def backward_sinks(stats: Stats, sinks: Table, d_sinks: Table) -> None:
    head, tokens = tl.program_id(0), tl.cast(reveal(stats.tokens), tl.int64)
    sink = tl.load(entry(sinks, (head,))).to(tl.float32)
    sums = tl.zeros([_TOKENS], tl.float32)
    for first in range(0, tokens, _TOKENS):
        token = tl.arange(0, _TOKENS).to(tl.int64) + first
        lse_at, delta_at = locate_stats(stats, 0, token, head)
        # In a row without keys the sink has all the weight. Padding needs no search, as its delta is 0.
        lse, delta = tl.load(lse_at, token < tokens, float("inf")), tl.load(delta_at, token < tokens, 0.0)
        sums -= tl.where(lse == float("inf"), 1.0, tl.exp2(tl.minimum((sink - lse) * LOG2_E, 0.0))) * delta
    result = entry(d_sinks, (head,))
    tl.store(result, narrow(tl.sum(sums), result.dtype.element_ty))


def launch(problem: Problem, operands: Operands, stats: Tensor) -> None:
    """Writes the sinks' gradient, if they need one."""
    gradients = operands.gradients
    if gradients is not None and gradients.sinks is not None:
        launch_on_stats(problem.heads, stats_record(problem, operands, stats), operands.sinks, gradients.sinks)


def launch_on_stats(heads: int, stats: Stats, sinks: Tensor | None, d_sinks: Tensor) -> None:
    launch_kernel(backward_sinks, (heads,), stats, table(sinks), table(d_sinks), num_warps=8, enable_fp_fusion=True)
