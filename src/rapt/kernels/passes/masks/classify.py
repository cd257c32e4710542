"""Evaluates a mask function on every pair, and keeps one byte a cell: hidden, partial or whole."""

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Pointer, Reach, Table, entry, opaque, reveal, table, window_reach
from rapt.kernels.common.functions import Indices, Lowered, is_seen, lowered
from rapt.kernels.common.lengths import Axis, Batch, batch_record, load_sequences
from rapt.kernels.common.mask import diagonal, end_key, first_key
from rapt.problem.arithmetic import ceil_div
from rapt.problem.functions import code
from rapt.problem.functions.code import Function
from rapt.problem.spec import MAX_ROWS, Lengths, Problem
from rapt.runtime.launch import launch_kernel

CELL = tl.constexpr(code.CELL)
HIDDEN, PARTIAL, WHOLE = map(tl.constexpr, (code.HIDDEN, code.PARTIAL, code.WHOLE))
# The cells of a program.
_RUN = tl.constexpr(8)


@triton.jit
def classify_cells(
    states: Pointer, shape: tl.tuple, known: Table | None, mask: Lowered, batch: Batch, window: Reach
) -> None:
    """`known` are the states of another mask, which applies too. A cell outside the window is hidden."""
    heads, rows, columns = reveal(shape[0]), reveal(shape[1]), reveal(shape[2])
    runs = (columns + (_RUN - 1)) // _RUN
    line, first = tl.program_id(0) // runs, tl.program_id(0) % runs * _RUN
    request, head, row = line // rows // heads, line // rows % heads, line % rows
    sequence = load_sequences(batch, request)
    tokens = tl.minimum(sequence.q_len - row * CELL, CELL)
    start, end = first_key(row * CELL, sequence, window), end_key(row * CELL + tokens - 1, sequence, window)
    token, shift = row * CELL + tl.arange(0, CELL)[:, None], diagonal(0, sequence, window)
    for column in range(first, tl.minimum(first + _RUN, columns)):
        state = tl.where((tokens > 0) & (column * CELL < end) & (column * CELL + CELL > start), WHOLE, HIDDEN)
        if known is not None:
            state = tl.minimum(state, tl.load(entry(known, (request, head, row, column))).to(tl.int32))
        if state != HIDDEN:
            key = column * CELL + tl.arange(0, CELL)[None, :]
            real = (token < sequence.q_len) & (key < sequence.kv_len)
            count = tl.sum(tl.sum((real & is_seen(mask, Indices(request, head, token, key, shift))).to(tl.int32), 1), 0)
            pairs = tokens * tl.minimum(sequence.kv_len - column * CELL, CELL)
            state = tl.minimum(state, tl.where(count == 0, HIDDEN, tl.where(count == pairs, WHOLE, PARTIAL)))
        tl.store(states + line.to(tl.int64) * columns + column, state.to(tl.uint8))


def _launch(function: Function, batch: Batch, window: Reach, known: Tensor | None, states: Tensor) -> None:
    requests, heads, rows, columns = states.shape
    grid = (requests * heads * rows * ceil_div(columns, _RUN.value),)
    arguments = states, tuple(map(opaque, (heads, rows, columns))), table(known), lowered(function), batch, window
    launch_kernel(classify_cells, grid, *arguments, num_warps=4, num_stages=1, enable_fp_fusion=False)


def for_call(problem: Problem, function: Function, lengths: Lengths, known: Tensor | None, states: Tensor) -> None:
    _launch(function, batch_record(problem, lengths), window_reach(problem), known, states)


def for_lengths(function: Function, q_len: int, kv_len: int, states: Tensor) -> None:
    axes = (Axis(None, None, opaque(0), opaque(length)) for length in (q_len, kv_len))
    _launch(function, Batch(opaque(states.shape[0]), *axes), Reach(*map(opaque, (MAX_ROWS, MAX_ROWS, 0))), None, states)
