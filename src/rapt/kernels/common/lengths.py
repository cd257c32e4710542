"""Reading a batch's offsets and lengths. Whatever they hold, the spans that come out lie inside the storage."""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import Opaque, Table, entry, opaque, reveal, table
from rapt.kernels.common.mask import OVERLONG, Sequence
from rapt.problem.spec import Addressing, Lengths, Problem


class Axis(NamedTuple):
    """The query or the key axis. Without offsets, request r has `longest` rows from `r * step` on."""

    offsets: Table | None
    lens: Table | None
    step: Opaque
    longest: Opaque


class Batch(NamedTuple):
    requests: Opaque
    queries: Axis
    keys: Axis


def batch_record(problem: Problem, lengths: Lengths) -> Batch:
    step = int(problem.addressing is Addressing.PAGED)
    queries = Axis(table(lengths.q_offsets), table(lengths.q_lens), opaque(step), opaque(problem.longest_query))
    keys = Axis(table(lengths.kv_offsets), table(lengths.kv_lens), opaque(0), opaque(problem.kv_rows))
    return Batch(opaque(problem.batch), queries, keys)


@triton.jit
def _clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high).to(tl.int32)


@triton.jit
def clamped_span(axis: Axis, request: tl.tensor, real: tl.tensor) -> tl.tuple:
    """Each request's first row and length, and whether it asked for rows past the end of its storage."""
    longest = reveal(axis.longest)
    if axis.offsets is None:
        start = request * reveal(axis.step)
        length = tl.where(real, longest, 0)
        is_cut = length < 0
    else:
        start = _clamp(tl.load(entry(axis.offsets, (request,)), real, 0), 0, longest)
        end = tl.load(entry(axis.offsets, (request + 1,)), real, 0)
        length, is_cut = _clamp(end, start, longest) - start, end > longest
    if axis.lens is not None:
        wanted = tl.load(entry(axis.lens, (request,)), real, 0)
        length, is_cut = _clamp(wanted, 0, length), wanted > length
    return start, length, is_cut


@triton.jit
def span(axis: Axis, request: tl.tensor, real: tl.tensor) -> tl.tuple:
    """Each request's first row and length. One that is not real is empty."""
    start, length, _ = clamped_span(axis, request, real)
    return start, length


@triton.jit
def load_sequences(batch: Batch, request: tl.tensor, MARK_OVERLONG: tl.constexpr = False) -> Sequence:
    real = request < reveal(batch.requests)
    q_start, q_len, q_is_cut = clamped_span(batch.queries, request, real)
    kv_start, kv_len, kv_is_cut = clamped_span(batch.keys, request, real)
    if MARK_OVERLONG:
        kv_len = tl.where(q_is_cut | kv_is_cut, OVERLONG, kv_len)
    return Sequence(q_start, q_len, kv_start, kv_len)
