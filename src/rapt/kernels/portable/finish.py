"""The last kernel of a planned call: it merges the parts of split tiles, and clears the rows that no request owns."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import Geometry, entry, geometry, locate, opaque, reveal
from rapt.kernels.common.chain import launch_options, wait_for_previous_kernel
from rapt.kernels.common.lengths import batch_record
from rapt.kernels.common.results import Results, Rows, conclude, load_partial, results, store_output, tile_rows
from rapt.kernels.common.softmax import LOG2_E, NO_KEY_YET, fold, softmax_end
from rapt.kernels.common.work import NONE, Item, Partials, Work, load_item, own_slots, partial_rows, planned_work
from rapt.kernels.portable.ownership import owned
from rapt.problem.spec import Operands, Problem
from rapt.problem.tiling import Tiling, WorkLists, next_power_of_2
from rapt.recording import launch_kernel

_PROGRAMS_PER_TILE = 16
# A tile in few parts is folded this many rows and parts at a time; one in many parts is summed a row at a time.
_FOLD_ROWS = tl.constexpr(8)
_FOLD_PARTS = tl.constexpr(4)
_SUM_PARTS = tl.constexpr(32)
_PADDING_TOKENS = tl.constexpr(64)


class Padding(NamedTuple):
    """Counts are opaque. Empty where every stored token has a request."""

    batch: Any = None
    any: Any = None
    tokens: Any = None
    heads: Any = None


@triton.jit
def finish(
    work: Work,
    cuts: tl.tensor,
    results: Results,
    padding: Padding,
    G: Geometry,
    V_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    WORKERS: tl.constexpr,
) -> None:
    # The plan is complete before the attention kernel lets this one start, so only partial results need the wait.
    worker, workers = tl.program_id(0), tl.num_programs(0)
    columns = tl.arange(0, COLUMNS)
    started = tl.load(cuts + worker)
    if padding.any is not None:
        if (tl.load(padding.any) != 0) & (tl.program_id(1) == 0):
            _clear_padding(results, padding, columns, V_DIM)
    if started != NONE:
        item = load_item(work.items, started)
        # The tile goes on in later workers, up to the next that starts a split tile of its own.
        other = tl.arange(0, WORKERS)
        later = (other > worker) & (other < workers)
        starts_one = tl.load(cuts + other, later, NONE) != NONE
        first_segment, end_segment = (
            tl.load(cuts + workers + other, later, 0),
            tl.load(cuts + 2 * workers + other, later, 0),
        )
        continues = (other <= tl.min(tl.where(starts_one, other, workers))) & (first_segment < end_segment)
        last = tl.max(tl.where(continues, other, worker))
        rows = tl.minimum(item.sequence.q_len * G.GROUP - item.tile * G.ROWS, G.ROWS)
        wait_for_previous_kernel(G)
        if G.INVARIANT or last - worker <= _FOLD_PARTS:
            parts = tl.where(continues, first_segment, 0), tl.where(continues, end_segment, 0)
            for row in range(tl.program_id(1) * _FOLD_ROWS, rows, tl.num_programs(1) * _FOLD_ROWS):
                _fold_rows(work.partials, cuts, results, item, row, last, parts, columns, G, V_DIM)
        else:
            for row in range(tl.program_id(1), rows, tl.num_programs(1)):
                _sum_row(work.partials, cuts, results, item, row, last, columns, G, V_DIM)
    elif (worker == 0) & (tl.program_id(1) == 0):
        # Whatever follows waits only for this kernel, which therefore must not end before the attention kernel.
        wait_for_previous_kernel(G)


@triton.jit
def _fold_rows(
    partials: Partials,
    cuts: tl.tensor,
    results: Results,
    item: Item,
    row: tl.tensor,
    last: tl.tensor,
    segments: tl.tuple,
    columns: tl.tensor,
    G: tl.constexpr,
    V_DIM: tl.constexpr,
) -> None:
    """Folds the parts in order, as an invariant call's attention kernel does for a tile that is not split."""
    worker, workers = tl.program_id(0), tl.num_programs(0)
    rows = tile_rows(item.tile * G.ROWS, row + tl.arange(0, _FOLD_ROWS), item.head, item.sequence, G)
    out, lse = load_partial(partials, worker, rows, columns, V_DIM)
    if G.INVARIANT:
        end = tl.max(segments[1])
        first = tl.min(tl.where(segments[1] > 0, segments[0], end))
    else:
        first, end = worker + 1, last + 1
    for batch in range(first, end, _FOLD_PARTS):
        # All of a batch's loads are under way before its first fold waits for one.
        parts: tl.tuple = ()
        for offset in tl.static_range(_FOLD_PARTS):
            part = batch + offset
            if G.INVARIANT:
                holds = (segments[0] <= part) & (part < segments[1])
                holder = tl.max(tl.where(holds, tl.arange(0, segments[0].shape[0]), 0))
                slot, exists = own_slots(holder, workers, partials.stride) + 1 + part, part < end
            else:
                slot = own_slots(part, workers, partials.stride)
                exists = tl.load(cuts + 2 * workers + part, part < end, 0) != 0
            present = Rows(rows.in_tile, rows.token, rows.head, rows.real & exists)
            parts += (load_partial(partials, slot, present, columns, V_DIM),)
        for offset in tl.static_range(_FOLD_PARTS):
            out, lse = fold(out, lse, parts[offset][0], parts[offset][1])
    out = out * conclude(results, item.request, item.sequence, rows, lse)
    store_output(results, item.request, item.sequence, rows, columns, out, V_DIM)


