"""The combine kernel's last step: each row of a member is the sum of its tail's parts and its prefix's.

Had the page table changed since it was planned, a member would have read its leader's pages. So each head compares a
share of the two tables, and gives NaN if they differ.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import MaybeNone, Pointer, Table, entry, reveal, table
from rapt.kernels.common.mask import Sequence
from rapt.kernels.common.results import Results, Rows, conclude, nan_if, store_output
from rapt.kernels.common.softmax import softmax_end
from rapt.kernels.common.tile_scheduler import MEMBER_WORDS, NONE, Work, kept_slot
from rapt.kernels.common.tiling import WorkLists
from rapt.kernels.passes.part_sums import add_parts, no_parts
from rapt.kernels.passes.prefixes.planning import Kept, kept_rows, slot_of
from rapt.problem.spec import Operands, Problem

_PARTS = tl.constexpr(8)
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
    workers, heads = tl.num_programs(0), reveal(merging.kept.kv_heads) * G.GROUP
    other = tl.arange(0, S.WORKERS)
    started, continued = [tl.load(cuts + kind * workers + other, other < workers, NONE) for kind in (3, 4)]
    for index in range(tl.program_id(1) * workers + tl.program_id(0), places * heads, workers * tl.num_programs(1)):
        place, head = index // heads, index % heads
        words = [tl.load(work.members + place * MEMBER_WORDS + word) for word in (0, 1, 2, 3, 4, 5, 6, 7)]
        token, blocks, request, leader, own_place, own_tokens, group_place, group_tokens = words
        if (blocks > 0) & (token < reveal(work.tokens)):
            tail_row, row = [(place - start) * G.GROUP + head % G.GROUP for start in (own_place, group_place)]
            tail = slot_of(merging.kept, False, own_place, own_tokens, head // G.GROUP, 0, G)
            prefix = slot_of(merging.kept, True, group_place, group_tokens, head // G.GROUP, row // G.BLOCK_M, G)
            has_moved = _tables_differ(
                merging.page_table, request, leader, blocks * G.BLOCK_N, head, heads, S.PAGE_SIZE
            )
            total = no_parts(S.COLUMNS)
            for of_prefix in tl.range(2, loop_unroll_factor=1):
                slot, in_tile = (
                    tl.where(of_prefix == 1, prefix, tail),
                    tl.where(of_prefix == 1, row % G.BLOCK_M, tail_row),
                )
                holders = tl.join(tl.where(started == slot, other, NONE), tl.where(continued == slot, other, NONE))
                first, last = tl.split(tl.max(holders, 0))
                # A whole tile counts as a part of worker 0, with its row from that one's slot on.
                in_tile += tl.where(first == NONE, kept_slot(slot), 0)
                total = add_parts(
                    total, work.partials, cuts, tl.maximum(first, 0), tl.maximum(last, 0), in_tile, _PARTS, G, S
                )
            normaliser, lse = softmax_end(total.row_max, total.row_sum, None)
            normaliser, lse = nan_if(has_moved, normaliser, lse)
            zero = tl.arange(0, 1)
            sequence, rows = Sequence(token, 1, 0, 0), Rows(zero, zero, zero + head, zero == 0)
            out = total.out * normaliser[:, None] * conclude(results, request, sequence, rows, lse)
            store_output(results, request, sequence, rows, tl.arange(0, S.COLUMNS), out, S.V_DIM)


@triton.jit
def _tables_differ(
    page_table: Table,
    request: tl.tensor,
    leader: tl.tensor,
    keys: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    pages, differ = tl.cdiv(keys, PAGE_SIZE), tl.zeros([_PAGES], tl.int32)
    share = tl.cdiv(pages, heads)
    end = tl.minimum(head * share + share, pages)
    for first in range(head * share, end, _PAGES):
        index = first + tl.arange(0, _PAGES)
        mine, theirs = [tl.load(entry(page_table, (row, index)), index < end, 0) for row in (request, leader)]
        differ |= mine != theirs
    return tl.max(differ) != 0
