"""Keeps one byte for each cell of a mask function: hidden, partial or whole.

Bounds on the function prove most cells hidden or whole, and a sample of pairs proves most others partial. In the rest
it is evaluated on every pair.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Pointer, Reach, opaque, reveal, window_reach
from rapt.kernels.common.block_lists import CELL, HIDDEN, PARTIAL, WHOLE
from rapt.kernels.common.functions import Indices, Lowered, at_indices, lowered
from rapt.kernels.common.lengths import Axis, Batch, batch_record, load_sequences
from rapt.kernels.common.mask import diagonal, end_key, first_key
from rapt.kernels.common.tiles import tile_at
from rapt.problem.arithmetic import ceil_div
from rapt.problem.functions.bounds import cell_state
from rapt.problem.functions.code import Function
from rapt.problem.spec import MAX_ROWS, Lengths, Problem
from rapt.runtime.launch import launch_kernel

# The cells that a program bounds at a time.
_RUN = tl.constexpr(32)
# The rows that it evaluates at a time. What a function loads for each stays in registers.
_STRIP = tl.constexpr(16)
# A grid of pairs from corner to corner.
_SAMPLES, _SAMPLE_STEP = tl.constexpr(4), tl.constexpr(21)
# Enough to fill a GPU. Packed requests have far fewer columns than their storage, so more would only start and end.
_PROGRAMS = 4096


@triton.jit
def classify_cells(
    states: Pointer, shape: tl.tuple, mask: Lowered, bounds: Lowered, batch: Batch, window: Reach
) -> None:
    """A cell outside the window is hidden. Those past a request's lengths are left as they were."""
    heads, lines, columns, place = reveal(shape[0]), reveal(shape[1]), reveal(shape[2]), tl.program_id(0)
    request, head, line = place // lines // heads, place // lines % heads, place % lines
    if batch.queries.offsets is not None:
        request, line = tile_at(batch, batch.queries, line, CELL)
    sequence = load_sequences(batch, request)
    real_columns = tl.where(line * CELL < sequence.q_len, tl.cdiv(sequence.kv_len, CELL), 0)
    for first in range(tl.program_id(1) * _RUN, real_columns, tl.num_programs(1) * _RUN):
        # The last token and the last key repeat to fill their cells.
        inside, last_token, last_key = tl.arange(0, CELL), sequence.q_len - 1, sequence.kv_len - 1
        column, shift = first + tl.arange(0, _RUN)[:, None], diagonal(0, sequence, window)
        tokens = tl.minimum(line * CELL + inside, last_token)
        keys = tl.minimum(column * CELL + inside[None, :], last_key)
        state = at_indices(bounds, Indices(request, head, tokens, keys, shift), ())
        start = first_key(line * CELL, sequence, window)
        end = end_key(tl.minimum(line * CELL + CELL - 1, last_token), sequence, window)
        state = tl.where((column * CELL < end) & (column * CELL + CELL > start), state, HIDDEN)
        sample = tl.arange(0, _SAMPLES * _SAMPLES)[None, :]
        token = tl.minimum(line * CELL + sample // _SAMPLES * _SAMPLE_STEP + (column >> 31), last_token)
        pairs = Indices(
            request, head, token, tl.minimum(column * CELL + sample % _SAMPLES * _SAMPLE_STEP, last_key), shift
        )
        seen = tl.sum(at_indices(mask, pairs, ()) + tl.zeros_like(token), 1, keep_dims=True)
        is_unknown = (state == PARTIAL) & (seen % (_SAMPLES * _SAMPLES) == 0)
        unknown = tl.min(tl.where(is_unknown, column, columns))
        while unknown < columns:
            key = tl.minimum(unknown * CELL + inside, last_key)
            counts = tl.zeros([_STRIP, CELL], tl.int32)
            for top in range(line * CELL, line * CELL + CELL, _STRIP):
                strip = tl.minimum(top + tl.arange(0, _STRIP), last_token)
                counts += at_indices(mask, Indices(request, head, strip[:, None], key[None, :], shift), ())
            count = tl.sum(tl.sum(counts, 0), 0)
            found = tl.where(count == 0, HIDDEN, tl.where(count == CELL * CELL, WHOLE, PARTIAL))
            state = tl.where(column == unknown, found, state)
            unknown = tl.min(tl.where(is_unknown & (column > unknown), column, columns))
        tl.store(states + place.to(tl.int64) * columns + column, state.to(tl.uint8), column < columns)


def _launch(function: Function, batch: Batch, window: Reach, states: Tensor) -> None:
    requests, heads, lines, columns = states.shape
    places = requests * heads * lines
    grid = places, min(ceil_div(columns, _RUN.value), ceil_div(_PROGRAMS, places))
    functions = lowered(function), lowered(cell_state(function))
    arguments = states, tuple(map(opaque, (heads, lines, columns))), *functions, batch, window
    launch_kernel(classify_cells, grid, *arguments, num_warps=4, num_stages=1, enable_fp_fusion=False)


def for_call(problem: Problem, function: Function, lengths: Lengths, states: Tensor) -> None:
    _launch(function, batch_record(problem, lengths), window_reach(problem), states)


def for_lengths(function: Function, q_len: int, kv_len: int, states: Tensor) -> None:
    axes = (Axis(None, None, opaque(0), opaque(length)) for length in (q_len, kv_len))
    _launch(function, Batch(opaque(states.shape[0]), *axes), Reach(*map(opaque, (MAX_ROWS, MAX_ROWS, 0))), states)
