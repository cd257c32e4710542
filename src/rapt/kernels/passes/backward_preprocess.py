"""The first pass of a backward: two numbers for each query row, head-major, so that a tile reads them together.

`stats[0]` is the LSE and `stats[1]` the *delta*, rowsum(dO * O) - dLSE. A row without keys, padding included, gets an
LSE of +inf: its weights come out 0, and later kernels know to keep its NaN out. Its delta is only for the sinks.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Opaque, Pointer, Table, View, entry, locate, opaque, reveal, table, view
from rapt.kernels.common.stats import Stats, locate_stats, stats_record
from rapt.problem.arithmetic import ceil_div, next_power_of_2
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel

_TILE_ELEMENTS = 4096
_CLEAR_CHUNK = tl.constexpr(2048)
_MOST_CHUNKS_PER_PROGRAM = 16


class Given(NamedTuple):
    out: View
    d_out: View
    lse: Table
    d_lse: Table | None
    sinks: Table | None
    entries: Opaque
    rows: Opaque  # of one batch entry


class Clearing(NamedTuple):
    data: Pointer | None = None
    chunks: Opaque | None = None
    rest: Opaque | None = None


@triton.jit
def backward_preprocess(
    given: Given,
    stats: Stats,
    cleared: View | None,
    clearing: Clearing,
    V_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Heads vary fastest, so that programs that run together read neighbouring memory in the usual layouts.
    heads, rows = reveal(stats.heads), reveal(given.rows)
    place, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    tiles = tl.maximum((rows + (ROWS - 1)) // ROWS, 1)
    outer, token = place // tiles, place % tiles * ROWS + tl.arange(0, ROWS)
    real = (token < rows) & (outer < reveal(given.entries))

    lse = tl.load(entry(given.lse, (outer, token, head)), real, 0.0)
    products, magnitudes = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    d_out: tl.tuple = ()
    for first in tl.static_range(0, V_DIM, COLUMNS):
        columns = tl.arange(0, COLUMNS) + first
        out = _load(given.out, outer, token, head, real, columns, V_DIM)
        d_out += (_load(given.d_out, outer, token, head, real, columns, V_DIM),)
        products += out * d_out[first // COLUMNS]
        magnitudes += tl.abs(out)
    if clearing.data is not None:
        _clear(clearing)
    empty = lse == float("-inf")
    keyless = empty
    if given.sinks is not None:
        keyless |= (lse == tl.load(entry(given.sinks, (head,))).to(tl.float32)) & (tl.sum(magnitudes, 1) == 0)
    delta = tl.where(keyless, 0.0, tl.sum(products, 1))
    if given.d_lse is not None:
        delta -= tl.load(entry(given.d_lse, (outer, token, head)), real, 0.0)

    lse_at, delta_at = locate_stats(stats, outer, token, head)
    tl.store(lse_at, tl.where(keyless, float("inf"), lse), real)
    tl.store(delta_at, tl.where(empty, 0.0, delta), real)
    if cleared is not None:
        for part in tl.static_range(len(d_out)):
            columns = tl.arange(0, COLUMNS)[None, :] + part * COLUMNS
            pointers = locate(cleared, outer, token, head)[:, None] + columns
            tl.store(pointers, tl.where(keyless[:, None], 0.0, d_out[part]), real[:, None] & (columns < V_DIM))


@triton.jit
def _load(
    tensor: View,
    outer: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    columns: tl.tensor,
    V_DIM: tl.constexpr,
) -> tl.tensor:
    pointers = locate(tensor, outer, token, head)[:, None] + columns[None, :] * tl.cast(tensor.strides[3], tl.int64)
    return tl.load(pointers, real[:, None] & (columns < V_DIM)[None, :], 0.0).to(tl.float32)


@triton.jit
def _clear(clearing: Clearing) -> None:
    """Whole chunks need no mask, which lets their stores be 16 bytes wide."""
    lanes = tl.arange(0, _CLEAR_CHUNK)
    chunks = reveal(clearing.chunks)
    for chunk in range(tl.program_id(0), chunks, tl.num_programs(0)):
        tl.store(clearing.data + tl.cast(chunk, tl.int64) * _CLEAR_CHUNK + lanes, 0)
    if tl.program_id(0) == 0:
        tl.store(clearing.data + tl.cast(chunks, tl.int64) * _CLEAR_CHUNK + lanes, 0, lanes < reveal(clearing.rest))


def launch(
    problem: Problem, operands: Operands, stats: Tensor, cleared: Tensor | None, clear: Tensor | None = None
) -> Operands:
    """Writes `stats` and any `cleared` dO, and returns the operands with that one.

    It also zeroes `clear`, a flat fp32 or int32 tensor, which saves its owner a launch.
    """
    gradients = operands.gradients
    assert gradients is not None
    entries, stored = operands.q.shape[:2]
    columns = min(next_power_of_2(problem.v_dim), 128)
    rows = min(_TILE_ELEMENTS // columns, 128)
    programs = entries * ceil_div(stored, rows) * problem.heads
    clearing = Clearing()
    if clear is not None:
        clearing = Clearing(clear, *map(opaque, divmod(clear.numel(), _CLEAR_CHUNK.value)))
        programs = max(programs, ceil_div(clear.numel(), _CLEAR_CHUNK.value * _MOST_CHUNKS_PER_PROGRAM))
    if programs:
        tensors = view(operands.out), view(gradients.out), table(operands.lse), table(gradients.lse)
        given = Given(*tensors, table(operands.sinks), opaque(entries), opaque(stored))
        record = stats_record(problem, operands, stats)
        sizes, options = (problem.v_dim, rows, columns), {"num_warps": 4, "num_stages": 1, "enable_fp_fusion": True}
        launch_kernel(backward_preprocess, (programs,), given, record, view(cleared), clearing, *sizes, **options)
    return operands if cleared is None else operands._replace(gradients=gradients._replace(out=cleared))
