"""Reads a mask tensor once, for the states of its cells and for a copy with one bit a pair.

The copy is [batch, heads, rows, cells, 8] bytes, in which bit n of byte c is set where the cell's column 8 n + c is
hidden. So a thread of the tensor cores finds all its columns in two bytes. Axes that the mask repeats have one entry.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Pointer, Table, View, entry, opaque, reveal, table, view
from rapt.kernels.common.block_lists import CELL, HIDDEN, PARTIAL, WHOLE
from rapt.problem.arithmetic import ceil_div
from rapt.runtime.launch import launch_kernel


@triton.jit
def pack_mask(mask: View, shape: tl.tuple, states: Table | None, bits: Pointer | None) -> None:
    heads, rows, columns = reveal(shape[0]), reveal(shape[1]), reveal(shape[2])
    lines, cells = tl.cdiv(rows, CELL), tl.cdiv(columns, CELL)
    lane, line, cell = tl.program_id(0) // cells // lines, tl.program_id(0) // cells % lines, tl.program_id(0) % cells
    request, head = (lane // heads).to(tl.int64), (lane % heads).to(tl.int64)
    start = mask.data + (request * mask.strides[0] + head * mask.strides[1])
    row, column = line * CELL + tl.arange(0, CELL)[:, None], cell * CELL + tl.arange(0, CELL)[None, :]
    if (line * CELL + CELL <= rows) & (cell * CELL + CELL <= columns):  # then a thread can load 16 bytes at once
        hidden = _hidden_bits(mask, start, row, column)
    else:
        hidden = _hidden_bits(mask, start, tl.minimum(row, rows - 1), tl.minimum(column, columns - 1))
    if bits is not None:
        tl.store(bits + ((lane.to(tl.int64) * rows + row) * cells + cell) * 8 + tl.arange(0, 8), hidden, row < rows)
    if states is not None:
        state = tl.where(tl.min(hidden) == 255, HIDDEN, tl.where(tl.max(hidden) == 0, WHOLE, PARTIAL))
        tl.store(entry(states, (request, head, line, cell)), state)


@triton.jit
def _hidden_bits(mask: View, start: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    seen = tl.load(start + row.to(tl.int64) * mask.strides[2] + column.to(tl.int64) * mask.strides[3])
    return tl.sum(tl.where(seen.reshape([CELL, 8, 8]) != 0, 0, 1 << tl.arange(0, 8)[None, :, None]), 1)


def launch(mask: Tensor, states: Tensor | None, bits: Tensor | None) -> None:
    """`mask` is [batch, heads, rows, columns], with no axis that repeats."""
    batch, heads, rows, columns = mask.shape
    if programs := batch * heads * ceil_div(rows, CELL.value) * ceil_div(columns, CELL.value):
        arguments = view(mask), tuple(map(opaque, (heads, rows, columns))), table(states), bits
        launch_kernel(pack_mask, (programs,), *arguments, num_warps=2, num_stages=1, enable_fp_fusion=False)
