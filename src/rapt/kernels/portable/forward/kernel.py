"""The portable forward kernel and its launcher: every option, in every addressing mode."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import (
    Geometry,
    View,
    constants,
    entry,
    geometry,
    locate,
    opaque,
    reveal,
    table,
    view,
)
from rapt.kernels.common.mask import Sequence, end_key, first_key, inner_blocks, token_span
from rapt.kernels.common.numbers import widen
from rapt.kernels.common.params import Call, call_record
from rapt.kernels.common.pdl import launch_options, let_next_kernel_start, wait_for_previous_kernel
from rapt.kernels.common.results import (
    Rows,
    conclude,
    fold_after,
    nan_if_overlong,
    store_output,
    store_partial,
    store_partial_lse,
    tile_rows,
)
from rapt.kernels.common.softmax import NO_KEY_YET, fma, softmax_end, softmax_step
from rapt.kernels.common.tile_scheduler import NONE, Job, Work, first_cursor, job_at
from rapt.kernels.common.tiling import Tiling, head_chunks
from rapt.kernels.portable.forward.config import Tuning
from rapt.kernels.portable.scores import Pairs, Scoring, head_scale, logits, operand_dtype, scoring_record, survivors
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel


class Shape(NamedTuple):
    """Compile-time constants. A head dim is covered by one or two power-of-two chunks: 576 is 512 and 64."""

    DIM: Any
    V_DIM: Any
    K_CHUNK: Any
    K_REST: Any  # 0 if the first chunk is enough
    V_CHUNK: Any
    V_REST: Any
    V_IS_K: Any  # V is K's first chunk, and is not loaded again
    PAGE_SIZE: Any
    OPERAND: Any  # the dtype that products are taken in, by name: Triton's compile hooks need plain values
    ONE_LOOP: Any  # mask every block, so that short lists of blocks fill one software pipeline only
    HOLD_OFFSETS: Any  # a block's row offsets are the same in every block, and are multiplied out once


class Cache(NamedTuple):
    k: Any
    v: Any
    pages: Any  # opaque
    k_scale: Any
    v_scale: Any


class State(NamedTuple):
    out: Any  # a tensor for each chunk
    peak: Any
    total: Any


@triton.jit
def portable_forward(call: Call, cache: Cache, scoring: Scoring, G: Geometry, S: Shape) -> None:
    wait_for_previous_kernel(G)
    let_next_kernel_start(G)
    cursor = first_cursor(call.work)
    if call.work.items is None:
        _attend(call, cache, scoring, job_at(call.work, cursor, call.window, G), G, S)
    else:
        while cursor.index != NONE:
            job = job_at(call.work, cursor, call.window, G)
            _attend(call, cache, scoring, job, G, S)
            cursor = job.next


@triton.jit
def _attend(call: Call, cache: Cache, scoring: Scoring, job: Job, G: tl.constexpr, S: tl.constexpr) -> None:
    if call.page_table is not None:
        job = _without_keys_if(reveal(cache.pages) == 0, job)
    rows = tile_rows(job.row, tl.arange(0, G.ROWS), job.head, job.sequence, G)
    q, scale = _load_queries(call, job, rows, S)
    scale = scale * (scoring.scale * head_scale(cache.k_scale, job.head))
    out = [tl.zeros([G.ROWS, columns.shape[0]], tl.float32) for columns in _chunks(S.V_CHUNK, S.V_REST)]
    state = State(out, tl.full([G.ROWS], NO_KEY_YET, tl.float32), tl.zeros([G.ROWS], tl.float32))
    inner_first, inner_end = job.end_block, job.end_block
    if not S.ONE_LOOP:
        inner_first, inner_end = inner_blocks(job.row, G.ROWS, job.sequence, call.window, call.tree, G)
        inner_first = tl.minimum(tl.maximum(inner_first, job.first_block), job.end_block)
        inner_end = tl.minimum(tl.maximum(inner_end, inner_first), job.end_block)
        for block in range(inner_first, inner_end):
            state = _visit(state, q, scale, call, cache, scoring, job, rows, block, False, G, S)
    for edge in range(job.first_block, job.end_block - (inner_end - inner_first)):
        block = edge if S.ONE_LOOP else tl.where(edge < inner_first, edge, edge + (inner_end - inner_first))
        state = _visit(state, q, scale, call, cache, scoring, job, rows, block, True, G, S)
    _store(state, call, cache, scoring, job, rows, G, S)


@triton.jit
def _without_keys_if(condition: tl.tensor, job: Job) -> Job:
    """A pool of no pages has none that a bad page number could be clamped to."""
    old = job.sequence
    sequence = Sequence(
        old.q_start, old.q_len, old.kv_start, tl.where(condition, tl.minimum(old.kv_len, 0), old.kv_len)
    )
    return Job(job.request, job.head, job.row, job.first_block, job.end_block, sequence, job.source, job.slot, job.next)


@triton.jit
def _chunks(CHUNK: tl.constexpr, REST: tl.constexpr) -> tl.tuple:
    columns: tl.tuple = (tl.arange(0, CHUNK),)
    if REST > 0:
        columns = (columns[0], tl.arange(0, REST) + CHUNK)
    return columns


@triton.jit
def _load_rows(
    tensor: View,
    starts: tl.tensor,
    wanted: tl.tensor | None,
    CHUNK: tl.constexpr,
    REST: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tuple:
    loaded: tl.tuple = ()
    chunks = _chunks(CHUNK, REST)
    for chunk in tl.static_range(len(chunks)):
        columns = chunks[chunk][None, :]
        pointers = starts[:, None] + columns * tl.cast(tensor.strides[3], tl.int64)
        if wanted is not None:
            values = tl.load(pointers, wanted[:, None] & (columns < DIM), 0.0)
        elif CHUNK + REST > DIM:
            values = tl.load(pointers, columns < DIM, 0.0)
        else:
            values = tl.load(pointers)
        loaded += (values,)
    return loaded


@triton.jit
def _load_queries(call: Call, job: Job, rows: Rows, S: tl.constexpr) -> tl.tuple:
    """The queries' chunks, and a factor that their products need."""
    starts = locate(call.q, job.request, job.sequence.q_start + rows.token, rows.head)
    q = _load_rows(call.q, starts, rows.real, S.K_CHUNK, S.K_REST, S.DIM)
    factor = 1.0
    if q[0].dtype == tl.bfloat16 and S.OPERAND == "fp16":
        # FP8 widens to fp16 far faster than to bf16. A power of two brings each row into fp16's range.
        q = [chunk.to(tl.float32) for chunk in q]
        largest = tl.max(tl.abs(q[0]), 1)
        if S.K_REST > 0:
            largest = tl.maximum(largest, tl.max(tl.abs(q[1]), 1))
        exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 14, 1)[:, None]
        factor = (exponent << 23).to(tl.float32, bitcast=True)
        q = [chunk * ((254 - exponent) << 23).to(tl.float32, bitcast=True) for chunk in q]
    return [chunk.to(tl.dtype(S.OPERAND)) for chunk in q], factor


