"""A warpgroup of the forward kernel: 64 rows of each tile, from scores to output."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from rapt.kernels.common.call import Call
from rapt.kernels.common.results import conclude, fold_after, store_partial, store_partial_lse, tile_rows
from rapt.kernels.common.softmax import NO_KEY_YET, fma, softmax_end, softmax_step
from rapt.kernels.common.work import NONE, Job
from rapt.kernels.hopper.channel import Channel, buffer, hand_back, pass_turn, release, take_turn, wait_full
from rapt.kernels.hopper.compat import thread_barrier
from rapt.kernels.hopper.edges import clear_foreign_values, mask_scores
from rapt.kernels.hopper.jobs import CONSUMER_ROWS as ROWS
from rapt.kernels.hopper.jobs import posted_inner_blocks, posted_job
from rapt.kernels.hopper.steering import keep_loop_rolled, scheduling_fence

# Weights may reach 2**_SLACK, which fp16 still holds.
_SLACK = gl.constexpr(6)


class Scoring(NamedTuple):
    unit: Any
    tanh_scale: Any  # scale / softcap, or None


@gluon.constexpr_function
def _accumulator(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def consume(
    call: Call,
    scoring: Scoring,
    jobs: Channel,
    tiles: Channel,
    keys: Channel,
    values: Channel,
    WARPGROUP: gl.constexpr,
    G: gl.constexpr,
    X: gl.constexpr,
) -> None:
    """Each turn at the tensor cores issues one block's scores and the previous block's product with V.

    That holds across jobs too, given a second query buffer, so the tensor cores do not drain between tiles.
    """
    DIM: gl.constexpr = values.buffers.shape[2]
    OUT: gl.constexpr = _accumulator(DIM)
    SCORES: gl.constexpr = _accumulator(G.KEYS)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, OUT, 2)
    if WARPGROUP == 1:
        pass_turn(WARPGROUP)
    number = 0
    count = 0
    scores = warpgroup_mma_wait(0, deps=[_start_job(tiles, number, keys, count, True)])
    more = True
    while more:
        # The queries are here, so their job is posted.
        job = posted_job(jobs, number)
        inner = posted_inner_blocks(jobs, number, WARPGROUP)
        row = job.row + WARPGROUP * ROWS
        hand_back(keys, count)
        peak = gl.full([ROWS], NO_KEY_YET, gl.float32, gl.SliceLayout(1, SCORES))
        scores = _prepare(scores, call, scoring, job, row, job.end_block - 1, inner, values, count, G)
        exponents, _, peak = softmax_step(scores, _row_maxima(scores), peak, scoring.unit, _SLACK)
        weights, totals = _weigh(exponents, values.buffers.dtype, WEIGHTS)
        out = gl.zeros([ROWS, DIM], gl.float32, OUT)
        blocks = job.end_block - job.first_block
        if WARPGROUP == 1:  # noqa: SIM102
            if row >= job.sequence.q_len * G.GROUP:
                count = _stand_by(keys, values, count, blocks - 1, WARPGROUP)
                blocks = 1
        thread_barrier()
        for step in range(2, blocks + 1):
            wait_full(keys, count + 1)
            take_turn(WARPGROUP)
            pending_scores = _issue_scores(tiles, number, keys, count + 1)
            wait_full(values, count)
            pending_out = warpgroup_mma(weights, buffer(values, count), out, is_async=True)
            pass_turn(WARPGROUP)
            scores = warpgroup_mma_wait(1, deps=[pending_scores])
            hand_back(keys, count + 1)
            scores = _prepare(scores, call, scoring, job, row, job.end_block - step, inner, values, count + 1, G)
            exponents, decay, peak = softmax_step(scores, _row_maxima(scores), peak, scoring.unit, _SLACK)
            # Triton wants one barrier between two waits on a ring. Here it costs nothing: the product still runs.
            thread_barrier()
            scheduling_fence(count)
            out, weights = warpgroup_mma_wait(0, deps=[pending_out, weights])
            hand_back(values, count)
            out = _rescale(out, gl.convert_layout(decay, gl.SliceLayout(1, OUT)))
            weights, sums = _weigh(exponents, values.buffers.dtype, WEIGHTS)
            totals = fma(totals, decay[:, None], sums)
            count += 1

        more = job.next != NONE
        wait_full(values, count)
        take_turn(WARPGROUP)
        pending_out = warpgroup_mma(weights, buffer(values, count), out, is_async=True)
        OVERLAP: gl.constexpr = tiles.buffers.shape[0] > 1
        if OVERLAP:
            pending_scores = _start_job(tiles, number + 1, keys, count + 1, more)
        pass_turn(WARPGROUP)
        out, weights = warpgroup_mma_wait(1 if OVERLAP else 0, deps=[pending_out, weights])
        hand_back(values, count)
        _finish(out, peak, totals, call, scoring, posted_job(jobs, number), buffer(tiles, number), WARPGROUP, G)
        release(tiles, number)
        if not OVERLAP:
            pending_scores = _start_job(tiles, number + 1, keys, count + 1, more)
        scores = warpgroup_mma_wait(0, deps=[pending_scores])
        number += 1
        count += 1


@gluon.jit
def _stand_by(keys: Channel, values: Channel, count: gl.tensor, steps: gl.tensor, WARPGROUP: gl.constexpr) -> gl.tensor:
    """The main loop's waits and releases alone, for a warpgroup with no real row, as in decoding."""
    for _ in range(steps):
        keep_loop_rolled()
        wait_full(keys, count + 1)
        take_turn(WARPGROUP)
        pass_turn(WARPGROUP)
        hand_back(keys, count + 1)
        wait_full(values, count)
        hand_back(values, count)
        count += 1
    return count


