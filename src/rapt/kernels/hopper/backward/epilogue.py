"""The backward epilogue: where a program's dK and dV go, and their way there."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import View, locate
from rapt.kernels.gluon.pipeline import Pipeline
from rapt.kernels.gluon.smem_scalars import make_private_words, read_word, write_word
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
def park(destination: Destination) -> Pipeline:
    """Keeps a destination in shared memory, for a mainloop that needs every register."""
    words = make_private_words(8)
    for word in gl.static_range(len(destination)):
        write_word(words, gl.to_tensor(0), word, destination[word])
    return words


@gluon.jit
def parked(words: Pipeline) -> Destination:
    return Destination(*[read_word(words, gl.to_tensor(0), word) for word in (0, 1, 2, 3, 4)])


@gluon.jit
def epilogue(
    outputs: Outputs, sums: gl.tuple, staging: gl.tuple, scoring: Scoring, to: Destination, S: gl.constexpr
) -> None:
    """Scales and stores dK and dV. `sums` are as a mainloop returns them, and `staging` has shared memory for each."""
    k_sums, v_sums = sums
    if scoring.dropout.seed is not None:
        v_sums = v_sums * scoring.dropout.gain
    thread_barrier()
    for part in gl.static_range(len(k_sums)):
        scaled = k_sums[part] * outputs.scale
        _store(outputs.d_k, outputs.share_rows, scaled, staging[0][part], to, part * S.K_WIDTH, S.DIM)
    _store(outputs.d_v, outputs.share_rows, v_sums, staging[1], to, 0, S.V_DIM)


@gluon.jit
def _store(
    target: View,
    share_rows: gl.tensor,
    sums: gl.tensor,
    staging: gl.shared_memory_descriptor,
    to: Destination,
    FIRST_COLUMN: gl.constexpr,
    DIM: gl.constexpr,
) -> None:
    if target.data.dtype.element_ty != gl.float32:
        # Through shared memory, so that each thread stores 16 bytes at a time.
        staging.store(sums.to(staging.dtype))
        thread_barrier()
        sums = staging.load(gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0]))
    LAYOUT: gl.constexpr = sums.type.layout
    row = to.top_row + gl.arange(0, sums.shape[0], gl.SliceLayout(1, LAYOUT))
    starts = locate(target, to.request, row, to.kv_head)
    starts = gl.multiple_of(starts + to.share.to(gl.int64) * share_rows * DIM, 16)
    columns = FIRST_COLUMN + gl.arange(0, sums.shape[1], gl.SliceLayout(0, LAYOUT))
    gl.store(starts[:, None] + columns[None, :], sums, (row >= to.first_real_row)[:, None] & (columns < DIM)[None, :])
