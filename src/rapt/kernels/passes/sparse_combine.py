"""The sparse kernels' split-KV combine: it joins the parts of split tokens, and counts their sinks."""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import constants, reveal
from rapt.kernels.common.pdl import launch_options, pdl_launch_dependents, pdl_wait
from rapt.kernels.common.results import Rows, conclude, store_output
from rapt.kernels.common.softmax import NO_KEY_YET, fma, softmax_end, softmax_step
from rapt.kernels.common.sparse_rows import SparseParams, all_tokens, head_rows, sparse_params
from rapt.kernels.common.sparse_scheduler import Shares, shares_record
from rapt.kernels.common.sparse_tiling import SparseTiling, SplitResults
from rapt.kernels.common.tile_scheduler import NONE, partial_rows
from rapt.problem.arithmetic import next_power_of_2
from rapt.problem.sparse import SparseOperands, SparseProblem
from rapt.runtime.launch import launch_kernel

# A step reads up to this many parts of a few heads at once, since each step is a trip to memory.
_PARTS = tl.constexpr(8)
_STEP_ELEMENTS = 8192
_REGISTERS = 128  # so that a processor holds its four programs at once


class SparseCombineTraits(NamedTuple):
    HEADS: tl.constexpr
    V_DIM: tl.constexpr
    COLUMNS: tl.constexpr
    WORKERS: tl.constexpr  # a bound
    PDL: tl.constexpr


@triton.jit
def sparse_combine(args: SparseParams, shares: Shares, S: SparseCombineTraits) -> None:
    pdl_wait(S)
    pdl_launch_dependents(S)
    workers, worker = reveal(shares.workers), tl.arange(0, S.WORKERS)
    left = tl.load(shares.slot_tokens + worker, worker < workers, NONE)
    continued = tl.load(shares.slot_tokens + workers + worker, worker < workers, NONE)
    # A token that is split was left unfinished by just one worker.
    leaves = (left != NONE).to(tl.int32)
    number, tokens = tl.where(left != NONE, tl.cumsum(leaves, 0) - 1, NONE), tl.sum(leaves)
    # More tokens have fewer parts each, so a step takes more of their heads, and a program still has one item.
    tiles = tl.cdiv(reveal(args.heads), S.HEADS)
    if tokens * tiles <= tl.num_programs(0):
        _combine_tokens(args, shares, tokens, (number, left, continued), 1, S)
    elif tokens * tl.cdiv(tiles, 2) <= tl.num_programs(0):
        _combine_tokens(args, shares, tokens, (number, left, continued), 2, S)
    else:
        _combine_tokens(args, shares, tokens, (number, left, continued), 4, S)


@triton.jit
def _combine_tokens(
    args: SparseParams, shares: Shares, tokens: tl.tensor, by_worker: tl.tuple, WIDER: tl.constexpr, S: tl.constexpr
) -> None:
    HEADS: tl.constexpr = S.HEADS * WIDER
    number, left, continued = by_worker
    worker, tiles = tl.arange(0, S.WORKERS), tl.cdiv(reveal(args.heads), HEADS)
    for item in range(tl.program_id(0), tokens * tiles, tl.num_programs(0)):
        chosen = number == item // tiles
        first, token = tl.max(tl.where(chosen, worker, 0)), tl.max(tl.where(chosen, left, 0))
        last = tl.max(tl.where(continued == token, worker, first))
        rows = head_rows(args, token, item % tiles * HEADS + tl.arange(0, HEADS))
        _combine(args, shares, rows, first, last, HEADS, _PARTS // WIDER, S)


@triton.jit
def _combine(
    args: SparseParams,
    shares: Shares,
    rows: Rows,
    first: tl.tensor,
    last: tl.tensor,
    HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    partials, columns = shares.partials, tl.arange(0, S.COLUMNS)
    out = tl.zeros([HEADS, S.COLUMNS], tl.float32)
    row_max, row_sum = tl.full([HEADS], NO_KEY_YET, tl.float32), tl.zeros([HEADS], tl.float32)
    for lowest in range(first, last + 1, PARTS):
        worker = lowest + tl.arange(0, PARTS)
        slot = tl.where(worker == first, worker, reveal(shares.workers) + worker)
        # A worker between the first and the last may have got no block.
        held = (tl.load(shares.slot_tokens + slot, worker <= last, NONE) == rows.token)[None, :]
        at = partial_rows(partials, slot[None, :], rows.head[:, None])
        lses = tl.load(partials.lse + at, held, float("-inf"))
        stored = held[:, :, None] & (columns < S.V_DIM)[None, None, :]
        parts = tl.load(partials.out + at[:, :, None] * S.V_DIM + columns[None, None, :], stored, 0.0)
        exponents, row_scale, row_max = softmax_step(lses, tl.max(lses, 1), row_max, None)
        weights = tl.exp2(exponents)
        out = fma(out, row_scale[:, None], tl.sum(parts * weights[:, :, None], 1))
        row_sum = fma(row_sum, row_scale, tl.sum(weights, 1))
    normaliser, lse = softmax_end(row_max, row_sum, None)
    share = conclude(args.results, 0, all_tokens(), rows, lse)
    store_output(args.results, 0, all_tokens(), rows, columns, out * normaliser[:, None] * share, S.V_DIM)


def launch(problem: SparseProblem, tiling: SparseTiling, split: SplitResults, operands: SparseOperands) -> None:
    columns = next_power_of_2(problem.v_dim)
    heads = min(_STEP_ELEMENTS // (_PARTS.value * columns), 16)
    launch_kernel(
        sparse_combine,
        (tiling.combiners,),
        sparse_params(problem, operands),
        shares_record(problem, tiling, split),
        constants(SparseCombineTraits, heads, problem.v_dim, columns, next_power_of_2(tiling.most_workers), tiling.pdl),
        num_warps=4,
        num_stages=1,
        **launch_options(tiling.pdl, None if tiling.blocking.registers is None else _REGISTERS),
    )
