"""The arguments of the sparse kernels, and how they get from a place in a token's list to the row that it names."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import (
    MaybeNone,
    Opaque,
    Table,
    View,
    constants,
    entry,
    locate,
    opaque,
    reveal,
    table,
    view,
)
from rapt.kernels.common.lengths import Axis
from rapt.kernels.common.mask import Sequence
from rapt.kernels.common.results import Results, Rows
from rapt.problem.dsv4.formats import LEAST_ALIGNMENT, RowFormat
from rapt.problem.memory import VECTOR_BYTES
from rapt.problem.sparse import SparseInputs, SparseOperands, SparseProblem, as_pages, pool_rows


class Lists(NamedTuple):
    # [tokens, k]; flat indices are one row, which all tokens share. Only the first stride is opaque: knowing that
    # the second is 1, a thread needs one address for all its entries.
    indices: View
    spans: Axis
    tokens: Opaque


class PoolTraits(NamedTuple):
    BYTES: tl.constexpr  # the alignment of every row's start
    EXTRA_PAGE_SIZE: tl.constexpr
    PLAIN_EXTRA: tl.constexpr  # only kv has the format
    CONVERTS_FP8: tl.constexpr


class FormatTraits(NamedTuple):
    """A `RowFormat`, for the page sizes of kv and of extra_kv."""

    FP8_DIM: tl.constexpr
    GROUP: tl.constexpr
    ROW_STRIDE: tl.constexpr
    ROPE_OFFSET: tl.constexpr
    SCALE_BYTES: tl.constexpr
    SCALE_STRIDE: tl.constexpr
    SCALES_OFFSET: tl.constexpr
    EXTRA_SCALES_OFFSET: tl.constexpr


def format_traits(form: RowFormat, page_size: int, extra_page_size: int = 1) -> FormatTraits:
    fields = form.fp8_dim, form.group, form.row_stride, form.rope_offset, form.scale_bytes, form.scale_stride
    return constants(FormatTraits, *fields, form.scales_offset(page_size), form.scales_offset(extra_page_size))


class Pool(NamedTuple):
    kv: View  # [pages, page size, 1, dim]
    extra: View | MaybeNone  # likewise
    kv_rows: Opaque
    rows: Opaque  # of both
    known: PoolTraits
    format: FormatTraits | MaybeNone


class SparseParams(NamedTuple):
    q: View
    results: Results
    lists: Lists
    pool: Pool
    heads: Opaque
    key_stats: Table | None


def sparse_params(problem: SparseProblem, operands: SparseOperands, converts_fp8: bool = False) -> SparseParams:
    inputs, lse = operands.inputs, operands.lse
    spans = Axis(table(inputs.offsets), None, opaque(0), opaque(problem.longest))
    indices = inputs.indices
    between = 0 if problem.ragged else indices.stride(0)
    step = indices.stride(-1) if problem.longest > 1 else 1
    lists = Lists(View(indices, (opaque(between), step)), spans, opaque(problem.tokens))
    results = Results(view(operands.out[None]), table(None if lse is None else lse[None]), table(inputs.sinks))
    pool = _pool(problem, inputs, converts_fp8)
    return SparseParams(view(inputs.q[None]), results, lists, pool, opaque(problem.heads), table(operands.key_stats))


def _pool(problem: SparseProblem, inputs: SparseInputs, converts_fp8: bool) -> Pool:
    form, extra_page_size = problem.row_format, 1 if inputs.extra_kv is None else as_pages(inputs.extra_kv).shape[1]
    alignment = VECTOR_BYTES if problem.aligned else problem.dtype.itemsize if form is None else LEAST_ALIGNMENT
    return Pool(
        _pages(inputs.kv),
        _pages(inputs.extra_kv),
        opaque(pool_rows(inputs.kv)),
        opaque(problem.rows),
        constants(PoolTraits, alignment, extra_page_size, problem.plain_extra, converts_fp8),
        None if form is None else format_traits(form, page_size(inputs), extra_page_size),
    )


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
def _page_and_row(index: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tuple:
    row = index.to(tl.uint32)
    # Signed like the strides, so that each product is one instruction.
    return (row // PAGE_SIZE).to(tl.int32), (row % PAGE_SIZE).to(tl.int32)


@triton.jit
def _beyond(pool: Pool, index: tl.tensor) -> tl.tensor:
    """The number of a row within extra_kv; negative for a row of kv."""
    return index.to(tl.int32) - reveal(pool.kv_rows)


@triton.jit
def _either(in_kv: tl.tensor, of_kv: tl.tensor, of_extra: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    # As integers, since AMD's compiler cannot choose between pointers to two tensors. Triton then forgets their
    # alignment, and would load one element at a time.
    return tl.multiple_of(tl.where(in_kv, of_kv.to(tl.int64), of_extra.to(tl.int64)).to(of_kv.dtype), BYTES)


@triton.jit
def extra_starts(pool: Pool, index: tl.tensor) -> tl.tensor:
    page, row = _page_and_row(_beyond(pool, index), pool.known.EXTRA_PAGE_SIZE)
    return locate(pool.extra, page, row, 0)


@triton.jit
def row_starts(pool: Pool, index: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Pointers to the indexed rows, which are meaningless where `is_row` is not set."""
    page, row = _page_and_row(index, PAGE_SIZE)
    starts = locate(pool.kv, page, row, 0)
    if pool.extra is not None:
        starts = _either(_beyond(pool, index) < 0, starts, extra_starts(pool, index), pool.known.BYTES)
    return starts


@triton.jit
def locate_fp8_rows(
    source: View, index: tl.tensor, F: FormatTraits, PAGE_SIZE: tl.constexpr, SCALES_OFFSET: tl.constexpr
) -> tl.tuple:
    """Byte pointers to rows of one pool in a format, and to their scales."""
    page, row = _page_and_row(index, PAGE_SIZE)
    first, row = source.data + page.to(tl.int64) * source.strides[0], row.to(tl.int64)
    return first + row * F.ROW_STRIDE, first + (SCALES_OFFSET + row * F.SCALE_STRIDE)


@triton.jit
def fp8_row_starts(pool: Pool, index: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tuple:
    """`row_starts` for the sources that have the format: byte pointers to the rows, and to their scales."""
    starts, scales = locate_fp8_rows(pool.kv, index, pool.format, PAGE_SIZE, pool.format.SCALES_OFFSET)
    if pool.extra is not None and not pool.known.PLAIN_EXTRA:
        beyond = _beyond(pool, index)
        more, their_scales = locate_fp8_rows(
            pool.extra, beyond, pool.format, pool.known.EXTRA_PAGE_SIZE, pool.format.EXTRA_SCALES_OFFSET
        )
        starts = _either(beyond < 0, starts, more, pool.known.BYTES)
        scales = _either(beyond < 0, scales, their_scales, pool.format.SCALE_BYTES)
    return starts, scales
