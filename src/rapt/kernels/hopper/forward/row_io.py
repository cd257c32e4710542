"""The warps that move the forward kernel's queries and output, one for each consumer."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from rapt.kernels.common.arguments import View
from rapt.kernels.common.params import Call
from rapt.kernels.common.tile_scheduler import NONE, Job
from rapt.kernels.gluon.pipeline import Channel, arm, publish, release, wait_all_armed, wait_empty, wait_full
from rapt.kernels.gluon.ptx import keep_loop_rolled
from rapt.kernels.gluon.row_copy import load_strip, store_strip, strip_pointers
from rapt.kernels.hopper.forward.params import first_value_column
from rapt.kernels.hopper.forward.tile_scheduler import CONSUMER_ROWS, posted_job
from rapt.runtime.gluon_compat import thread_barrier

_STRIP_ROWS = gl.constexpr(8)


@gluon.jit
def move_rows(
    call: Call, jobs: Channel, tiles: gl.tuple, WARPGROUP: gl.constexpr, G: gl.constexpr, S: gl.constexpr
) -> None:
    """Brings a consumer its queries, and takes away the output that it leaves in the same buffer."""
    arm(tiles[0])
    wait_all_armed()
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
def _real_strips(job: Job, FIRST_ROW: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    return gl.cdiv(gl.minimum(job.sequence.q_len * G.GROUP - job.row - FIRST_ROW, CONSUMER_ROWS), _STRIP_ROWS)


@gluon.jit
def _load_queries(
    q: View, job: Job, tiles: gl.tuple, count: gl.tensor, FIRST_ROW: gl.constexpr, G: gl.constexpr, S: gl.constexpr
) -> None:
    """Strips past the request's end keep what the buffer held: no row affects another, and these are never stored."""
    for index in range(_real_strips(job, FIRST_ROW, G)):
        keep_loop_rolled()
        load_strip(strip_pointers(q, job, FIRST_ROW + index * _STRIP_ROWS, _STRIP_ROWS, G), tiles, count, index, S.DIM)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    thread_barrier()
    publish(tiles[0], count)


@gluon.jit
def _store_output(
    out: View, job: Job, tiles: Channel, count: gl.tensor, FIRST_ROW: gl.constexpr, G: gl.constexpr, S: gl.constexpr
) -> None:
    strips = gl.where(job.slot == NONE, _real_strips(job, FIRST_ROW, G), 0)
    wait_empty(tiles, count)
    for index in range(strips):
        keep_loop_rolled()
        thread_barrier()  # free within one warp, and keeps LLVM from unrolling the loop
        target = strip_pointers(out, job, FIRST_ROW + index * _STRIP_ROWS, _STRIP_ROWS, G)
        store_strip(target, tiles, count, index, first_value_column(S), S.V_WIDTH, S.V_DIM)
