"""The Hopper kernel for small calls and short sequences, and its launcher.

A program is one warpgroup with one tile of 64 rows, and asks for its own blocks of keys ahead of time. There are no
producer warps and no work list: such a call lasts ten microseconds, and starting those takes three of them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from rapt.kernels.common.arguments import Geometry, constants, geometry
from rapt.kernels.common.lengths import Batch, batch_record
from rapt.kernels.common.mask import inner_blocks
from rapt.kernels.common.params import FwdParams, fwd_params
from rapt.kernels.common.pdl import launch_options, pdl_launch_dependents
from rapt.kernels.common.results import conclude, nan_if_overlong, tile_rows
from rapt.kernels.common.tile_scheduler import LongRequests, WorkTile
from rapt.kernels.common.tiling import Tiling
from rapt.kernels.gluon.packed_pairs import as_operand
from rapt.kernels.gluon.pipeline import (
    Pipeline,
    buffer,
    consumer_wait,
    init_barriers,
    make_load_pipeline,
    make_private_buffer,
    producer_expect_tx,
)
from rapt.kernels.gluon.ptx import keep_loop_rolled, pinned, scheduling_fence
from rapt.kernels.gluon.row_copy import load_strip, store_strip, strip_pointers
from rapt.kernels.gluon.smem_views import as_box
from rapt.kernels.gluon.tma import descriptor
from rapt.kernels.hopper.common import softmax
from rapt.kernels.hopper.common.accumulator import accumulator_layout
from rapt.kernels.hopper.common.long_requests import WHOLE_K, is_long, outlast_the_other, wait_if_first
from rapt.kernels.hopper.common.mask import clear_foreign_values, mask_scores
from rapt.kernels.hopper.common.scoring import Scoring, cap, scoring_record
from rapt.kernels.hopper.common.softmax import Place
from rapt.kernels.hopper.common.widths import whole_width
from rapt.kernels.hopper.whole_k.config import Tuning, whole_k_grid
from rapt.kernels.hopper.whole_k.tile_scheduler import clear_padding, own_work_tile
from rapt.problem.spec import Operands, Problem
from rapt.runtime.gluon_compat import thread_barrier, tma_load
from rapt.runtime.launch import launch_kernel


class WholeKTraits(NamedTuple):
    """The kernel's compile-time constants. Both head dims are padded with zeros to WIDTH."""

    DIM: gl.constexpr
    V_DIM: gl.constexpr
    WIDTH: gl.constexpr
    LOOKAHEAD: gl.constexpr  # blocks of keys that are on their way while one is multiplied
    HAS_LENGTHS: gl.constexpr  # on the device
    CROWDED: gl.constexpr  # tiles wait for room on an SM


class Stream(NamedTuple):
    """The K and V pipelines. Step s of the mainloop takes block `end_block - 1 - s`."""

    k: Pipeline
    v: Pipeline
    steps: gl.tensor


