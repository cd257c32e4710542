"""The Hopper kernel for small calls and short sequences, and its launcher.

A program is one warpgroup with one tile of 64 rows, and asks for its own blocks of keys ahead of time. There are no
helper warps and no work list: such a call lasts ten microseconds, and starting those takes three of them.
"""

from typing import Any, NamedTuple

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
from rapt.kernels.common.params import Call, call_record
from rapt.kernels.common.pdl import launch_options, let_next_kernel_start, wait_for_previous_kernel
from rapt.kernels.common.results import conclude, nan_if_overlong, tile_rows
from rapt.kernels.common.tile_scheduler import Job
from rapt.kernels.common.tiling import Tiling
from rapt.kernels.gluon.packed_pairs import as_operand
from rapt.kernels.gluon.pipeline import Channel, arm, buffer, expect_copies, open_inlet, open_private, wait_full
from rapt.kernels.gluon.ptx import keep_loop_rolled, pinned, scheduling_fence
from rapt.kernels.gluon.row_copy import load_strip, store_strip, strip_pointers
from rapt.kernels.gluon.smem_views import as_box
from rapt.kernels.gluon.tma import descriptor
from rapt.kernels.hopper.common.accumulator import accumulator_layout
from rapt.kernels.hopper.common.mask import clear_foreign_values, mask_scores
from rapt.kernels.hopper.common.scoring import Scoring, cap, scoring_record
from rapt.kernels.hopper.common.softmax import (
    Place,
    copied,
    end_of_rows,
    first_peak,
    no_totals,
    no_weights,
    settle,
    weigh,
    weigh_carefully,
)
from rapt.kernels.hopper.common.widths import whole_width
from rapt.kernels.hopper.whole_k.config import whole_k_grid
from rapt.kernels.hopper.whole_k.tile_scheduler import clear_padding, own_job, pinned_job
from rapt.problem.spec import Operands, Problem
from rapt.runtime.gluon_compat import thread_barrier, tma_load
from rapt.runtime.launch import launch_kernel


class Shape(NamedTuple):
    """Compile-time constants. Both head dims are padded with zeros to WIDTH."""

    DIM: Any
    V_DIM: Any
    WIDTH: Any
    LOOKAHEAD: Any  # blocks of keys that are on their way while one is multiplied
    HAS_LENGTHS: Any  # on the device
    CROWDED: Any  # tiles wait for room on an SM


class Stream(NamedTuple):
    """Step s of the loop takes block `end_block - 1 - s`."""

    k: Any
    v: Any
    steps: Any


@gluon.jit
def hopper_whole_k(
    call: Call,
    scoring: Scoring,
    batch: Batch,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    G: Geometry,
    S: Shape,
) -> None:
    DTYPE: gl.constexpr = k_source.dtype
    tile = open_private(DTYPE, G.ROWS, S.WIDTH)
    keys = arm(open_inlet(DTYPE, 1 + S.LOOKAHEAD, G.KEYS, S.WIDTH))
    values = arm(open_inlet(DTYPE, 1 + max(S.LOOKAHEAD, 1), G.KEYS, S.WIDTH))
    fence_async_shared()
    wait_for_previous_kernel(G)
    let_next_kernel_start(G)
    job, zero = own_job(call, batch, G, S), gl.to_tensor(0)
    if S.HAS_LENGTHS:
        if job.row >= job.sequence.q_len * G.GROUP:
            clear_padding(call, batch, job, G, S)
            return
    stream = Stream(keys, values, job.end_block - job.first_block)
    _fetch(stream.k, k_source, job, zero, stream.steps, G)
    load_strip(strip_pointers(call.q, job, zero, G.ROWS, G), (tile,), zero, zero, S.DIM)
    async_copy.commit_group()
    for step in range(S.LOOKAHEAD):
        keep_loop_rolled()
        _fetch(stream.v, v_source, job, step, stream.steps, G)
        _fetch(stream.k, k_source, job, step + 1, stream.steps, G)
    _fetch(stream.v, v_source, job, zero + S.LOOKAHEAD, stream.steps, G)
    clear_padding(call, batch, job, G, S)

    out, peak, totals = _attend(call, scoring, job, buffer(tile, zero), stream, k_source, v_source, G, S)

    normaliser, lse = end_of_rows(peak, totals, scoring, DTYPE)
    if S.HAS_LENGTHS:
        normaliser, lse = nan_if_overlong(job.sequence, normaliser, lse)
    ROW: gl.constexpr = gl.SliceLayout(1, out.type.layout)
    top = zero
    if S.HAS_LENGTHS or S.CROWDED:  # or the queries' addresses would be kept through the loop for this, and spill
        top, job = pinned(0), pinned_job(job)
    rows = tile_rows(job.row, top + gl.arange(0, G.ROWS, ROW), job.head, job.sequence, G)
    share = conclude(call.results, job.request, job.sequence, rows, gl.convert_layout(lse, ROW))
    buffer(tile, zero).store((out * (gl.convert_layout(normaliser, ROW)[:, None] * share)).to(DTYPE))
    thread_barrier()
    store_strip(strip_pointers(call.results.out, job, top, G.ROWS, G), tile, zero, zero, 0, S.WIDTH, S.V_DIM)


