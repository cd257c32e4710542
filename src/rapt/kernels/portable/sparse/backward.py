"""The sparse backward kernel. A program takes a tile of one token's heads, and adds to the rows that it lists."""

import triton
import triton.language as tl

from rapt.kernels.common.arguments import locate, reveal
from rapt.kernels.common.lengths import span
from rapt.kernels.common.pdl import launch_options
from rapt.kernels.common.results import Rows
from rapt.kernels.common.softmax import LOG2_E, fma
from rapt.kernels.common.sparse_gradients import (
    Derivatives,
    derivatives_record,
    exact_delta,
    keep_statistics,
    load_lse,
    output_products,
)
from rapt.kernels.common.sparse_rows import SparseParams, head_rows, listed, page_size, sparse_params
from rapt.kernels.common.sparse_tiling import SparseSums, head_tiles
from rapt.kernels.common.stats import Stats
from rapt.kernels.common.tiling import BlockConfig
from rapt.kernels.passes import sparse_sums
from rapt.kernels.passes.sparse_sums import Sums
from rapt.kernels.portable.blocks import Block, Width, accumulate, load_block, store_sums, zero_sums
from rapt.kernels.portable.scores import Scoring
from rapt.kernels.portable.sparse.arguments import head_products, score_rows, sparse_scoring, sparse_widths
from rapt.kernels.portable.sparse.sums import add_rows, bound_rows
from rapt.problem.sparse import SparseOperands, SparseProblem
from rapt.runtime.launch import launch_kernel

_DELTA_COLUMNS = tl.constexpr(64)


@triton.jit
def sparse_backward(
    args: SparseParams,
    d: Derivatives,
    sums: Sums,
    stats: Stats,
    scoring: Scoring,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    K: Width,
    V: Width,
    ONLY_BOUNDS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(reveal(args.heads), BLOCK_M)
    token = tl.program_id(0) // tiles
    rows = head_rows(args, token, tl.program_id(0) % tiles * BLOCK_M + tl.arange(0, BLOCK_M))
    lse, delta = _statistics(args, d, stats, rows, V)
    q = load_block(args.q, locate(args.q, 0, token, rows.head), rows.real, K)
    d_out = load_block(d.out, locate(d.out, 0, token, rows.head), rows.real, V)
    start, length = span(args.lists.spans, token, True)
    d_q = zero_sums(BLOCK_M, K)
    for first in range(0, length, BLOCK_N):
        index = listed(args.lists, token, start, length, first, tl.arange(0, BLOCK_N))
        kv, scores, slope = score_rows(args, scoring, q, index, PAGE_SIZE, K)
        if scoring.unit is None:
            exponents = (scores - lse[:, None]) * LOG2_E
        else:
            exponents = fma(scores, tl.cast(scoring.unit.exact, tl.float32), lse[:, None] * -LOG2_E)
        # The rounding error of a huge LSE could overflow the weight.
        p = tl.exp2(tl.minimum(exponents, 0.0))
        d_p = head_products(d_out, kv, V)  # dP = dO V^T
        if length <= BLOCK_N:
            delta = exact_delta(d, rows, lse == float("inf"), p, d_p)
        d_scores = p * (d_p - delta[:, None]) * slope
        d_scores = tl.where(kv.wanted[None, :], d_scores, 0.0)
        d_kv = _row_gradients(d_scores, p, q, d_out, scoring.scale, K, V)
        if ONLY_BOUNDS:
            bound_rows(sums, index, kv.wanted, d_kv)
        else:
            add_rows(sums, index, kv.wanted, d_kv, K)
            d_q = accumulate(d_q, d_scores, kv, K)  # dQ += dS K
    if not ONLY_BOUNDS:
        store_sums(d.q, locate(d.q, 0, token, rows.head), rows.real, d_q, scoring.scale, K)


@triton.jit
def _statistics(args: SparseParams, d: Derivatives, stats: Stats, rows: Rows, V: tl.constexpr) -> tl.tuple:
    out = args.results.out
    products = tl.zeros(rows.head.shape, tl.float32)
    for first in range(0, V.DIM, _DELTA_COLUMNS):
        columns = (first + tl.arange(0, _DELTA_COLUMNS).to(tl.int64))[None, :]
        values = tl.load(locate(out, 0, rows.token, rows.head)[:, None] + columns * out.strides[3], columns < V.DIM, 0)
        slopes = tl.load(locate(d.out, 0, rows.token, rows.head)[:, None] + columns, columns < V.DIM, 0)
        products += tl.sum(output_products(values, slopes), 1)
    return keep_statistics(d, stats, rows, load_lse(args, rows), products)


@triton.jit
def _row_gradients(
    d_scores: tl.tensor, p: tl.tensor, q: Block, d_out: Block, scale: tl.tensor, K: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """A row's gradient as a key, plus that as a value."""
    as_key = [chunk * scale for chunk in accumulate(zero_sums(d_scores.shape[1], K), d_scores.T, q, K)]  # dK = dS^T Q
    both = accumulate(as_key if V.REST == K.REST else (as_key[0],), p.T, d_out, V)  # dV = P^T dO
    if len(both) < len(as_key):
        both += (as_key[1],)
    return both


def launch(problem: SparseProblem, blocking: BlockConfig, scratch: SparseSums, operands: SparseOperands) -> None:
    def launch_pass(sums: Sums, stats: Stats, only_bounds: bool) -> None:
        launch_kernel(
            sparse_backward,
            (problem.tokens * head_tiles(problem, blocking), blocking.slices),
            sparse_params(problem, operands),
            derivatives_record(operands),
            sums,
            stats,
            sparse_scoring(problem),
            blocking.rows,
            blocking.keys,
            page_size(operands.inputs),
            *sparse_widths(problem, blocking),
            only_bounds,
            num_warps=blocking.warps,
            num_stages=blocking.stages,
            **launch_options(False, blocking.registers),
        )

    sparse_sums.launch(launch_pass, problem, scratch, operands)
