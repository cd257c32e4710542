"""The arguments of the sparse kernels, and how they get from a place in a token's list to the row that it names."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import MaybeNone, Opaque, View, constants, entry, locate, opaque, reveal, table, view
from rapt.kernels.common.lengths import Axis
from rapt.kernels.common.mask import Sequence
from rapt.kernels.common.results import Results, Rows
from rapt.problem.memory import VECTOR_BYTES
from rapt.problem.sparse import SparseInputs, SparseOperands, SparseProblem, as_pages, pool_rows


class Lists(NamedTuple):
    # [tokens, k]; flat indices are one row, which all tokens share. Only the first stride is opaque: knowing that
    # the second is 1, a thread needs one address for all its entries.
    indices: View
    spans: Axis
    tokens: Opaque


class Alignment(NamedTuple):
    BYTES: tl.constexpr  # of every row's start


class Pool(NamedTuple):
    kv: View  # [pages, page size, 1, dim]
    extra: View | None  # [rows, 1, 1, dim]
    kv_rows: Opaque
    rows: Opaque  # of both
    known: Alignment


class SparseParams(NamedTuple):
    q: View
    results: Results
    lists: Lists
    pool: Pool
    heads: Opaque


def sparse_params(problem: SparseProblem, operands: SparseOperands) -> SparseParams:
    inputs, lse = operands.inputs, operands.lse
    spans = Axis(table(inputs.offsets), None, opaque(0), opaque(problem.longest))
    indices = inputs.indices
    between = 0 if problem.ragged else indices.stride(0)
    step = indices.stride(-1) if problem.longest > 1 else 1
    lists = Lists(View(indices, (opaque(between), step)), spans, opaque(problem.tokens))
    results = Results(view(operands.out[None]), table(None if lse is None else lse[None]), table(inputs.sinks))
    known = constants(Alignment, VECTOR_BYTES if problem.aligned else problem.dtype.itemsize)
    pool = Pool(_pages(inputs.kv), _pages(inputs.extra_kv), opaque(pool_rows(inputs.kv)), opaque(problem.rows), known)
    return SparseParams(view(inputs.q[None]), results, lists, pool, opaque(problem.heads))


def _pages(source: Tensor | None) -> View | MaybeNone:
    return None if source is None else view(as_pages(source).unsqueeze(2))


def page_size(inputs: SparseInputs) -> int:
    return as_pages(inputs.kv).shape[1]


@triton.jit
def head_rows(args: SparseParams, token: tl.tensor, head: tl.tensor) -> Rows:
    """Rows for some heads of a token. Heads past the last repeat it, and are not real."""
    heads = reveal(args.heads)
    return Rows(head, token, tl.minimum(head, heads - 1), head < heads)


@triton.jit
def all_tokens() -> Sequence:
    """A sequence that starts at token 0, for the helpers that count tokens from the start of a request."""
    return Sequence(0, 0, 0, 0)


@triton.jit
def listed(
    lists: Lists, token: tl.tensor, start: tl.tensor, length: tl.tensor, first: tl.tensor, places: tl.tensor
) -> tl.tensor:
    """Entries `first + places` of a token's list, as the caller gave them; -1 past its end."""
    step = lists.indices.strides[1]
    block = entry(lists.indices, (token,)) + tl.cast(start + first, tl.int64) * step
    return tl.load(block + places.to(tl.int64) * step, places < length - first, -1)


@triton.jit
def is_row(pool: Pool, index: tl.tensor) -> tl.tensor:
    """Whether each index names a row of the pool. Without its sign, a negative index is too large."""
    UNSIGNED: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32
    return index.to(UNSIGNED) < reveal(pool.rows).to(UNSIGNED)


@triton.jit
def row_starts(pool: Pool, index: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Pointers to the indexed rows, which are meaningless where `is_row` is not set."""
    row = index.to(tl.uint32)
    # Signed like the strides, so that each product is one instruction.
    starts = locate(pool.kv, (row // PAGE_SIZE).to(tl.int32), (row % PAGE_SIZE).to(tl.int32), 0)
    if pool.extra is not None:
        beyond = index.to(tl.int32) - reveal(pool.kv_rows)
        # As integers, since AMD's compiler cannot choose between pointers to two tensors. Triton then forgets their
        # alignment, and would load one element at a time.
        chosen = tl.where(beyond < 0, starts.to(tl.int64), locate(pool.extra, beyond, 0, 0).to(tl.int64))
        starts = tl.multiple_of(chosen.to(starts.dtype), pool.known.BYTES)
    return starts
