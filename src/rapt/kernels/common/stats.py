"""Two numbers for each query row that every backward kernel reads: its LSE and its *delta*."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Opaque, Pointer, opaque, reveal
from rapt.problem.spec import Operands, Problem


class Stats(NamedTuple):
    """fp32 [2, heads, tokens of the whole batch]."""

    data: Pointer
    heads: Opaque
    tokens: Opaque
    stored: Opaque  # tokens of one batch entry, or 0 where all requests share one


def stats_record(problem: Problem, operands: Operands, stats: Tensor) -> Stats:
    entries, stored = operands.q.shape[:2]
    return Stats(stats, opaque(problem.heads), opaque(problem.tokens), opaque(stored if entries > 1 else 0))


@triton.jit
def locate_stats(stats: Stats, request: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tuple:
    """Pointers to the LSE and to the delta of stored rows."""
    tokens = tl.cast(reveal(stats.tokens), tl.int64)
    lse = stats.data + (head * tokens + tl.cast(request, tl.int64) * reveal(stats.stored) + token)
    return lse, lse + reveal(stats.heads) * tokens
