"""Reads a mask tensor once, for the states of its cells and for a copy with one bit a pair.

The copy is [batch, heads, cells, rows, 8] bytes, in which bit n of byte c is set where the cell's column 8 n + c is
hidden. So a thread of the tensor cores finds all its columns in two bytes. Axes that the mask repeats have one entry.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Table, View, entry, opaque, reveal, table, view
from rapt.kernels.common.block_lists import CELL, HIDDEN, PARTIAL, WHOLE
from rapt.problem.arithmetic import ceil_div
from rapt.runtime.launch import launch_kernel


@triton.jit
def pack_mask(mask: View, shape: tl.tuple, states: Table | None, bits: Table | None, BY_KEY: tl.constexpr) -> None:
    heads, rows, keys = reveal(shape[0]), reveal(shape[1]), reveal(shape[2])
    lines, cells = tl.cdiv(rows, CELL), tl.cdiv(keys, CELL)
    lane, line, cell = tl.program_id(0) // cells // lines, tl.program_id(0) // cells % lines, tl.program_id(0) % cells
    request, head = (lane // heads).to(tl.int64), (lane % heads).to(tl.int64)
    start = mask.data + (request * mask.strides[0] + head * mask.strides[1])
    row, key = line * CELL + tl.arange(0, CELL)[:, None], cell * CELL + tl.arange(0, CELL)[None, :]
    if (line * CELL + CELL <= rows) & (cell * CELL + CELL <= keys):  # then a thread can load 16 bytes at once
        hidden = _hidden_bits(mask, start, row, key, BY_KEY)
    else:
        hidden = _hidden_bits(mask, start, tl.minimum(row, rows - 1), tl.minimum(key, keys - 1), BY_KEY)
    if bits is not None:
        if BY_KEY:
            tl.store(entry(bits, (request, head, line, key)) + tl.arange(0, 8)[:, None], hidden, key < keys)
        else:
            tl.store(entry(bits, (request, head, cell, row)) + tl.arange(0, 8)[None, :], hidden, row < rows)
    if states is not None:
        state = tl.where(tl.min(hidden) == 255, HIDDEN, tl.where(tl.max(hidden) == 0, WHOLE, PARTIAL))
        tl.store(entry(states, (request, head, line, cell)), state)


@triton.jit
def _hidden_bits(mask: View, start: tl.tensor, row: tl.tensor, key: tl.tensor, BY_KEY: tl.constexpr) -> tl.tensor:
    seen = tl.load(start + row.to(tl.int64) * mask.strides[2] + key.to(tl.int64) * mask.strides[3]) != 0
    bit = 1 << tl.arange(0, 8)
    if BY_KEY:
        hidden = tl.sum(tl.where(seen.reshape([8, 8, CELL]), 0, bit[:, None, None]), 0)
    else:
        hidden = tl.sum(tl.where(seen.reshape([CELL, 8, 8]), 0, bit[None, :, None]), 1)
    return hidden


def launch(mask: Tensor, states: Tensor | None, bits: Tensor | None, by_key: bool) -> None:
    """`mask` is [batch, heads, tokens, keys], with no axis that repeats. With `by_key`, the copy's rows are keys."""
    batch, heads, rows, keys = mask.shape
    if programs := batch * heads * ceil_div(rows, CELL.value) * ceil_div(keys, CELL.value):
        arguments = view(mask), tuple(map(opaque, (heads, rows, keys))), table(states), table(bits), by_key
        launch_kernel(pack_mask, (programs,), *arguments, num_warps=1 if by_key else 2, enable_fp_fusion=False)
