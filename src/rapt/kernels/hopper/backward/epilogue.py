"""The backward epilogue: where a block's dK and dV go, and their way there."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from rapt.kernels.common.arguments import View, locate
from rapt.kernels.gluon.pipeline import Pipeline, consumer_release
from rapt.kernels.hopper.backward.tile_scheduler import Block
from rapt.kernels.hopper.common.scoring import Scoring
from rapt.runtime.gluon_compat import thread_barrier


class Outputs(NamedTuple):
    d_k: View
    d_v: View
    share_rows: gl.tensor  # from one share's dK or dV to the next
    scale: gl.tensor


class Destination(NamedTuple):
    request: gl.tensor
    kv_head: gl.tensor
    share: gl.tensor
    top_row: gl.tensor  # in the tensor
    first_real_row: gl.tensor


@gluon.jit
def destination_of(block: Block, top_key: gl.tensor) -> Destination:
    start = block.sequence.kv_start
    return Destination(block.request, block.kv_head, block.share, start + top_key, start + block.key)


@gluon.jit
def take_sums(
    outputs: Outputs, sums: gl.tuple, staging: gl.tuple, scoring: Scoring, keys: Pipeline, count: gl.tensor
) -> gl.tuple:
    """Scales dK and dV, as a mainloop returns them, and releases K and V. `staging` has one of their buffers for each."""
    k_sums, v_sums = sums
    if scoring.dropout.seed is not None:
        v_sums = v_sums * scoring.dropout.gain
    d_k: gl.tuple = ()
    for part in gl.static_range(len(k_sums)):
        d_k += (_in_rows(outputs.d_k, k_sums[part] * outputs.scale, staging[0][part]),)
    d_v = _in_rows(outputs.d_v, v_sums, staging[1])
    fence_async_shared()
    thread_barrier()
    consumer_release(keys, count)
    return d_k, d_v


@gluon.jit
def _in_rows(target: View, sums: gl.tensor, staging: gl.shared_memory_descriptor) -> gl.tensor:
    if target.data.dtype.element_ty != gl.float32:
        # Through shared memory, so that each thread stores 16 bytes at a time.
        rounded = sums.to(staging.dtype)
        thread_barrier()
        staging.store(rounded)
        thread_barrier()
        sums = staging.load(gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0]))
    return sums


@gluon.jit
def store_sums(outputs: Outputs, taken: gl.tuple, to: Destination, S: gl.constexpr) -> None:
    for part in gl.static_range(len(taken[0])):
        _store(outputs.d_k, outputs.share_rows, taken[0][part], to, part * S.K_WIDTH, S.DIM)
    _store(outputs.d_v, outputs.share_rows, taken[1], to, 0, S.V_DIM)


@gluon.jit
def _store(
    target: View, share_rows: gl.tensor, sums: gl.tensor, to: Destination, FIRST_COLUMN: gl.constexpr, DIM: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = sums.type.layout
    row = to.top_row + gl.arange(0, sums.shape[0], gl.SliceLayout(1, LAYOUT))
    starts = locate(target, to.request, row, to.kv_head)
    starts = gl.multiple_of(starts + to.share.to(gl.int64) * share_rows * DIM, 16)
    columns = FIRST_COLUMN + gl.arange(0, sums.shape[1], gl.SliceLayout(0, LAYOUT))
    gl.store(starts[:, None] + columns[None, :], sums, (row >= to.first_real_row)[:, None] & (columns < DIM)[None, :])
