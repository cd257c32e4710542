"""The warp that feeds the forward kernel its blocks of K and V by TMA, last block first."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from rapt.kernels.common.arguments import entry
from rapt.kernels.common.mask import end_key, first_key
from rapt.kernels.common.params import Call
from rapt.kernels.common.tile_scheduler import NONE, Job
from rapt.kernels.gluon.pipeline import (
    PANEL,
    VECTOR,
    Channel,
    arm,
    expect_copies,
    release,
    wait_all_armed,
    wait_full,
    wait_handed_back,
)
from rapt.kernels.gluon.ptx import keep_loop_rolled, pinned, pinned_table, pinned_window
from rapt.kernels.gluon.smem_scalars import word_of
from rapt.kernels.gluon.smem_views import strip
from rapt.kernels.gluon.tma import copy_box
from rapt.kernels.hopper.forward.params import Rings, first_value_column
from rapt.kernels.hopper.forward.tile_scheduler import CONSUMER_ROWS, posted_job
from rapt.runtime.gluon_compat import thread_barrier, tma_load

# The TMA boxes whose pages are looked up at a time.
_WINDOW = gl.constexpr(128)


class _Block(NamedTuple):
    outer: Any  # the batch entry; if paged, where the pages of its boxes start in the windows
    head: Any
    row: Any


@gluon.jit
def stream_keys(
    call: Call,
    jobs: Channel,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    bias_source: tma.tensor_descriptor | None,
    rings: Rings,
    G: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Runs K one block ahead of V, the order in which the consumers need them and give their buffers back."""
    arm(rings.k[0])
    arm(rings.v)
    if rings.bias is not None:
        arm(rings.bias)
    wait_all_armed()
    BOX: gl.constexpr = k_source.block_shape[2]
    BOXES: gl.constexpr = G.KEYS // BOX
    # Two windows, since V still reads the last one when K starts on the next.
    windows = gl.allocate_shared_memory(gl.int32, [2, _WINDOW], VECTOR)
    last_outer = pinned(k_source.shape[0]) - 1
    number, count, lookups = 0, 0, 0
    step, steps, more = 0, 0, True
    behind = _Block(0, 0, 0)
    flushed = False
    while ~flushed:
        keep_loop_rolled()
        if (step == steps) & more:
            wait_full(jobs, number)
            job = posted_job(jobs, number)
            step, steps, more = 0, job.end_block - job.first_block, job.next != NONE
            number += 1
        flushed = step == steps
        ahead = behind
        if ~flushed:
            job = posted_job(jobs, number - 1)
            block = job.end_block - 1 - step
            if call.page_table is None:
                row = job.sequence.kv_start + block * G.KEYS
                ahead = _Block(gl.minimum(job.request, last_outer), job.head // S.SHARING, row)
            else:
                used = step % (_WINDOW // BOXES) * BOXES
                if used == 0:
                    lookups += 1
                    _look_up(windows.index(lookups & 1), call, job, (block + 1) * BOXES - _WINDOW, BOX, G, S.PAGE_SIZE)
                ahead = _Block(((lookups & 1) + 1) * _WINDOW - used - BOXES, job.head, block * G.KEYS)
            step += 1
            if step == steps:
                release(jobs, number - 1)
            _fill(rings.k, count, k_source, ahead, 0, windows, G, S.PAGE_SIZE)
            if rings.bias is not None:
                _fill_bias(rings.bias, count, bias_source, job, block * G.KEYS, G)
        if count > 0:
            _fill((rings.v,), count - 1, v_source, behind, first_value_column(S), windows, G, S.PAGE_SIZE)
        behind = ahead
        count += 1


@gluon.jit
def _look_up(
    table_slice: gl.shared_memory_descriptor,
    call: Call,
    job: Job,
    first_box: gl.tensor,
    BOX: gl.constexpr,
    G: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
) -> None:
    """Stages each box's page. One that the job does not need gets -1, which TMA reads as zeros, like any bad page."""
    key = (first_box + gl.arange(0, _WINDOW, gl.BlockedLayout([1], [32], [1], [0]))) * BOX
    window = pinned_window(call)
    used = (key >= job.first_block * G.KEYS) & (key < end_key(job.sequence.q_len - 1, job.sequence, window))
    if G.WINDOWED:
        used = used & (key + BOX > first_key(0, job.sequence, window))
    entries = entry(pinned_table(call.page_table), (job.request, key.to(gl.uint32) // PAGE_SIZE))
    pages = gl.load(entries, used, -1).to(gl.int32)
    thread_barrier()
    table_slice.store(pages)
    thread_barrier()


@gluon.jit
def _fill(
    ring: gl.tuple,
    count: gl.tensor,
    source: tma.tensor_descriptor,
    block: _Block,
    column: gl.tensor,
    windows: gl.shared_memory_descriptor,
    G: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
) -> None:
    BOX: gl.constexpr = source.block_shape[2]
    BOXES: gl.constexpr = G.KEYS // BOX
    wait_handed_back(ring[0], count)
    barrier = expect_copies(ring, count)
    if PAGE_SIZE == 0:
        copy_box(ring, count, barrier, source, 0, block, column)
    else:
        # Unrolled further, the boxes' coordinates overflow the uniform registers, and this warp falls behind.
        UNROLL: gl.constexpr = min(BOXES, 4)
        for first in range(0, pinned(BOXES), UNROLL):
            keep_loop_rolled()
            for offset in gl.static_range(UNROLL):
                box = first + offset
                row = 0 if PAGE_SIZE == BOX else ((block.row + box * BOX).to(gl.uint32) % PAGE_SIZE).to(gl.int32)
                at = (word_of(windows, block.outer + box), block.head, row)
                copy_box(ring, count, barrier, source, box, at, column)


@gluon.jit
def _fill_bias(
    ring: Channel, count: gl.tensor, source: tma.tensor_descriptor, job: Job, key: gl.tensor, G: gl.constexpr
) -> None:
    """With a bias the groups are taken apart, so a tile's rows are tokens of one head."""
    PANELS: gl.constexpr = G.KEYS // PANEL
    request, head = gl.minimum(job.request, source.shape[0] - 1), gl.minimum(job.head, source.shape[1] - 1)
    wait_handed_back(ring, count)
    barrier = expect_copies((ring,), count)
    for consumer in gl.static_range(G.ROWS // CONSUMER_ROWS):
        for panel in gl.static_range(PANELS):
            at = (request, head, job.row + consumer * CONSUMER_ROWS, key + panel * PANEL)
            tma_load(source, at, barrier, strip(ring, count, consumer * PANELS + panel, 0, CONSUMER_ROWS, 4))
