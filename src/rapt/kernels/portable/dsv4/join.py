"""Joins each token's lists into one flat list with offsets. A program takes one token."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Opaque, Table, entry, opaque, reveal, table
from rapt.problem.dsv4.records import ListJoin
from rapt.runtime.launch import launch_kernel

_TILE = tl.constexpr(1024)


class PartView(NamedTuple):
    indices: Table
    lengths: Table | None
    width: Opaque
    rows: Opaque


@triton.jit
def _lengths(part: PartView, request: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    lengths = tl.where(wanted, reveal(part.width), 0)
    if part.lengths is not None:
        lengths = tl.minimum(tl.maximum(tl.load(entry(part.lengths, (request,)), wanted, 0), 0), lengths)
    return lengths.to(tl.int32)


@triton.jit(do_not_specialize=["each"])
def join_kernel(parts: tl.tuple, each: tl.tensor, out: tl.tensor, offsets: tl.tensor, PARTS: tl.constexpr) -> None:
    token = tl.program_id(0)
    request, nth, lanes = token // each, token % each, tl.arange(0, _TILE)
    end, first_row = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for index in tl.static_range(PARTS):
        for first in range(0, request + 1, _TILE):
            other = first + lanes
            end += tl.sum(_lengths(parts[index], other, other <= request) * tl.where(other < request, each, nth))
    for index in tl.static_range(PARTS):
        length, rows = _lengths(parts[index], request, request >= 0), reveal(parts[index].rows)
        for first in range(0, length, _TILE):
            place = first + lanes
            row = tl.load(entry(parts[index].indices, (request, nth, place)), place < length, -1)
            tl.store(out + end + place, tl.where((row >= 0) & (row < rows), row + first_row, -1), place < length)
        end, first_row = end + length, first_row + rows
    tl.store(offsets, 0, token == 0)
    tl.store(offsets + token + 1, end)


def join_lists(call: ListJoin, out: Tensor, offsets: Tensor) -> None:
    """`call` has tokens."""
    batch, each, _ = call.parts[0].indices.shape
    parts = tuple(
        PartView(table(indices), table(lengths), opaque(indices.shape[2]), opaque(rows))
        for indices, lengths, rows in call.parts
    )
    launch_kernel(join_kernel, (batch * each,), parts, each, out, offsets, len(parts), enable_fp_fusion=False)
