"""A warpgroup of the forward kernel: 64 rows of each tile, from scores to output."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from rapt.kernels.common.params import Call
from rapt.kernels.common.softmax import fma
from rapt.kernels.common.tile_scheduler import NONE, Job
from rapt.kernels.gluon.packed_pairs import as_operand
from rapt.kernels.gluon.pipeline import (
    Channel,
    arm,
    buffer,
    hand_back,
    pass_turn,
    release,
    take_turn,
    wait_all_armed,
    wait_full,
)
from rapt.kernels.gluon.ptx import hidden_zero, keep_loop_rolled, scheduling_fence
from rapt.kernels.gluon.smem_views import columns_of
from rapt.kernels.hopper.common.accumulator import accumulator_layout
from rapt.kernels.hopper.common.mask import clear_foreign_values, mask_scores
from rapt.kernels.hopper.common.scoring import Scoring, cap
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
from rapt.kernels.hopper.forward.epilogue import deliver
from rapt.kernels.hopper.forward.params import Rings
from rapt.kernels.hopper.forward.tile_scheduler import CONSUMER_ROWS as ROWS
from rapt.kernels.hopper.forward.tile_scheduler import posted_inner_blocks, posted_job
from rapt.runtime.gluon_compat import thread_barrier


@gluon.jit
def consume(
    call: Call,
    scoring: Scoring,
    jobs: Channel,
    queries: gl.tuple,
    rings: Rings,
    WARPGROUP: gl.constexpr,
    G: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Each step issues one block's scores and the previous block's product with V, across jobs too.

    It is one flat loop, with no separate code for a job's first or last block, because the instruction cache holds
    little more than that for two warpgroups. A step that lacks either block computes on stale buffers and drops the
    result: the first, which warms that cache while the data is on its way, and the last.
    """
    tiles, keys, values = queries[0], rings.k[0], rings.v
    OUT: gl.constexpr = accumulator_layout(S.V_WIDTH)
    SCORES: gl.constexpr = accumulator_layout(G.KEYS)
    DTYPE: gl.constexpr = values.buffers.dtype
    # Weighing while the product with V runs pays at this width. Only plain scores leave it the registers.
    PLAIN: gl.constexpr = rings.bias is None and scoring.tanh_scale is None and scoring.dropout.seed is None
    BESIDE_PRODUCT: gl.constexpr = S.V_WIDTH == 128 and PLAIN
    # The warpgroups take turns at what is scarcer: at this width the exponentials, and otherwise the tensor cores.
    TURNS_TO_WEIGH: gl.constexpr = S.V_WIDTH == 64 and PLAIN
    out = gl.zeros([ROWS, S.V_WIDTH], gl.float32, OUT)
    weights = no_weights(SCORES, ROWS, G)
    peak = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    totals = no_totals()
    started, finished, count = 0, 0, 0  # jobs, jobs and blocks
    block, first_block, inner = 0, 0, (0, 0)
    scoring_one, weighing_one = False, False  # whether this step has a block for each product
    opening, opened = True, True  # whether this step's scores, and the last step's, did not continue a job
    more = True
    if WARPGROUP == 0:
        # A consumer does not release a job: the warp that stores its output does, later.
        arm(jobs, READERS=3)
    wait_all_armed()
    if WARPGROUP == 1:
        pass_turn(WARPGROUP)
    thread_barrier()
    while more | scoring_one | weighing_one:
        wait_full(keys, count, scoring_one)
        if not TURNS_TO_WEIGH:
            take_turn(WARPGROUP)
        pending_scores = gl.zeros([ROWS, G.KEYS], gl.float32, SCORES)
        for part in gl.static_range(len(queries)):
            q, k = buffer(queries[part], started - 1), buffer(rings.k[part], count).permute((1, 0))
            if S.Q_STAGES == 1:
                q = queries[part].buffers.index(hidden_zero(block))
            pending_scores = warpgroup_mma(q, k, pending_scores, use_acc=part > 0, is_async=True)
        wait_full(values, count - 1, weighing_one)
        operand = as_operand(weights, DTYPE, OUT)
        pending_out = warpgroup_mma(operand, buffer(values, count - 1), out, use_acc=~opened, is_async=True)
        if not TURNS_TO_WEIGH:
            pass_turn(WARPGROUP)

        scores = warpgroup_mma_wait(1, deps=[pending_scores])
        hand_back(keys, count, scoring_one)
        scores = cap(scores, scoring)
        if rings.bias is not None:
            wait_full(rings.bias, count, scoring_one)
            bias = columns_of(rings.bias, count, WARPGROUP, G.KEYS).load(SCORES)
            scores = fma(scores, scoring.factor, bias.to(gl.float32))
        old_peak = peak
        on_edge = scoring_one & ((block >= inner[1]) | (G.WINDOWED and block < inner[0]))
        if opening | on_edge:
            if on_edge:
                scores = _treat_edge(scores, call, posted_job(jobs, started - 1), block, values, count, WARPGROUP, G)
            if opening:
                peak = first_peak(scores, scoring)
        # Triton wants one barrier between two waits on a ring. Here it costs nothing: the product still runs.
        thread_barrier()
        if rings.bias is not None:
            hand_back(rings.bias, count, scoring_one)
        place = Place(posted_job(jobs, started - 1), block, WARPGROUP * ROWS)
        if BESIDE_PRODUCT:
            weighed = weigh(scores, peak, scoring, place, DTYPE, G)
            scheduling_fence(count)

        out, operand = warpgroup_mma_wait(0, deps=[pending_out, operand])
        hand_back(values, count - 1, weighing_one)
        count += gl.cast(scoring_one, gl.int32)
        closing = block == first_block
        block -= gl.cast(~closing, gl.int32)
        scored = scoring_one
        # All that is rare sits behind one branch.
        if opening | closing:
            if opening:
                if weighing_one:
                    job = posted_job(jobs, finished)
                    normaliser, lse = end_of_rows(old_peak, totals, scoring, DTYPE)
                    staging = columns_of(tiles, finished, 0, S.V_WIDTH)
                    out = deliver(out, normaliser, lse, call, job, staging, WARPGROUP, G, S)
                    release(tiles, finished)
                    finished += 1
                totals = no_totals()
            if WARPGROUP == 1:
                if ~closing:
                    job = posted_job(jobs, started - 1)
                    if job.row + ROWS >= job.sequence.q_len * G.GROUP:
                        count = _stand_by(rings, count, block + 1 - first_block, WARPGROUP)
                        block, closing = first_block, True
            if closing:
                # With one query buffer, the next job's queries come only after this job's output has left.
                scoring_one = more & (started - finished < tiles.buffers.shape[0])
                if scoring_one:
                    wait_full(tiles, started)
                    job = posted_job(jobs, started)
                    block, first_block, more = job.end_block - 1, job.first_block, job.next != NONE
                    inner = posted_inner_blocks(jobs, started, WARPGROUP)
                    started += 1
            thread_barrier()
        opened, opening, weighing_one = opening, closing, scored
        if TURNS_TO_WEIGH:
            take_turn(WARPGROUP)
        if scoring.dropout.seed is None:
            weighed = copied(weighed, block) if BESIDE_PRODUCT else weigh(scores, peak, scoring, place, DTYPE, G)
            weights, out, peak, totals = settle(scores, weighed, out, peak, totals, scoring, place, DTYPE, G)
        else:
            # Its hashes leave no registers to keep the scores for a second try.
            weights, out, peak, totals = weigh_carefully(scores, out, peak, totals, scoring, place, DTYPE, G)
        if TURNS_TO_WEIGH:
            pass_turn(WARPGROUP)


