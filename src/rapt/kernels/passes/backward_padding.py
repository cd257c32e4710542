"""Zeroes the rows of dQ, dK and dV that no request owns, which the main kernels leave alone."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Opaque, View, locate, opaque, reveal, view
from rapt.kernels.common.lengths import Axis, Batch, batch_record
from rapt.kernels.common.ownership import owned
from rapt.problem.arithmetic import ceil_div
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel

# Padding tends to lie together, so small tiles spread it over many processors.
_ROWS = tl.constexpr(16)
_COLUMNS = tl.constexpr(64)


class Extent(NamedTuple):
    """The size of the query or the key side."""

    rows: Opaque  # of the whole batch; 0 if all are owned
    heads: Opaque


@triton.jit
def backward_padding(
    batch: Batch, dq: View, dk: View, dv: View, queries: Extent, keys: Extent, DIM: tl.constexpr, V_DIM: tl.constexpr
) -> None:
    first = tl.program_id(0).to(tl.int64) * _ROWS
    row = first + tl.arange(0, _ROWS)
    if first < reveal(queries.rows):
        padding = (row < reveal(queries.rows)) & ~owned(batch, batch.queries, row)
        if tl.max(padding.to(tl.int32)) != 0:
            _clear(dq, batch.queries, queries, row, padding, DIM)
    if first < reveal(keys.rows):
        padding = (row < reveal(keys.rows)) & ~owned(batch, batch.keys, row)
        if tl.max(padding.to(tl.int32)) != 0:
            _clear(dk, batch.keys, keys, row, padding, DIM)
            _clear(dv, batch.keys, keys, row, padding, V_DIM)


@triton.jit
def _clear(tensor: View, axis: Axis, extent: Extent, row: tl.tensor, padding: tl.tensor, DIM: tl.constexpr) -> None:
    stored = reveal(axis.longest)
    outer, token = row // stored, row % stored
    for head in range(reveal(extent.heads)):
        starts = locate(tensor, outer, token, head)[:, None]
        for first in tl.static_range(0, DIM, _COLUMNS):
            columns = (tl.arange(0, _COLUMNS) + first)[None, :]
            tl.store(starts + columns * tl.cast(tensor.strides[3], tl.int64), 0.0, padding[:, None] & (columns < DIM))


def _ragged_rows(tensor: Tensor, offsets: Tensor | None, lens: Tensor | None) -> int:
    return 0 if offsets is None and lens is None else tensor.shape[0] * tensor.shape[1]


def launch(problem: Problem, operands: Operands) -> None:
    gradients, lengths = operands.gradients, operands.lengths
    assert gradients is not None
    tokens = _ragged_rows(operands.q, lengths.q_offsets, lengths.q_lens)
    keys = _ragged_rows(operands.k, lengths.kv_offsets, lengths.kv_lens)
    if tokens or keys:
        launch_kernel(
            backward_padding,
            (ceil_div(max(tokens, keys), _ROWS.value),),
            batch_record(problem, lengths),
            view(gradients.q),
            view(gradients.k),
            view(gradients.v),
            Extent(opaque(tokens), opaque(problem.heads)),
            Extent(opaque(keys), opaque(problem.kv_heads)),
            problem.dim,
            problem.v_dim,
            num_warps=4,
            enable_fp_fusion=True,
            num_stages=1,
        )