@gluon.jit
def _issue_scores(tiles: Channel, number: gl.tensor, keys: Channel, count: gl.tensor) -> Any:
    KEYS: gl.constexpr = keys.buffers.shape[1]
    unused = gl.zeros([ROWS, KEYS], gl.float32, _accumulator(KEYS))
    return warpgroup_mma(buffer(tiles, number), buffer(keys, count).permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _start_job(tiles: Channel, number: gl.tensor, keys: Channel, count: gl.tensor, exists: gl.tensor) -> Any:
    """A job's first scores. After the last job they come from stale buffers, and are dropped."""
    wait_full(tiles, number, exists)
    wait_full(keys, count, exists)
    return _issue_scores(tiles, number, keys, count)


@gluon.jit
def _prepare(
    scores: gl.tensor,
    call: Call,
    scoring: Scoring,
    job: Job,
    row: gl.tensor,
    block: gl.tensor,
    inner: gl.tuple,
    values: Channel,
    count: gl.tensor,
    G: gl.constexpr,
) -> gl.tensor:
    if scoring.tanh_scale is not None:
        scores = gl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [scores * scoring.tanh_scale], gl.float32, True, 1
        )
    on_edge = block >= inner[1]
    if G.WINDOWED:
        on_edge |= block < inner[0]
    if on_edge:
        scores = mask_scores(scores, call, job.sequence, row, block * G.KEYS, G)
        # Without a planner, a sequence ends with its axis, and TMA fills in zeros past that.
        if call.work.items is not None or G.WINDOWED:
            clear_foreign_values(values, count, call, job.sequence, block * G.KEYS, G)
    return scores


@gluon.jit
def _row_maxima(scores: gl.tensor) -> gl.tensor:
    """In two stages, since one would be a single chain of dependent instructions for each row."""
    maxima = gl.max(gl.max(scores.reshape([ROWS, scores.shape[1] // 16, 16]), 1), 1)
    return gl.convert_layout(maxima, gl.SliceLayout(1, scores.type.layout), assert_trivial=True)


@gluon.jit
def _weigh(exponents: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """The weights as an operand, and their sums as [rows, 8]: threads add their own columns, and meet at the end."""
    weights = gl.exp2(exponents)
    sums = gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 8]), 1)
    return gl.convert_layout(weights.to(DTYPE), LAYOUT), gl.convert_layout(sums, weights.type.layout, True)


@gluon.constexpr_function
def _rescale_assembly(registers: int) -> str:
    # An accumulator's registers alternate between a thread's two rows, two at a time.
    first, second = f"${2 * registers}", f"${2 * registers + 2}"
    products = " ".join(f"mul.f32 ${i}, ${i}, {second if i & 2 else first};" for i in range(registers))
    return (
        f"{{ .reg .pred p; setp.eq.f32 p, {first}, 1.0; setp.eq.and.f32 p, {second}, 1.0, p; "
        f"vote.sync.all.pred p, p, 0xffffffff; @p bra.uni unchanged; {products} unchanged: }}"
    )


@gluon.constexpr_function
def _rescale_constraints(registers: int) -> str:
    return ",".join(["=f"] * registers + [str(i) for i in range(registers)] + ["f"] * registers)


@gluon.jit
def _rescale(out: gl.tensor, decay: gl.tensor) -> gl.tensor:
    """Multiplies the rows, unless all of the warp's factors are 1. Gluon has no branch for a single warp."""
    N: gl.constexpr = out.shape[1] // 2
    operands = [out, decay[:, None]]
    return gl.inline_asm_elementwise(_rescale_assembly(N), _rescale_constraints(N), operands, gl.float32, False, N)


@gluon.jit
def _finish(
    out: gl.tensor,
    peak: gl.tensor,
    totals: gl.tensor,
    call: Call,
    scoring: Scoring,
    job: Job,
    staging: gl.shared_memory_descriptor,
    WARPGROUP: gl.constexpr,
    G: gl.constexpr,
) -> None:
    DIM: gl.constexpr = out.shape[1]
    ROW: gl.constexpr = gl.SliceLayout(1, out.type.layout)
    normaliser, lse = softmax_end(peak, gl.sum(totals, 1), scoring.unit)
    out = out * gl.convert_layout(normaliser, ROW)[:, None]
    lse = gl.convert_layout(lse, ROW)
    rows = tile_rows(job.row, WARPGROUP * ROWS + gl.arange(0, ROWS, ROW), job.head, job.sequence, G)
    columns = gl.arange(0, DIM, gl.SliceLayout(0, out.type.layout))
    partials = call.work.partials
    if G.INVARIANT:  # noqa: SIM102
        if job.source != NONE:
            out, lse = fold_after(partials, job.source, rows, columns, out, lse, DIM)
            thread_barrier()
    if job.slot == NONE:
        staging.store((out * conclude(call.results, job.request, job.sequence, rows, lse)).to(staging.dtype))
    elif partials is not None:
        store_partial(partials, job.slot, rows, columns, out, DIM)
        store_partial_lse(partials, job.slot, rows, lse)