@gluon.jit
def hopper_whole_k(
    args: FwdParams,
    scoring: Scoring,
    batch: Batch,
    long: LongRequests | None,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    G: Geometry,
    S: WholeKTraits,
) -> None:
    DTYPE: gl.constexpr = k_source.dtype
    q_buffer = make_private_buffer(DTYPE, G.BLOCK_M, S.WIDTH)
    keys = init_barriers(make_load_pipeline(DTYPE, 1 + S.LOOKAHEAD, G.BLOCK_N, S.WIDTH))
    values = init_barriers(make_load_pipeline(DTYPE, 1 + max(S.LOOKAHEAD, 1), G.BLOCK_N, S.WIDTH))
    fence_async_shared()
    wait_if_first(long, WHOLE_K, G)
    pdl_launch_dependents(G)
    tile, zero = own_work_tile(args, batch, G, S), gl.to_tensor(0)
    if S.HAS_LENGTHS:
        is_vacant = tile.row >= tile.sequence.q_len * G.GROUP
        if long is not None:
            is_vacant |= is_long(tile.sequence, long, args.window)
        if is_vacant:
            clear_padding(args, batch, tile, G, S)
            outlast_the_other(long, G)
            return
    stream = Stream(keys, values, tile.end_block - tile.first_block)
    _fetch(stream.k, k_source, tile, zero, stream.steps, G)
    load_strip(strip_pointers(args.q, tile, zero, G.BLOCK_M, G), (q_buffer,), zero, zero, S.DIM)
    async_copy.commit_group()
    for step in range(S.LOOKAHEAD):
        keep_loop_rolled()
        _fetch(stream.v, v_source, tile, step, stream.steps, G)
        _fetch(stream.k, k_source, tile, step + 1, stream.steps, G)
    _fetch(stream.v, v_source, tile, zero + S.LOOKAHEAD, stream.steps, G)
    clear_padding(args, batch, tile, G, S)

    out, row_max, row_sum = _mainloop(args, scoring, tile, buffer(q_buffer, zero), stream, k_source, v_source, G, S)

    normaliser, lse = softmax.finalize(row_max, row_sum, scoring, DTYPE)
    if S.HAS_LENGTHS:
        normaliser, lse = nan_if_overlong(tile.sequence, normaliser, lse)
    ROW: gl.constexpr = gl.SliceLayout(1, out.type.layout)
    top = zero
    if S.HAS_LENGTHS or S.CROWDED:  # or the queries' addresses would be kept through the loop for this, and spill
        top, tile = pinned(0), WorkTile(pinned(tile.request), pinned(tile.head), pinned(tile.row), *tile[3:])
    rows = tile_rows(tile.row, top + gl.arange(0, G.BLOCK_M, ROW), tile.head, tile.sequence, G)
    share = conclude(args.results, tile.request, tile.sequence, rows, gl.convert_layout(lse, ROW))
    buffer(q_buffer, zero).store((out * (gl.convert_layout(normaliser, ROW)[:, None] * share)).to(DTYPE))
    thread_barrier()
    store_strip(strip_pointers(args.results.out, tile, top, G.BLOCK_M, G), q_buffer, zero, zero, 0, S.WIDTH, S.V_DIM)
    outlast_the_other(long, G)


@gluon.jit
def _fetch(
    pipeline: Pipeline,
    source: tma.tensor_descriptor,
    tile: WorkTile,
    step: gl.tensor,
    steps: gl.tensor,
    G: gl.constexpr,
) -> None:
    """Asks for a step's block, if there is such a step."""
    if step < steps:
        tma_load(source, _corner(source, tile, step, G), producer_expect_tx((pipeline,), step), as_box(pipeline, step))


@gluon.jit
def _corner(source: tma.tensor_descriptor, tile: WorkTile, step: gl.tensor, G: gl.constexpr) -> gl.tuple:
    key = tile.sequence.kv_start + (tile.end_block - 1) * G.BLOCK_N - step * G.BLOCK_N
    return gl.minimum(tile.request, source.shape[0] - 1), tile.head, key, 0


