"""The consumer warpgroups, which hold dK and dV: for each block they run a mainloop and the epilogue."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.gluon.pipeline import Pipeline, consumer_release, consumer_wait, pingpong_arrive
from rapt.kernels.gluon.ptx import hidden_zero
from rapt.kernels.hopper.backward import mainloop_pp, mainloop_x, mainloop_d64, mainloop_d128_256, mainloop_d192
from rapt.kernels.hopper.backward.epilogue import Outputs, destination_of, store_sums, take_sums
from rapt.kernels.hopper.backward.postprocess import top_row
from rapt.kernels.hopper.backward.producer import BwdPipelines
from rapt.kernels.hopper.backward.softmax import Sight, sight_of
from rapt.kernels.hopper.backward.tile_scheduler import Grid, has_block, posted_block
from rapt.kernels.hopper.common.scoring import Scoring
from rapt.runtime.gluon_compat import thread_barrier, reinterpret
from rapt.kernels.gluon.pipeline import SWIZZLED


class BwdParams(NamedTuple):
    grid: Grid
    outputs: Outputs
    raw: gl.tensor


@gluon.jit
def _wait_for_keys(pipelines: BwdPipelines, count: gl.tensor) -> None:
    consumer_wait(pipelines.k[0], count)
    consumer_wait(pipelines.v, count)


@gluon.jit
def _finish(
    args: BwdParams, pipelines: BwdPipelines, taken: gl.tuple, count: gl.tensor, ROW: gl.constexpr, S: gl.constexpr
) -> None:
    """Stores dK and dV of a block's keys from ROW on."""
    block = posted_block(args.grid, pipelines.blocks, count)
    destination = destination_of(block, top_row(block.key, block.sequence.kv_len, S.BLOCK_N) + ROW)
    thread_barrier()
    consumer_release(pipelines.blocks, count)
    store_sums(args.outputs, taken, destination, S)


@gluon.jit
def consumer(args: BwdParams, scoring: Scoring, pipelines: BwdPipelines, S: gl.constexpr) -> None:
    """Both consumer warpgroups, in step."""
    count = 0
    while has_block(pipelines.blocks, count):
        block = posted_block(args.grid, pipelines.blocks, count)
        sight = sight_of(block, args.grid.window, S.BLOCK_N)
        _wait_for_keys(pipelines, count)
        if S.K_REST > 0:
            sums = mainloop_d192.mainloop(block, sight, scoring, pipelines, S.WINDOWED)
        elif S.X & (2 | 4 | 8 | 16 | 32 | 0xFF800):
            sums = mainloop_x.mainloop(block, sight, scoring, pipelines, args.raw, S.WINDOWED, S.X)
        else:
            sums = mainloop_d128_256.mainloop(block, sight, scoring, pipelines, S.WINDOWED)
        fixed = hidden_zero(count)
        staging = [part.buffers.index(fixed) for part in pipelines.k], pipelines.v.buffers.index(fixed)
        _finish(args, pipelines, take_sums(args.outputs, sums, staging, scoring, pipelines.k[0], count), count, 0, S)
        count += 1


@gluon.jit
def consumer_d64(
    args: BwdParams,
    scoring: Scoring,
    pipelines: BwdPipelines,
    d_scores_pipe: Pipeline,
    WARPGROUP: gl.constexpr,
    S: gl.constexpr,
) -> None:
    gl.static_assert(S.BLOCK_N == 2 * mainloop_d64.WARPGROUP_N)
    ROW: gl.constexpr = WARPGROUP * mainloop_d64.WARPGROUP_N
    if WARPGROUP == 1 and (S.K_WIDTH == 64 or (S.X & (1 << 21)) != 0):
        pingpong_arrive(WARPGROUP)
    count = 0
    while has_block(pipelines.blocks, count):
        block = posted_block(args.grid, pipelines.blocks, count)
        whole = sight_of(block, args.grid.window, S.BLOCK_N)
        sight = Sight(whole.window, whole.top_key + ROW, whole.inner_first, whole.inner_end)
        _wait_for_keys(pipelines, count)
        if S.K_WIDTH == 64:
            sums = mainloop_d64.mainloop(block, sight, scoring, pipelines, d_scores_pipe, WARPGROUP, S.WINDOWED)
            # Both go through V's buffer, since the third warpgroup may still be reading K.
            own = mainloop_d64.own_keys(pipelines.v, count, WARPGROUP)
        else:
            sums = mainloop_pp.mainloop(block, sight, scoring, pipelines, d_scores_pipe, WARPGROUP, S.WINDOWED, S.X)
            own = reinterpret(pipelines.v.buffers, (gl.constexpr(2), gl.constexpr(64), gl.constexpr(128)), SWIZZLED).index(hidden_zero(count) + WARPGROUP)
        taken = take_sums(args.outputs, sums, ((own,), own), scoring, pipelines.k[0], count)
        _finish(args, pipelines, taken, count, ROW, S)
        count += 1


@gluon.jit
def d_q_consumer_d64(grid: Grid, pipelines: BwdPipelines, d_scores_pipe: Pipeline) -> None:
    count = 0
    while has_block(pipelines.blocks, count):
        consumer_wait(pipelines.k[0], count)
        mainloop_d64.d_q_mainloop(posted_block(grid, pipelines.blocks, count), pipelines, d_scores_pipe)
        thread_barrier()
        consumer_release(pipelines.k[0], count)
        consumer_release(pipelines.blocks, count)
        count += 1
