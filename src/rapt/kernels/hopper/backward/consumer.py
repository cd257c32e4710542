"""The consumer warpgroups, which hold dK and dV: they wait for K and V, then run a mainloop and the epilogue."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import Reach
from rapt.kernels.gluon.pipeline import Pipeline, consumer_wait
from rapt.kernels.hopper.backward import mainloop_d64, mainloop_d128_256, mainloop_d192
from rapt.kernels.hopper.backward.epilogue import Outputs, destination_of, epilogue, park, parked
from rapt.kernels.hopper.backward.producer import BwdPipelines
from rapt.kernels.hopper.backward.softmax import Sight, sight_of
from rapt.kernels.hopper.backward.tile_scheduler import Block
from rapt.kernels.hopper.common.scoring import Scoring


class BwdParams(NamedTuple):
    block: Block
    window: Reach
    outputs: Outputs


@gluon.jit
def _wait_for_keys(pipelines: BwdPipelines) -> None:
    consumer_wait(pipelines.k[0], gl.to_tensor(0))
    consumer_wait(pipelines.v, gl.to_tensor(0))


@gluon.jit
def consumer(args: BwdParams, scoring: Scoring, pipelines: BwdPipelines, S: gl.constexpr) -> None:
    """Both consumer warpgroups, in step."""
    sight = sight_of(args.block, args.window, S.BLOCK_N)
    destination = destination_of(args.block, sight.top_key)
    _wait_for_keys(pipelines)
    if S.K_REST > 0:
        words = park(destination)
        sums = mainloop_d192.mainloop(args.block, sight, scoring, pipelines, S.WINDOWED)
        destination = parked(words)
    else:
        sums = mainloop_d128_256.mainloop(args.block, sight, scoring, pipelines, S.WINDOWED)
    staging = [part.buffers.index(0) for part in pipelines.k], pipelines.v.buffers.index(0)
    epilogue(args.outputs, sums, staging, scoring, destination, S)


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
    whole = sight_of(args.block, args.window, S.BLOCK_N)
    sight = Sight(
        whole.window, whole.top_key + WARPGROUP * mainloop_d64.WARPGROUP_N, whole.inner_first, whole.inner_end
    )
    _wait_for_keys(pipelines)
    sums = mainloop_d64.mainloop(args.block, sight, scoring, pipelines, d_scores_pipe, WARPGROUP, S.WINDOWED)
    # Both go through V's buffer, since the third warpgroup may still be reading K.
    staging = mainloop_d64.own_keys(pipelines.v, gl.to_tensor(0), WARPGROUP)
    epilogue(args.outputs, sums, ((staging,), staging), scoring, destination_of(args.block, sight.top_key), S)
