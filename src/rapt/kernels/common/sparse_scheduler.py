"""The sparse kernels' tile scheduler: each worker finds its own stretch, by the rule in `sparse_tiling.py`."""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common import sparse_tiling
from rapt.kernels.common.arguments import Opaque, Pointer, constants, opaque, reveal
from rapt.kernels.common.lengths import clamped_span, span
from rapt.kernels.common.sparse_rows import Lists, page_size
from rapt.kernels.common.sparse_tiling import SparseTiling, SplitResults
from rapt.kernels.common.tile_scheduler import NONE, Partials
from rapt.problem.sparse import SparseInputs, SparseProblem

_TOKEN_COST = tl.constexpr(sparse_tiling.TOKEN_COST)
_LEAST_SHARE = tl.constexpr(sparse_tiling.LEAST_SHARE)


class SparseGeometry(NamedTuple):
    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr
    PAGE_SIZE: tl.constexpr
    PDL: tl.constexpr


def sparse_geometry(tiling: SparseTiling, inputs: SparseInputs) -> SparseGeometry:
    return constants(SparseGeometry, tiling.blocking.rows, tiling.blocking.keys, page_size(inputs), tiling.pdl)


class Shares(NamedTuple):
    workers: Opaque
    split_cost: Opaque  # 0 if the tensors below are empty
    slot_tokens: Pointer
    partials: Partials


def shares_record(problem: SparseProblem, tiling: SparseTiling, split: SplitResults) -> Shares:
    partials = Partials(split.out, split.lse, opaque(problem.heads), opaque(1))
    return Shares(opaque(tiling.workers), opaque(tiling.split_cost), split.tokens, partials)


class Stretch(NamedTuple):
    """A worker's blocks, up to but not including `end_block` of the last token. Block 0 stands for its end."""

    worker: tl.tensor
    first_token: tl.tensor
    first_block: tl.tensor
    end_token: tl.tensor  # one past the last
    end_block: tl.tensor


class Part(NamedTuple):
    """What a worker does of one token. There is at least one block, so that an empty list needs no other path."""

    start: tl.tensor  # of the whole list
    length: tl.tensor
    first_block: tl.tensor
    end_block: tl.tensor
    slot: tl.tensor  # NONE if this is the whole token
    is_cut: tl.tensor  # its offsets run past the indices


@triton.jit
def worker_and_first_head(shares: Shares, G: tl.constexpr) -> tl.tuple:
    """The tiles of one worker are neighbours in the grid, so they run together and share their rows in L2."""
    tiles = tl.num_programs(0) // reveal(shares.workers)
    return tl.program_id(0) // tiles, tl.program_id(0) % tiles * G.BLOCK_M


@triton.jit
def _place_on_line(lists: Lists, token: tl.tensor) -> tl.tensor:
    last = reveal(lists.tokens) - 1
    start, length = span(lists.spans, tl.minimum(token, last), True)
    return tl.cast(token, tl.int64) * _TOKEN_COST + start + tl.where(token > last, length, 0)


@triton.jit
def _token_at(lists: Lists, place: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """The last token that starts at or before a place. Whatever the offsets hold, it is a real one."""
    # Many probes a step, since each step is a trip to memory.
    low, high = reveal(lists.tokens) * 0, reveal(lists.tokens)
    while high - low > 1:
        step = tl.cdiv(high - low, lanes.shape[0])
        probes = low + lanes * step
        before = (probes < high) & (_place_on_line(lists, probes) <= place)
        low += (tl.maximum(tl.sum(before.to(tl.int32)), 1) - 1) * step
        high = tl.minimum(low + step, high)
    return low


@triton.jit
def _blocks(length: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.cdiv(length, G.BLOCK_N), 1)


@triton.jit
def _cut(
    lists: Lists, shares: Shares, place: tl.tensor, line: tl.tensor, lanes: tl.tensor, G: tl.constexpr
) -> tl.tuple:
    """The token and the block that are nearest to a place on the line."""
    token = _token_at(lists, place, lanes)
    _, length = span(lists.spans, token, True)
    cost = length + _TOKEN_COST
    workers, split_cost = reveal(shares.workers).to(tl.int64), reveal(shares.split_cost)
    splits = (split_cost != 0) & (cost * workers > line + tl.maximum(line // 2, split_cost * workers))
    pieces = tl.where(splits, _blocks(length, G), 1)
    inside = tl.minimum(tl.maximum(place - _place_on_line(lists, token), 0), cost)
    block = ((inside * pieces + cost // 2) // cost).to(tl.int32)
    return token + (block == pieces).to(tl.int32), tl.where(block == pieces, 0, block)


@triton.jit
def _even_cut(lists: Lists, shares: Shares, worker: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Where a worker starts if all lists have one length. Every call waits for this, so it keeps to 32 bits."""
    pieces = tl.where(reveal(shares.split_cost) != 0, _blocks(reveal(lists.spans.longest), G), 1).to(tl.uint32)
    total, workers = reveal(lists.tokens).to(tl.uint32) * pieces, reveal(shares.workers).to(tl.uint32)
    piece = total // workers * worker.to(tl.uint32) + total % workers * worker.to(tl.uint32) // workers
    return (piece // pieces).to(tl.int32), (piece % pieces).to(tl.int32)


@triton.jit
def find_stretch(lists: Lists, shares: Shares, worker: tl.tensor, lanes: tl.tensor, G: tl.constexpr) -> Stretch:
    """A worker's stretch. It also notes, in scratch, which tokens the worker's two split-KV slots will hold."""
    workers = reveal(shares.workers)
    if lists.spans.offsets is None:
        token, block = _even_cut(lists, shares, worker, G)
        end_token, end_block = _even_cut(lists, shares, worker + 1, G)
    else:
        origin = _place_on_line(lists, 0)
        line = tl.maximum(_place_on_line(lists, reveal(lists.tokens)) - origin, _LEAST_SHARE * workers)
        token, block = _cut(lists, shares, origin + worker * line // workers, line, lanes, G)
        end_token, end_block = _cut(lists, shares, origin + (worker + 1) * line // workers, line, lanes, G)
    busy = (token < end_token) | ((token == end_token) & (block < end_block))
    if reveal(shares.split_cost) != 0:
        continues = busy & (block > 0)
        leaves = busy & (end_block > 0) & ((token < end_token) | (block == 0))
        tl.store(shares.slot_tokens + worker, tl.where(leaves, end_token, NONE))
        tl.store(shares.slot_tokens + workers + worker, tl.where(continues, token, NONE))
    return Stretch(worker, token, block, tl.where(busy, end_token + (end_block > 0).to(tl.int32), token), end_block)


@triton.jit
def part_of(lists: Lists, shares: Shares, stretch: Stretch, token: tl.tensor, G: tl.constexpr) -> Part:
    start, length, is_cut = clamped_span(lists.spans, token, True)
    continues = (token == stretch.first_token) & (stretch.first_block > 0)
    leaves = (token == stretch.end_token - 1) & (stretch.end_block > 0)
    return Part(
        start,
        length,
        tl.where(continues, stretch.first_block, 0),
        tl.where(leaves, stretch.end_block, _blocks(length, G)),
        tl.where(continues, reveal(shares.workers) + stretch.worker, tl.where(leaves, stretch.worker, NONE)),
        is_cut,
    )
