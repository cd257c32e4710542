"""The warps that move the forward kernel's queries and output, one for each consumer."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from rapt.kernels.common.arguments import View, locate
from rapt.kernels.common.call import Call
from rapt.kernels.common.results import tile_rows
from rapt.kernels.common.work import NONE, Job
from rapt.kernels.hopper.channel import PANEL, Channel, publish, release, strip, wait_empty, wait_full
from rapt.kernels.hopper.compat import async_load, thread_barrier
from rapt.kernels.hopper.forward.jobs import posted_job
from rapt.kernels.hopper.steering import aligned_rows, keep_loop_rolled

_STRIP_ROWS = gl.constexpr(8)
_STRIP = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0]))


@gluon.jit
def move_rows(call: Call, jobs: Channel, tiles: Channel, WARPGROUP: gl.constexpr, G: gl.constexpr) -> None:
    """Brings a consumer its queries, and takes away the output that it leaves in the same buffer.

    Addressing each row by itself serves any group size, layout and ragged end, which TMA boxes would not.
    """
    STAGES: gl.constexpr = tiles.buffers.shape[0]
    FIRST_ROW: gl.constexpr = WARPGROUP * tiles.buffers.shape[1]
    number = 0
    loading, storing = True, True
    while storing:
        if number >= STAGES:
            done = posted_job(jobs, number - STAGES)
            _store_output(call.results.out, done, tiles, number, FIRST_ROW, G)
            release(jobs, number - STAGES)
            storing = done.next != NONE
        if loading:
            wait_full(jobs, number)
            job = posted_job(jobs, number)
            _load_queries(call.q, job, tiles, number, FIRST_ROW, G)
            loading = job.next != NONE
        number += 1


@gluon.jit
def _strip_pointers(tensor: View, job: Job, row: gl.tensor, G: gl.constexpr) -> gl.tuple:
    rows = tile_rows(job.row, row + gl.arange(0, _STRIP_ROWS, gl.SliceLayout(1, _STRIP)), job.head, job.sequence, G)
    starts = aligned_rows(locate(tensor, job.request, job.sequence.q_start + rows.token, rows.head))
    return starts + gl.arange(0, PANEL, gl.SliceLayout(0, _STRIP))[None, :], rows.real[:, None]


@gluon.jit
def _real_strips(job: Job, tiles: Channel, FIRST_ROW: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    rows = gl.minimum(job.sequence.q_len * G.GROUP - job.row - FIRST_ROW, tiles.buffers.shape[1])
    return gl.cdiv(rows, _STRIP_ROWS)


@gluon.jit
def _load_queries(
    q: View, job: Job, tiles: Channel, count: gl.tensor, FIRST_ROW: gl.constexpr, G: gl.constexpr
) -> None:
    """Rows past the request's end keep what the buffer held: no row affects another, and these are never stored."""
    for index in range(_real_strips(job, tiles, FIRST_ROW, G)):
        keep_loop_rolled()
        pointers, real = _strip_pointers(q, job, FIRST_ROW + index * _STRIP_ROWS, G)
        for panel in gl.static_range(tiles.buffers.shape[2] // PANEL):
            async_load(strip(tiles, count, panel, index, _STRIP_ROWS), pointers + panel * PANEL, real)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    thread_barrier()
    publish(tiles, count)


@gluon.jit
def _store_output(
    out: View, job: Job, tiles: Channel, count: gl.tensor, FIRST_ROW: gl.constexpr, G: gl.constexpr
) -> None:
    strips = gl.where(job.slot == NONE, _real_strips(job, tiles, FIRST_ROW, G), 0)
    wait_empty(tiles, count)
    for index in range(strips):
        keep_loop_rolled()
        thread_barrier()  # free within one warp, and keeps LLVM from unrolling the loop
        pointers, real = _strip_pointers(out, job, FIRST_ROW + index * _STRIP_ROWS, G)
        for panel in gl.static_range(tiles.buffers.shape[2] // PANEL):
            gl.store(pointers + panel * PANEL, strip(tiles, count, panel, index, _STRIP_ROWS).load(_STRIP), real)
