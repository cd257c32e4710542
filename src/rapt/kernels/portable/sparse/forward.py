"""The portable sparse forward kernel. A program takes a tile of heads through one worker's stretch of tokens."""

import triton
import triton.language as tl

from rapt.kernels.common.arguments import entry, locate
from rapt.kernels.common.pdl import launch_options, pdl_launch_dependents, pdl_wait
from rapt.kernels.common.results import conclude, nan_if, store_output, store_partial, store_partial_lse
from rapt.kernels.common.softmax import NO_KEY_YET, fma, softmax_end, softmax_step
from rapt.kernels.common.sparse_rows import SparseParams, all_tokens, head_rows, listed, sparse_params
from rapt.kernels.common.sparse_scheduler import (
    Part,
    Shares,
    SparseGeometry,
    find_stretch,
    part_of,
    shares_record,
    sparse_geometry,
    worker_and_first_head,
)
from rapt.kernels.common.sparse_tiling import SparseTiling, SplitResults, head_tiles
from rapt.kernels.common.tile_scheduler import NONE
from rapt.kernels.portable.blocks import Width, accumulate, held_columns, load_block, zero_sums
from rapt.kernels.portable.scores import Scoring
from rapt.kernels.portable.sparse.arguments import score_rows, sparse_scoring, sparse_widths
from rapt.problem.sparse import SparseOperands, SparseProblem
from rapt.runtime.launch import launch_kernel

_PROBES = tl.constexpr(128)
_MOST_THREADS = tl.constexpr(256)


@triton.jit
def sparse_forward(args: SparseParams, shares: Shares, scoring: Scoring, G: SparseGeometry, K: Width, V: Width) -> None:
    pdl_wait(G)
    pdl_launch_dependents(G)
    worker, first_head = worker_and_first_head(shares, G)
    stretch = find_stretch(args.lists, shares, worker, tl.arange(0, _PROBES), G)
    for token in range(stretch.first_token, stretch.end_token):
        _attend(args, shares, scoring, token, first_head, part_of(args.lists, shares, stretch, token, G), G, K, V)


@triton.jit
def _attend(
    args: SparseParams,
    shares: Shares,
    scoring: Scoring,
    token: tl.tensor,
    first_head: tl.tensor,
    part: Part,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    rows = head_rows(args, token, first_head + tl.arange(0, G.BLOCK_M))
    q = load_block(args.q, locate(args.q, 0, token, rows.head), rows.real, K)
    out = zero_sums(G.BLOCK_M, V)
    row_max, row_sum = tl.full([G.BLOCK_M], NO_KEY_YET, tl.float32), tl.zeros([G.BLOCK_M], tl.float32)
    largest = tl.full([G.BLOCK_M], float("-inf"), tl.float32)
    # Triton repeats a load of fewer entries than threads in every thread that needs them, which nearly doubles this
    # loop's instructions. So each entry is loaded several times over, and one block ahead.
    places = tl.arange(0, G.BLOCK_N)[:, None] + tl.zeros([1, _MOST_THREADS // G.BLOCK_N], tl.int32)
    ahead = listed(args.lists, token, part.start, part.length, part.first_block * G.BLOCK_N, places)
    for block in range(part.first_block, part.end_block):
        index = tl.max(ahead, 1)
        ahead = listed(args.lists, token, part.start, part.length, (block + 1) * G.BLOCK_N, places)
        kv, scores, _ = score_rows(args, scoring, q, index, G.PAGE_SIZE, K)
        block_max = tl.max(scores, 1)
        if args.key_stats is not None:
            largest = tl.maximum(largest, block_max)
        exponents, row_scale, row_max = softmax_step(scores, block_max, row_max, scoring.unit)
        p = tl.exp2(exponents)
        out = accumulate([sums * row_scale[:, None] for sums in out], p, kv, V)  # O += P V
        row_sum = fma(row_sum, row_scale, tl.sum(p, 1))

    normaliser, lse = softmax_end(row_max, row_sum, scoring.unit)
    if args.lists.spans.offsets is not None:
        normaliser, lse = nan_if(part.is_cut, normaliser, lse)
    if args.key_stats is not None:
        if scoring.unit is not None:
            largest *= scoring.scale
        tl.store(entry(args.key_stats, (0, token, rows.head)), largest, rows.real)
        tl.store(entry(args.key_stats, (1, token, rows.head)), lse, rows.real)
    out, columns = [sums * normaliser[:, None] for sums in out], held_columns(V)
    if part.slot == NONE:
        share = conclude(args.results, 0, all_tokens(), rows, lse)
        for chunk in tl.static_range(len(out)):
            store_output(args.results, 0, all_tokens(), rows, columns[chunk], out[chunk] * share, V.DIM)
    else:
        for chunk in tl.static_range(len(out)):
            store_partial(shares.partials, part.slot, rows, columns[chunk], out[chunk], V.DIM)
        store_partial_lse(shares.partials, part.slot, rows, lse)


def launch(problem: SparseProblem, tiling: SparseTiling, split: SplitResults, operands: SparseOperands) -> None:
    blocking = tiling.blocking
    launch_kernel(
        sparse_forward,
        (tiling.workers * head_tiles(problem, blocking), blocking.slices),
        sparse_params(problem, operands, tiling.converts_fp8),
        shares_record(problem, tiling, split),
        sparse_scoring(problem),
        sparse_geometry(tiling, operands.inputs),
        *sparse_widths(problem, blocking),
        num_warps=blocking.warps,
        num_stages=blocking.stages,
        **launch_options(tiling.pdl, blocking.registers),
    )