@gluon.jit
def _fetch(
    inlet: Channel, source: tma.tensor_descriptor, job: Job, step: gl.tensor, steps: gl.tensor, G: gl.constexpr
) -> None:
    """Asks for a step's block, if there is such a step."""
    if step < steps:
        tma_load(source, _corner(source, job, step, G), expect_copies((inlet,), step), as_box(inlet, step))


@gluon.jit
def _corner(source: tma.tensor_descriptor, job: Job, step: gl.tensor, G: gl.constexpr) -> gl.tuple:
    key = job.sequence.kv_start + (job.end_block - 1) * G.KEYS - step * G.KEYS
    return gl.minimum(job.request, source.shape[0] - 1), job.head, key, 0


@gluon.jit
def _attend(
    call: Call,
    scoring: Scoring,
    job: Job,
    queries: gl.shared_memory_descriptor,
    stream: Stream,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    G: gl.constexpr,
    S: gl.constexpr,
) -> gl.tuple:
    """A step's exponentials run beside the previous block's product with V. The first step's product is dropped."""
    OUT: gl.constexpr = accumulator_layout(S.WIDTH)
    SCORES: gl.constexpr = accumulator_layout(G.KEYS)
    DTYPE: gl.constexpr = queries.dtype
    out, weights = gl.zeros([G.ROWS, S.WIDTH], gl.float32, OUT), no_weights(SCORES, G.ROWS, G)
    peak, totals = gl.zeros([G.ROWS], gl.float32, gl.SliceLayout(1, SCORES)), no_totals()
    inner_first, inner_end = inner_blocks(job.row, G.ROWS, job.sequence, call.window, None, G)
    async_copy.wait_group(0)
    fence_async_shared()
    thread_barrier()
    for step in range(stream.steps):
        keep_loop_rolled()
        block = job.end_block - 1 - step
        wait_full(stream.k, step)
        unused = gl.zeros([G.ROWS, G.KEYS], gl.float32, SCORES)
        k = buffer(stream.k, step).permute((1, 0))
        pending_scores = warpgroup_mma(queries, k, unused, use_acc=False, is_async=True)
        wait_full(stream.v, step - 1, step > 0)
        operand = as_operand(weights, DTYPE, OUT)
        pending_out = warpgroup_mma(operand, buffer(stream.v, step - 1), out, use_acc=step > 1, is_async=True)
        if S.LOOKAHEAD > 0:
            _refill(stream, k_source, v_source, job, step - 1, G)

        scores = cap(warpgroup_mma_wait(1, deps=[pending_scores]), scoring)
        on_edge = (block >= inner_end) | (G.WINDOWED and block < inner_first)
        if (step == 0) | on_edge:
            if on_edge:
                # Without lengths, a sequence ends with its axis, and TMA fills in zeros past that.
                if S.HAS_LENGTHS or G.WINDOWED:
                    clear_foreign_values(stream.v, step, call, job.sequence, block * G.KEYS, G)
                scores = mask_scores(scores, call, job.sequence, job.row, block * G.KEYS, G)
            if step == 0:
                peak = first_peak(scores, scoring)
        place = Place(job, block, 0)
        if scoring.dropout.seed is None:
            weighed = weigh(scores, peak, scoring, place, DTYPE, G)
            scheduling_fence(job.end_block - step)

        out, operand = warpgroup_mma_wait(0, deps=[pending_out, operand])
        if scoring.dropout.seed is None:
            weighed = copied(weighed, block)
        if S.LOOKAHEAD == 0:
            _refill(stream, k_source, v_source, job, step, G)
        if scoring.dropout.seed is None:
            weights, out, peak, totals = settle(scores, weighed, out, peak, totals, scoring, place, DTYPE, G)
        else:
            # Its hashes leave no registers to keep the scores for a second try.
            weights, out, peak, totals = weigh_carefully(scores, out, peak, totals, scoring, place, DTYPE, G)

    last = stream.steps - 1
    wait_full(stream.v, last)
    operand = as_operand(weights, DTYPE, OUT)
    pending_out = warpgroup_mma(operand, buffer(stream.v, last), out, use_acc=last > 0, is_async=True)
    return warpgroup_mma_wait(0, deps=[pending_out, operand])[0], peak, totals


@gluon.jit
def _refill(
    stream: Stream,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    job: Job,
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
    k_barrier, v_barrier = expect_copies((stream.k,), k_step, wants_k), expect_copies((stream.v,), v_step, wants_v)
    tma_load(k_source, _corner(k_source, job, k_step, G), k_barrier, as_box(stream.k, k_step), pred=wants_k)
    tma_load(v_source, _corner(v_source, job, v_step, G), v_barrier, as_box(stream.v, v_step), pred=wants_v)


def launch(
    problem: Problem, tiling: Tiling, lookahead: int, crowded: bool, registers: int | None, operands: Operands
) -> None:
    """Crowded programs start request by request, so that those that share keys find them in L2."""
    width, (heads, entries, places) = whole_width(problem), whole_k_grid(problem)
    launch_kernel(
        hopper_whole_k,
        (heads, places, entries) if crowded else (heads, entries, places),
        call_record(problem, operands, None),
        scoring_record(problem, operands),
        batch_record(problem, operands.lengths),
        descriptor(operands.k, tiling.keys, width),
        descriptor(operands.v, tiling.keys, width),
        geometry(problem, tiling),
        constants(Shape, problem.dim, problem.v_dim, width, lookahead, problem.has_device_lengths, crowded),
        num_warps=4,
        **launch_options(tiling.chained, registers),
    )