@gluon.jit
def _mainloop(
    args: FwdParams,
    scoring: Scoring,
    tile: WorkTile,
    queries: gl.shared_memory_descriptor,
    stream: Stream,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    G: gl.constexpr,
    S: gl.constexpr,
) -> gl.tuple:
    """The mainloop. A step's exponentials run beside the previous block's P V, which the first step drops."""
    OUT: gl.constexpr = accumulator_layout(S.WIDTH)
    SCORES: gl.constexpr = accumulator_layout(G.BLOCK_N)
    DTYPE: gl.constexpr = queries.dtype
    out, p = gl.zeros([G.BLOCK_M, S.WIDTH], gl.float32, OUT), softmax.zero_p(SCORES, G.BLOCK_M, G)
    row_max, row_sum = gl.zeros([G.BLOCK_M], gl.float32, gl.SliceLayout(1, SCORES)), softmax.zero_row_sum()
    inner_first, inner_end = inner_blocks(tile.row, G.BLOCK_M, tile.sequence, args.window, None, G)
    async_copy.wait_group(0)
    fence_async_shared()
    thread_barrier()
    for step in range(stream.steps):
        keep_loop_rolled()
        block = tile.end_block - 1 - step
        consumer_wait(stream.k, step)
        unused = gl.zeros([G.BLOCK_M, G.BLOCK_N], gl.float32, SCORES)
        k = buffer(stream.k, step).permute((1, 0))
        pending_scores = warpgroup_mma(queries, k, unused, use_acc=False, is_async=True)  # S = Q K^T
        consumer_wait(stream.v, step - 1, step > 0)
        operand = as_operand(p, DTYPE, OUT)
        # O += P V
        pending_out = warpgroup_mma(operand, buffer(stream.v, step - 1), out, use_acc=step > 1, is_async=True)
        if S.LOOKAHEAD > 0:
            _refill(stream, k_source, v_source, tile, step - 1, G)

        scores = cap(warpgroup_mma_wait(1, deps=[pending_scores]), scoring)
        on_edge = (block >= inner_end) | (G.WINDOWED and block < inner_first)
        if (step == 0) | on_edge:
            if on_edge:
                # Without lengths, a sequence ends with its axis, and TMA fills in zeros past that.
                if S.HAS_LENGTHS or G.WINDOWED:
                    clear_foreign_values(stream.v, step, args, tile.sequence, (block * G.BLOCK_N,), G)
                scores = mask_scores(scores, args, tile.sequence, tile.row, (block * G.BLOCK_N,), G)
            if step == 0:
                row_max = softmax.first_row_max(scores, scoring)
        place = Place(tile, (block * G.BLOCK_N,), 0)
        if scoring.dropout.seed is None:
            block_p = softmax.compute_p(scores, row_max, scoring, place, DTYPE, G)
            scheduling_fence(tile.end_block - step)

        out, operand = warpgroup_mma_wait(0, deps=[pending_out, operand])
        if scoring.dropout.seed is None:
            block_p = softmax.copied(block_p, block)
        if S.LOOKAHEAD == 0:
            _refill(stream, k_source, v_source, tile, step, G)
        if scoring.dropout.seed is None:
            p, out, row_max, row_sum = softmax.rescale_if_needed(
                scores, block_p, out, row_max, row_sum, scoring, place, DTYPE, G
            )
        else:
            # Its hashes leave no registers to keep the scores for a second try.
            p, out, row_max, row_sum = softmax.rescale_and_compute_p(
                scores, out, row_max, row_sum, scoring, place, DTYPE, G
            )

    last = stream.steps - 1
    consumer_wait(stream.v, last)
    operand = as_operand(p, DTYPE, OUT)
    pending_out = warpgroup_mma(operand, buffer(stream.v, last), out, use_acc=last > 0, is_async=True)  # O += P V
    return warpgroup_mma_wait(0, deps=[pending_out, operand])[0], row_max, row_sum


@gluon.jit
def _refill(
    stream: Stream,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    tile: WorkTile,
    done: gl.tensor,
    G: gl.constexpr,
) -> None:
    """The buffers that step `done` has read: its keys', and the values' of the step before.

    Triton puts a barrier between announcing a copy and starting it. With no branch around either, two copies share one.
    """
    k_step, v_step = done + stream.k.buffers.shape[0], done - 1 + stream.v.buffers.shape[0]
    wants_k = (done >= 0) & (k_step < stream.steps)
    wants_v = (v_step >= stream.k.buffers.shape[0]) & (v_step < stream.steps)
    thread_barrier()
    k_barrier, v_barrier = (
        producer_expect_tx((stream.k,), k_step, wants_k),
        producer_expect_tx((stream.v,), v_step, wants_v),
    )
    tma_load(k_source, _corner(k_source, tile, k_step, G), k_barrier, as_box(stream.k, k_step), pred=wants_k)
    tma_load(v_source, _corner(v_source, tile, v_step, G), v_barrier, as_box(stream.v, v_step), pred=wants_v)


def launch(problem: Problem, tiling: Tiling, tuning: Tuning, operands: Operands, long: LongRequests | None) -> None:
    """Runs the kernel. Crowded programs start request by request, so that those that share keys find them in L2."""
    lookahead, crowded, registers = tuning
    width, (heads, entries, places) = whole_width(problem), whole_k_grid(problem)
    launch_kernel(
        hopper_whole_k,
        (heads, places, entries) if crowded else (heads, entries, places),
        fwd_params(problem, operands, None),
        scoring_record(problem, operands),
        batch_record(problem, operands.lengths),
        long,
        descriptor(operands.k, tiling.keys, width),
        descriptor(operands.v, tiling.keys, width),
        geometry(problem, tiling),
        constants(WholeKTraits, problem.dim, problem.v_dim, width, lookahead, problem.has_device_lengths, crowded),
        num_warps=4,
        **launch_options(tiling.pdl, registers),
    )
