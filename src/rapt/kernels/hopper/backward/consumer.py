"""The warpgroups that hold dK and dV: they wait for their keys, run their head dim's sweep and store the results."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.gluon.pipeline import Channel, wait_full
from rapt.kernels.hopper.backward import mainloop_d64, mainloop_d128_256, mainloop_d192
from rapt.kernels.hopper.backward.epilogue import destination_of, park, parked, store_gradients
from rapt.kernels.hopper.backward.producer import Channels
from rapt.kernels.hopper.backward.softmax import Sight, sight_of


class Task(NamedTuple):
    block: Any
    window: Any
    scoring: Any
    outputs: Any


@gluon.jit
def _wait_for_keys(channels: Channels) -> None:
    wait_full(channels.k[0], gl.to_tensor(0))
    wait_full(channels.v, gl.to_tensor(0))


@gluon.jit
def consume(task: Task, channels: Channels, S: gl.constexpr) -> None:
    """Both warpgroups, in step."""
    sight = sight_of(task.block, task.window, S.KEYS)
    destination = destination_of(task.block, sight.top_key)
    _wait_for_keys(channels)
    if S.K_REST > 0:
        words = park(destination)
        sums = mainloop_d192.sweep(task.block, sight, task.scoring, channels, S.WINDOWED)
        destination = parked(words)
    else:
        sums = mainloop_d128_256.sweep(task.block, sight, task.scoring, channels, S.WINDOWED)
    staging = [part.buffers.index(0) for part in channels.k], channels.v.buffers.index(0)
    store_gradients(task.outputs, sums, staging, task.scoring, destination, S)


@gluon.jit
def consume_half(
    task: Task, channels: Channels, for_queries: Channel, WARPGROUP: gl.constexpr, S: gl.constexpr
) -> None:
    gl.static_assert(S.KEYS == 2 * mainloop_d64.OWN_KEYS)
    whole = sight_of(task.block, task.window, S.KEYS)
    sight = Sight(whole.window, whole.top_key + WARPGROUP * mainloop_d64.OWN_KEYS, whole.inner_first, whole.inner_end)
    _wait_for_keys(channels)
    sums = mainloop_d64.sweep(task.block, sight, task.scoring, channels, for_queries, WARPGROUP, S.WINDOWED)
    # Both go through V's buffer, since the third warpgroup may still be reading K.
    staging = mainloop_d64.own_keys(channels.v, gl.to_tensor(0), WARPGROUP)
    store_gradients(
        task.outputs, sums, ((staging,), staging), task.scoring, destination_of(task.block, sight.top_key), S
    )