@triton.jit
def _sum_row(
    partials: Partials,
    cuts: tl.tensor,
    results: Results,
    item: Item,
    row: tl.tensor,
    last: tl.tensor,
    columns: tl.tensor,
    G: tl.constexpr,
    V_DIM: tl.constexpr,
) -> None:
    worker, workers = tl.program_id(0), tl.num_programs(0)
    out = tl.zeros([1, columns.shape[0]], tl.float32)
    peak, total = tl.full([1], NO_KEY_YET, tl.float32), tl.zeros([1], tl.float32)
    for first in range(worker, last + 1, _SUM_PARTS):
        part = first + tl.arange(0, _SUM_PARTS)
        stored = part <= last
        exists = (part == worker) | (tl.load(cuts + 2 * workers + part, stored, 0) != 0)
        at = partial_rows(partials, tl.where(part == worker, worker, own_slots(part, workers, partials.stride)), row)
        # Loading before `exists` is known saves a trip to memory; a slot that holds nothing is dropped below.
        lse = tl.load(partials.lse + at, stored)
        outs = tl.load(
            partials.out + at[:, None] * V_DIM + columns[None, :], stored[:, None] & (columns < V_DIM)[None, :]
        )
        lse = tl.where(exists, lse, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(lse))
        weights, decay = tl.exp2((lse - new_peak) * LOG2_E), tl.exp2((peak - new_peak) * LOG2_E)
        out = out * decay[:, None] + tl.sum(tl.where(exists[:, None], outs, 0.0) * weights[:, None], 0)[None, :]
        peak, total = new_peak, total * decay + tl.sum(weights)
    normaliser, joint = softmax_end(peak, total, None)
    rows = tile_rows(item.tile * G.ROWS, row + tl.arange(0, 1), item.head, item.sequence, G)
    out = out * normaliser[:, None] * conclude(results, item.request, item.sequence, rows, joint)
    store_output(results, item.request, item.sequence, rows, columns, out, V_DIM)


@triton.jit
def _clear_padding(results: Results, padding: Padding, columns: tl.tensor, V_DIM: tl.constexpr) -> None:
    tokens, heads = tl.cast(reveal(padding.tokens), tl.int64), reveal(padding.heads)
    stored = reveal(padding.batch.queries.longest)
    # Tokens are interleaved among the programs, since padding tends to lie together.
    lane = tl.arange(0, _PADDING_TOKENS)
    workers = tl.num_programs(0)
    for first in range(tl.cast(tl.program_id(0), tl.int64), tokens, workers * _PADDING_TOKENS):
        token = first + lane * workers
        remaining = (token < tokens) & ~owned(padding.batch, padding.batch.queries, token)
        at = tl.min(tl.where(remaining, token, tokens))
        while at < tokens:
            for first_head in range(0, heads, _FOLD_ROWS):
                head = first_head + tl.arange(0, _FOLD_ROWS)
                row = locate(results.out, at // stored, at % stored, head)[:, None]
                mask = (head < heads)[:, None] & (columns < V_DIM)[None, :]
                tl.store(row + columns[None, :] * tl.cast(results.out.strides[3], tl.int64), 0.0, mask)
                if results.lse is not None:
                    tl.store(entry(results.lse, (at // stored, at % stored, head)), float("-inf"), head < heads)
            at = tl.min(tl.where(remaining & (token > at), token, tokens))


def launch(problem: Problem, tiling: Tiling, lists: WorkLists, operands: Operands) -> None:
    padding = Padding()
    if problem.ragged_q:
        batch = batch_record(problem, operands.lengths)
        padding = Padding(batch, lists.padded, opaque(problem.tokens), opaque(problem.heads))
    columns = next_power_of_2(problem.v_dim)
    launch_kernel(
        finish,
        (tiling.workers, min(_PROGRAMS_PER_TILE, lists.partial_lse.shape[1])),
        planned_work(problem, lists),
        lists.cuts,
        results(operands),
        padding,
        geometry(problem, tiling),
        problem.v_dim,
        columns,
        next_power_of_2(tiling.workers),
        num_warps=min(max(columns // 64, 1), 8),
        num_stages=1,
        **launch_options(tiling.chained),
    )
