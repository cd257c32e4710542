"""Reading a batch's offsets and lengths. Whatever they hold, the spans that come out lie inside the storage."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import entry, opaque, reveal, table
from rapt.kernels.common.mask import Sequence
from rapt.problem.spec import Addressing, Lengths, Problem


class Axis(NamedTuple):
    """The query or the key axis. Without offsets, request r has `longest` rows from `r * step` on. Opaque."""

    offsets: Any
    lens: Any
    step: Any
    longest: Any


class Batch(NamedTuple):
    requests: Any  # opaque
    queries: Any
    keys: Any


def batch_record(problem: Problem, lengths: Lengths) -> Batch:
    step = int(problem.addressing is Addressing.PAGED)
    queries = Axis(table(lengths.q_offsets), table(lengths.q_lens), opaque(step), opaque(problem.longest_query))
    keys = Axis(table(lengths.kv_offsets), table(lengths.kv_lens), opaque(0), opaque(problem.kv_rows))
    return Batch(opaque(problem.batch), queries, keys)


@triton.jit
def _clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high).to(tl.int32)


@triton.jit
def span(axis: Axis, request: tl.tensor, real: tl.tensor) -> tl.tuple:
    """Each request's first row and length. One that is not real is empty."""
    longest = reveal(axis.longest)
    if axis.offsets is None:
        start = request * reveal(axis.step)
        length = tl.where(real, longest, 0)
    else:
        start = _clamp(tl.load(entry(axis.offsets, (request,)), real, 0), 0, longest)
        length = _clamp(tl.load(entry(axis.offsets, (request + 1,)), real, 0), start, longest) - start
    if axis.lens is not None:
        length = _clamp(tl.load(entry(axis.lens, (request,)), real, 0), 0, length)
    return start, length


@triton.jit
def load_sequences(batch: Batch, request: tl.tensor) -> Sequence:
    real = request < reveal(batch.requests)
    q_start, q_len = span(batch.queries, request, real)
    kv_start, kv_len = span(batch.keys, request, real)
    return Sequence(q_start, q_len, kv_start, kv_len)
