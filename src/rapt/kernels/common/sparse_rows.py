"""The arguments of the sparse kernels, and how they get from a place in a token's list to the row that it names."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import View, entry, locate, opaque, reveal, table, view
from rapt.kernels.common.lengths import Axis
from rapt.kernels.common.mask import Sequence
from rapt.kernels.common.results import Results, Rows
from rapt.problem.sparse import SparseInputs, SparseOperands, SparseProblem, as_pages, pool_rows


class Lists(NamedTuple):
    indices: Any  # [tokens, k]; flat indices are one row, which all tokens share
    spans: Any  # an `Axis`
    tokens: Any  # opaque


class Pool(NamedTuple):
    """Counts are opaque."""

    kv: Any  # [pages, page size, 1, dim]
    extra: Any  # likewise with pages of one row, or None
    kv_rows: Any
    rows: Any  # of both


class SparseCall(NamedTuple):
    q: Any
    results: Any
    lists: Any
    pool: Any
    heads: Any  # opaque


def sparse_record(problem: SparseProblem, operands: SparseOperands) -> SparseCall:
    inputs, lse = operands.inputs, operands.lse
    spans = Axis(table(inputs.offsets), None, opaque(0), opaque(problem.longest))
    lists = Lists(table(inputs.indices[None] if problem.ragged else inputs.indices), spans, opaque(problem.tokens))
    results = Results(view(operands.out[None]), table(None if lse is None else lse[None]), table(inputs.sinks))
    pool = Pool(_pages(inputs.kv), _pages(inputs.extra_kv), opaque(pool_rows(inputs.kv)), opaque(problem.rows))
    return SparseCall(view(inputs.q[None]), results, lists, pool, opaque(problem.heads))


def _pages(source: Tensor | None) -> View | None:
    return None if source is None else view(as_pages(source).unsqueeze(2))


def page_size(inputs: SparseInputs) -> int:
    return as_pages(inputs.kv).shape[1]


@triton.jit
def head_rows(call: SparseCall, token: tl.tensor, head: tl.tensor) -> Rows:
    """Heads past the last repeat it, and are not real. In a slot for partial results, a row is a head."""
    heads = reveal(call.heads)
    return Rows(head, token, tl.minimum(head, heads - 1), head < heads)


@triton.jit
def all_tokens() -> Sequence:
    """For the helpers that count tokens from the start of a request."""
    return Sequence(0, 0, 0, 0)


@triton.jit
def listed(lists: Lists, token: tl.tensor, start: tl.tensor, length: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Entries of a token's list, as the caller gave them; -1 past its end."""
    return tl.load(entry(lists.indices, (token, start + place)), place < length, -1)


@triton.jit
def is_row(pool: Pool, index: tl.tensor) -> tl.tensor:
    return (index >= 0) & (index < reveal(pool.rows))


@triton.jit
def row_starts(pool: Pool, index: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Meaningless where `is_row` is not set."""
    row = index.to(tl.uint32)
    starts = locate(pool.kv, row // PAGE_SIZE, row % PAGE_SIZE, 0)
    if pool.extra is not None:
        beyond = index.to(tl.int32) - reveal(pool.kv_rows)
        # As integers, since AMD's compiler cannot choose between pointers to two tensors.
        starts = tl.where(beyond < 0, starts.to(tl.int64), locate(pool.extra, beyond, 0, 0).to(tl.int64)).to(
            starts.dtype
        )
    return starts