@triton.jit
def _locate_keys(
    tensor: View, outer: tl.tensor, first_row: tl.tensor, row: tl.tensor, head: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    if S.HOLD_OFFSETS:
        starts = locate(tensor, outer, first_row, head) + row.to(tl.int64) * tensor.strides[1]
    else:
        starts = locate(tensor, outer, row, head)
    return starts


@triton.jit
def _visit(
    state: State,
    q: tl.tuple,
    scale: tl.tensor,
    call: Call,
    cache: Cache,
    scoring: Scoring,
    job: Job,
    rows: Rows,
    block: tl.tensor,
    ON_EDGE: tl.constexpr,
    G: tl.constexpr,
    S: tl.constexpr,
) -> State:
    sequence = job.sequence
    keys = block * G.KEYS + tl.arange(0, G.KEYS)
    wanted = None
    if ON_EDGE:
        # Keys that no row sees are not even loaded: a zero weight would not stop their NaN.
        first, last = token_span(job.row, G.ROWS, sequence, G)
        wanted = keys < end_key(last, sequence, call.window)
        if G.WINDOWED:
            wanted = wanted & (keys >= first_key(first, sequence, call.window))
    if call.page_table is None:
        outer, first_row, row = job.request, sequence.kv_start + block * G.KEYS, tl.arange(0, G.KEYS)
        if not S.HOLD_OFFSETS:
            row = sequence.kv_start + keys
    else:
        page = tl.load(entry(call.page_table, (job.request, keys.to(tl.uint32) // S.PAGE_SIZE)), wanted)
        outer = tl.minimum(page.to(tl.uint32), (reveal(cache.pages) - 1).to(tl.uint32))
        first_row, row = 0, keys.to(tl.uint32) % S.PAGE_SIZE
    starts = _locate_keys(cache.k, outer, first_row, row, job.head, S)
    k = _load_rows(cache.k, starts, wanted, S.K_CHUNK, S.K_REST, S.DIM)
    if S.V_IS_K:
        v = (k[0],)
    else:
        starts = _locate_keys(cache.v, outer, first_row, row, job.head, S)
        v = _load_rows(cache.v, starts, wanted, S.V_CHUNK, S.V_REST, S.V_DIM)

    products = tl.zeros([G.ROWS, G.KEYS], tl.float32)
    for chunk in tl.static_range(len(k)):
        products = tl.dot(q[chunk], widen(k[chunk], tl.dtype(S.OPERAND)).T, products, input_precision="ieee")
    pairs = Pairs(job.request, sequence, rows, keys)
    scores = logits(products, scale, call, scoring, pairs, ON_EDGE, G)
    exponents, decay, peak = softmax_step(scores, tl.max(scores, 1), state.peak, scoring.unit)
    weights = tl.exp2(exponents)
    # The total, and so the LSE, counts dropped weights too.
    kept = weights if scoring.dropout.seed is None else tl.where(survivors(scoring.dropout, pairs, 1), weights, 0.0)
    out: tl.tuple = ()
    for chunk in tl.static_range(len(v)):
        earlier = state.out[chunk] * decay[:, None]
        later = tl.dot(
            kept.to(tl.dtype(S.OPERAND)), widen(v[chunk], tl.dtype(S.OPERAND)), earlier, input_precision="ieee"
        )
        out += (later,)
    return State(out, peak, fma(state.total, decay, tl.sum(weights, 1)))


@triton.jit
def _store(
    state: State, call: Call, cache: Cache, scoring: Scoring, job: Job, rows: Rows, G: tl.constexpr, S: tl.constexpr
) -> None:
    normaliser, lse = softmax_end(state.peak, state.total, scoring.unit)
    if call.work.items is not None:
        normaliser, lse = nan_if_overlong(job.sequence, normaliser, lse)
    normaliser = normaliser * head_scale(cache.v_scale, job.head)
    if scoring.dropout.seed is not None:
        normaliser = normaliser * scoring.dropout.gain
    out = [sums * normaliser[:, None] for sums in state.out]
    columns = _chunks(S.V_CHUNK, S.V_REST)
    partials = call.work.partials
    if G.INVARIANT:
        if job.source != NONE:
            # Other threads wrote the running fold, and will overwrite it below.
            tl.debug_barrier()
            folded: tl.tuple = ()
            for chunk in tl.static_range(len(out)):
                both = fold_after(partials, job.source, rows, columns[chunk], out[chunk], lse, S.V_DIM)
                folded += (both,)
            out, lse = [pair[0] for pair in folded], folded[0][1]
            tl.debug_barrier()
    if job.slot == NONE:
        share = conclude(call.results, job.request, job.sequence, rows, lse)
        for chunk in tl.static_range(len(out)):
            store_output(call.results, job.request, job.sequence, rows, columns[chunk], out[chunk] * share, S.V_DIM)
    elif partials is not None:
        for chunk in tl.static_range(len(out)):
            store_partial(partials, job.slot, rows, columns[chunk], out[chunk], S.V_DIM)
        store_partial_lse(partials, job.slot, rows, lse)


def _has_room_for_offsets(problem: Problem, tiling: Tiling, tuning: Tuning) -> bool:
    """Each 16 bytes that a thread loads take a 64-bit offset. From 192 registers on, those and the sums spill."""
    k_width, v_width = sum(head_chunks(problem.dim)), sum(head_chunks(problem.v_dim))
    sums = tiling.rows * (tiling.keys + v_width)
    offsets = 2 * tiling.keys * (k_width + v_width) * problem.kv_dtype.itemsize // 16
    return sums + offsets < 192 * 32 * tuning.warps


def _shape(problem: Problem, tiling: Tiling, tuning: Tuning) -> Shape:
    k_chunks, v_chunks = head_chunks(problem.dim), head_chunks(problem.v_dim)
    v_is_k = problem.v_in_k and problem.v_dim == k_chunks[0]
    one_loop = problem.invariant or tiling.rows < 64
    hold_offsets = problem.page_size > 0 or _has_room_for_offsets(problem, tiling, tuning)
    facts = v_is_k, problem.page_size, operand_dtype(problem), one_loop, hold_offsets
    return constants(Shape, problem.dim, problem.v_dim, *k_chunks, *v_chunks, *facts)


def _scale(scale: Tensor | float | None) -> tuple[Any, ...] | None:
    if isinstance(scale, Tensor):
        return table(scale)
    return None if scale is None else (float(scale),)


def launch(problem: Problem, tiling: Tiling, tuning: Tuning, operands: Operands, work: Work, workers: int) -> None:
    k, v = operands.k, operands.v
    if problem.kv_dtype.itemsize == 1 and not tuning.native_fp8:
        k, v = k.view(torch.uint8), v.view(torch.uint8)
    launch_kernel(
        portable_forward,
        (workers,),
        call_record(problem, operands, work),
        Cache(view(k), view(v), opaque(k.shape[0]), _scale(operands.k_scale), _scale(operands.v_scale)),
        scoring_record(problem, operands),
        geometry(problem, tiling),
        _shape(problem, tiling, tuning),
        num_warps=tuning.warps,
        num_stages=tuning.stages,
        **launch_options(tiling.chained, tuning.registers),
    )
