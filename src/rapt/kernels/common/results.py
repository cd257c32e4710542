"""The forward epilogue: a tile's result is combined with an earlier part, goes to a split-KV slot, or is stored."""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import Table, View, entry, locate, table, view
from rapt.kernels.common.mask import OVERLONG, Sequence
from rapt.kernels.common.numbers import narrow
from rapt.kernels.common.softmax import combine_pair, combine_weights
from rapt.kernels.common.tile_scheduler import Partials, partial_rows
from rapt.problem.spec import Operands


class Results(NamedTuple):
    out: View
    lse: Table | None
    sinks: Table | None


def results(operands: Operands) -> Results:
    return Results(view(operands.out), table(operands.lse), table(operands.sinks))


class Rows(NamedTuple):
    """Some rows of a tile."""

    in_tile: tl.tensor
    token: tl.tensor  # within the request
    head: tl.tensor  # query head
    real: tl.tensor


@triton.jit
def tile_rows(first: tl.tensor, in_tile: tl.tensor, kv_head: tl.tensor, sequence: Sequence, G: tl.constexpr) -> Rows:
    row = (first + in_tile).to(tl.uint32)
    token = (row // G.GROUP).to(tl.int32)
    return Rows(in_tile, token, kv_head * G.GROUP + (row % G.GROUP).to(tl.int32), token < sequence.q_len)


@triton.jit
def nan_if(condition: tl.tensor, normaliser: tl.tensor, lse: tl.tensor) -> tl.tuple:
    return tl.where(condition, float("nan"), normaliser), tl.where(condition, float("nan"), lse)


@triton.jit
def nan_if_overlong(sequence: Sequence, normaliser: tl.tensor, lse: tl.tensor) -> tl.tuple:
    return nan_if(sequence.kv_len == OVERLONG, normaliser, lse)


@triton.jit
def store_partial(
    partials: Partials, slot: tl.tensor, rows: Rows, columns: tl.tensor, out: tl.tensor, V_DIM: tl.constexpr
) -> None:
    at = partial_rows(partials, slot, rows.in_tile)[:, None] * V_DIM + columns[None, :]
    tl.store(partials.out + at, out, rows.real[:, None] & (columns < V_DIM)[None, :])


@triton.jit
def store_partial_lse(partials: Partials, slot: tl.tensor, rows: Rows, lse: tl.tensor) -> None:
    tl.store(partials.lse + partial_rows(partials, slot, rows.in_tile), lse, rows.real)


@triton.jit
def combine_after(
    partials: Partials,
    slot: tl.tensor,
    rows: Rows,
    columns: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    V_DIM: tl.constexpr,
) -> tl.tuple:
    """The result in a slot, combined with this later one."""
    earlier, earlier_lse = load_partial(partials, slot, rows, columns, V_DIM)
    return combine_pair(earlier, earlier_lse, out, lse)


@triton.jit
def load_partial(partials: Partials, slot: tl.tensor, rows: Rows, columns: tl.tensor, V_DIM: tl.constexpr) -> tl.tuple:
    row = partial_rows(partials, slot, rows.in_tile)
    stored = rows.real[:, None] & (columns < V_DIM)[None, :]
    out = tl.load(partials.out + row[:, None] * V_DIM + columns[None, :], stored, 0.0)
    return out, load_partial_lse(partials, slot, rows)


@triton.jit
def load_partial_lse(partials: Partials, slot: tl.tensor, rows: Rows) -> tl.tensor:
    return tl.load(partials.lse + partial_rows(partials, slot, rows.in_tile), rows.real, float("-inf"))


@triton.jit
def conclude(results: Results, request: tl.tensor, sequence: Sequence, rows: Rows, lse: tl.tensor) -> tl.tensor:
    """Counts the sink and stores the LSE of finished rows. Returns the share of their weight that the keys keep."""
    share = 1.0
    if results.sinks is not None:
        sinks = tl.load(entry(results.sinks, (rows.head,))).to(tl.float32)
        share, _, lse = combine_weights(lse, sinks)
        share = share[:, None]
    if results.lse is not None:
        tl.store(entry(results.lse, (request, sequence.q_start + rows.token, rows.head)), lse, rows.real)
    return share


@triton.jit
def raise_max_logits(stored: Table, request: tl.tensor, sequence: Sequence, rows: Rows, logits: tl.tensor) -> None:
    """An atomic, since a row's keys may be split among workers."""
    tl.atomic_max(entry(stored, (request, sequence.q_start + rows.token, rows.head)), logits, rows.real, "relaxed")


@triton.jit
def store_output(
    results: Results,
    request: tl.tensor,
    sequence: Sequence,
    rows: Rows,
    columns: tl.tensor,
    out: tl.tensor,
    V_DIM: tl.constexpr,
) -> None:
    starts = locate(results.out, request, sequence.q_start + rows.token, rows.head)
    pointers = starts[:, None] + columns[None, :] * tl.cast(results.out.strides[3], tl.int64)
    tl.store(pointers, narrow(out, pointers.dtype.element_ty), rows.real[:, None] & (columns < V_DIM)[None, :])
