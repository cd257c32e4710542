"""The warps that move the forward kernel's queries and output, one for each consumer."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from rapt.kernels.common.arguments import View, locate
from rapt.kernels.common.call import Call
from rapt.kernels.common.results import tile_rows
from rapt.kernels.common.work import NONE, Job
from rapt.kernels.hopper.channel import PANEL, Channel, arm, publish, release, strip, wait_all_armed, wait_empty, wait_full
from rapt.kernels.hopper.compat import async_load, thread_barrier
from rapt.kernels.hopper.forward.jobs import CONSUMER_ROWS, posted_job
from rapt.kernels.hopper.forward.shape import first_value_column
from rapt.kernels.hopper.steering import aligned_rows, keep_loop_rolled


@gluon.constexpr_function
def _strip_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def move_rows(
    call: Call, jobs: Channel, tiles: gl.tuple, WARPGROUP: gl.constexpr, G: gl.constexpr, S: gl.constexpr
) -> None:
    """Brings a consumer its queries, and takes away the output that it leaves in the same buffer.

    Addressing each row by itself serves any group size, layout and ragged end, which TMA boxes would not.
    """
    arm(tiles[0])
    wait_all_armed(S.THREADS)
    FIRST_ROW: gl.constexpr = WARPGROUP * CONSUMER_ROWS
    number = 0
    loading, storing = True, True
    while storing:
        if number >= S.Q_STAGES:
            done = posted_job(jobs, number - S.Q_STAGES)
            _store_output(call.results.out, done, tiles[0], number, FIRST_ROW, G, S)
            release(jobs, number - S.Q_STAGES)
            storing = done.next != NONE
        if loading:
            wait_full(jobs, number)
            job = posted_job(jobs, number)
            _load_queries(call.q, job, tiles, number, FIRST_ROW, G, S)
            loading = job.next != NONE
        number += 1


@gluon.jit
def _strip_pointers(tensor: View, job: Job, row: gl.tensor, G: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """To the first panel of a strip of rows; which rows are real; and the panel's columns."""
    LAYOUT: gl.constexpr = _strip_layout(gl.num_warps())
    rows = tile_rows(job.row, row + gl.arange(0, S.STRIP, gl.SliceLayout(1, LAYOUT)), job.head, job.sequence, G)
    starts = aligned_rows(locate(tensor, job.request, job.sequence.q_start + rows.token, rows.head))
    columns = gl.arange(0, PANEL, gl.SliceLayout(0, LAYOUT))[None, :]
    return starts + columns, rows.real[:, None], columns


@gluon.jit
def _real_strips(job: Job, FIRST_ROW: gl.constexpr, G: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    return gl.cdiv(gl.minimum(job.sequence.q_len * G.GROUP - job.row - FIRST_ROW, CONSUMER_ROWS), S.STRIP)


@gluon.jit
def _load_queries(
    q: View, job: Job, tiles: gl.tuple, count: gl.tensor, FIRST_ROW: gl.constexpr, G: gl.constexpr, S: gl.constexpr
) -> None:
    """Strips past the request's end keep what the buffer held: no row affects another, and these are never stored."""
    for index in range(_real_strips(job, FIRST_ROW, G, S)):
        keep_loop_rolled()
        pointers, real, columns = _strip_pointers(q, job, FIRST_ROW + index * S.STRIP, G, S)
        for part in gl.static_range(len(tiles)):
            for panel in gl.static_range(tiles[part].buffers.shape[2] // PANEL):
                first = part * S.K_WIDTH + panel * PANEL
                target = strip(tiles[part], count, panel, index, S.STRIP)
                async_load(target, pointers + first, real & (columns + first < S.DIM))
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    thread_barrier()
    publish(tiles[0], count)


@gluon.jit
def _store_output(
    out: View, job: Job, tiles: Channel, count: gl.tensor, FIRST_ROW: gl.constexpr, G: gl.constexpr, S: gl.constexpr
) -> None:
    strips = gl.where(job.slot == NONE, _real_strips(job, FIRST_ROW, G, S), 0)
    wait_empty(tiles, count)
    for index in range(strips):
        keep_loop_rolled()
        thread_barrier()  # free within one warp, and keeps LLVM from unrolling the loop
        pointers, real, columns = _strip_pointers(out, job, FIRST_ROW + index * S.STRIP, G, S)
        for panel in gl.static_range((min(S.V_DIM, S.V_WIDTH) + PANEL - 1) // PANEL):
            first = first_value_column(S) + panel * PANEL
            values = strip(tiles, count, panel, index, S.STRIP).load(_strip_layout(gl.num_warps()))
            gl.store(pointers + first, values, real & (columns + first < S.V_DIM))
    if gl.num_warps() > 1:
        thread_barrier()  # before the next queries land
