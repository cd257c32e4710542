"""The combine kernel's last step: each row of a member is the sum of its tail's parts and its prefix's.

Had the page table changed since it was planned, a member would have read its leader's pages. So each run of heads
compares a share of the two tables, and gives NaN if they differ.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import MaybeNone, Pointer, Table, entry, reveal, table
from rapt.kernels.common.mask import Sequence
from rapt.kernels.common.pdl import pdl_wait
from rapt.kernels.common.results import Results, Rows, conclude, load_partial, nan_if, store_output
from rapt.kernels.common.softmax import combine_pair
from rapt.kernels.common.tile_scheduler import MEMBER_WORDS, NONE, Partials, Work
from rapt.kernels.common.tiling import WorkLists
from rapt.kernels.passes.prefixes.planning import Kept, kept_rows, slot_of
from rapt.problem.spec import Operands, Problem

_PARTS = tl.constexpr(2)
_PAGES = tl.constexpr(512)


class Merging(NamedTuple):
    used: Pointer
    kept: Kept
    page_table: Table | MaybeNone


def merging_record(problem: Problem, lists: WorkLists, operands: Operands) -> Merging | MaybeNone:
    prefixes = lists.prefixes
    return None if prefixes is None else Merging(prefixes.used, kept_rows(problem, lists), table(operands.page_table))


@triton.jit
def merge_members(
    work: Work, cuts: tl.tensor, results: Results, merging: Merging, places: tl.tensor, G: tl.constexpr, S: tl.constexpr
) -> None:
    """A program takes a *run* of one token's heads, which share a KV head."""
    RUNS: tl.constexpr = (G.GROUP + S.ORDERED_ROWS - 1) // S.ORDERED_ROWS
    workers, runs, columns = tl.num_programs(0), reveal(merging.kept.kv_heads) * RUNS, tl.arange(0, S.COLUMNS)
    for index in range(tl.program_id(1) * workers + tl.program_id(0), places * runs, workers * tl.num_programs(1)):
        place, run = index // runs, index % runs
        words = [tl.load(work.members + place * MEMBER_WORDS + word) for word in (0, 1, 2, 3, 4, 5, 6, 7)]
        token, blocks, request, leader, own_place, own_tokens, group_place, group_tokens = words
        if (blocks > 0) & (token < reveal(work.tokens)):
            has_moved = _tables_differ(merging.page_table, request, leader, blocks * G.BLOCK_N, run, runs, S.PAGE_SIZE)
            kv_head, first_head = run // RUNS, run % RUNS * S.ORDERED_ROWS
            head, row = first_head + tl.arange(0, S.ORDERED_ROWS), (place - group_place) * G.GROUP
            out = tl.zeros([S.ORDERED_ROWS, S.COLUMNS], tl.float32)
            lse = tl.full([S.ORDERED_ROWS], float("-inf"), tl.float32)
            # The tail's tile, and then the prefix's, of which a token may lie in two.
            for number in range(row // G.BLOCK_M - 1, (row + G.GROUP - 1) // G.BLOCK_M + 1):
                of_group = number >= row // G.BLOCK_M
                start, tokens = tl.where(of_group, group_place, own_place), tl.where(of_group, group_tokens, own_tokens)
                tile = tl.where(of_group, number, 0)
                in_tile = (place - start) * G.GROUP - tile * G.BLOCK_M + head
                rows = Rows(in_tile, head, head, (head < G.GROUP) & (in_tile >= 0) & (in_tile < G.BLOCK_M))
                slot = slot_of(merging.kept, of_group, start, tokens, kv_head, tile, G)
                out, lse = _add_tile(out, lse, work.partials, cuts, slot, rows, G, S)
            gain, lse = nan_if(has_moved, 1.0, lse)
            sequence, own = (
                Sequence(token, 1, 0, 0),
                Rows(head, head * 0, kv_head * G.GROUP + tl.minimum(head, G.GROUP - 1), head < G.GROUP),
            )
            out = out * gain * conclude(results, request, sequence, own, lse)
            store_output(results, request, sequence, own, columns, out, S.V_DIM)


@triton.jit
def _add_tile(
    out: tl.tensor,
    lse: tl.tensor,
    partials: Partials,
    cuts: tl.tensor,
    slot: tl.tensor,
    rows: Rows,
    G: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Adds the result that is kept in a slot; or if that tile was split, its parts."""
    workers, other, columns = tl.num_programs(0), tl.arange(0, S.WORKERS), tl.arange(0, S.COLUMNS)
    holders = [tl.load(cuts + kind * workers + other, other < workers, NONE) == slot for kind in (3, 4)]
    first, last = tl.split(tl.max(tl.join(tl.where(holders[0], other, NONE), tl.where(holders[1], other, NONE)), 0))
    pdl_wait(G)
    for batch in range(first, last + 1, _PARTS):
        parts: tl.tuple = ()
        for offset in tl.static_range(_PARTS):
            part = batch + offset
            own = tl.where(part == first, tl.where(first == NONE, slot, first), workers + part)
            # A worker between the first and the last may have got no block.
            exists = (part == first) | (tl.load(cuts + 2 * workers + part, part <= last, 0) != 0)
            present = Rows(rows.in_tile, rows.token, rows.head, rows.real & exists)
            parts += (load_partial(partials, own, present, columns, S.V_DIM),)
        for offset in tl.static_range(_PARTS):
            out, lse = combine_pair(out, lse, parts[offset][0], parts[offset][1])
    return out, lse


@triton.jit
def _tables_differ(
    page_table: Table,
    request: tl.tensor,
    leader: tl.tensor,
    keys: tl.tensor,
    run: tl.tensor,
    runs: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    pages, differ = tl.cdiv(keys, PAGE_SIZE), tl.zeros([_PAGES], tl.int32)
    share = tl.cdiv(pages, runs)
    end = tl.minimum(run * share + share, pages)
    for first in range(run * share, end, _PAGES):
        index = first + tl.arange(0, _PAGES)
        mine, theirs = [tl.load(entry(page_table, (row, index)), index < end, 0) for row in (request, leader)]
        differ |= mine != theirs
    return tl.max(differ) != 0