@gluon.jit
def _stand_by(rings: Rings, count: gl.tensor, steps: gl.tensor, WARPGROUP: gl.constexpr) -> gl.tensor:
    """The main loop's waits and turns alone, for a warpgroup with no real row, as in decoding."""
    for _ in range(steps):
        keep_loop_rolled()
        wait_full(rings.k[0], count)
        take_turn(WARPGROUP)
        pass_turn(WARPGROUP)
        hand_back(rings.k[0], count, True)
        if rings.bias is not None:
            wait_full(rings.bias, count)
            hand_back(rings.bias, count, True)
        wait_full(rings.v, count - 1)
        hand_back(rings.v, count - 1, True)
        count += 1
    return count


@gluon.jit
def _treat_edge(
    scores: gl.tensor,
    call: Call,
    job: Job,
    block: gl.tensor,
    values: Channel,
    count: gl.tensor,
    WARPGROUP: gl.constexpr,
    G: gl.constexpr,
) -> gl.tensor:
    # Without a planner, a sequence ends with its axis, and TMA fills in zeros past that.
    if call.work.items is not None or G.WINDOWED:
        clear_foreign_values(values, count, call, job.sequence, block * G.KEYS, G)
    return mask_scores(scores, call, job.sequence, job.row + WARPGROUP * ROWS, block * G.KEYS, G)
