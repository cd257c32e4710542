"""The warp that feeds the forward kernel its blocks of K and V by TMA, last block first."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from rapt.kernels.common.arguments import entry
from rapt.kernels.common.call import Call
from rapt.kernels.common.mask import first_key
from rapt.kernels.common.work import NONE, Job
from rapt.kernels.hopper.channel import (
    PANEL,
    VECTOR,
    Channel,
    expect_copies,
    release,
    strip,
    wait_full,
    wait_handed_back,
    word_of,
)
from rapt.kernels.hopper.compat import thread_barrier, tma_load
from rapt.kernels.hopper.jobs import posted_job
from rapt.kernels.hopper.steering import keep_loop_rolled, pinned, pinned_band

# The TMA boxes whose pages are looked up at a time.
_WINDOW = gl.constexpr(128)


@gluon.jit
def stream_keys(
    call: Call,
    jobs: Channel,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    keys: Channel,
    values: Channel,
    G: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
) -> None:
    BOX: gl.constexpr = k_source.block_shape[2]
    BOXES: gl.constexpr = G.KEYS // BOX
    window = gl.allocate_shared_memory(gl.int32, [_WINDOW], VECTOR)
    last_outer = pinned(k_source.shape[0]) - 1
    number = 0
    count = 0
    more = True
    while more:
        wait_full(jobs, number)
        job = posted_job(jobs, number)
        release(jobs, number)
        for step in range(job.end_block - job.first_block):
            keep_loop_rolled()
            block = job.end_block - 1 - step
            if call.page_table is None:
                outer = gl.minimum(job.request, last_outer)
                _fill(keys, count, k_source, outer, job.head, job.sequence.kv_start + block * G.KEYS)
                _fill(values, count, v_source, outer, job.head, job.sequence.kv_start + block * G.KEYS)
            else:
                first = _WINDOW - (step % (_WINDOW // BOXES) + 1) * BOXES
                if first == _WINDOW - BOXES:
                    _look_up(window, call, job, (block + 1) * BOXES - _WINDOW, BOX, G, PAGE_SIZE)
                _gather(keys, count, k_source, window, first, job.head, block * G.KEYS, PAGE_SIZE)
                _gather(values, count, v_source, window, first, job.head, block * G.KEYS, PAGE_SIZE)
            count += 1
        more = job.next != NONE
        number += 1


@gluon.jit
def _look_up(
    window: gl.shared_memory_descriptor,
    call: Call,
    job: Job,
    first_box: gl.tensor,
    BOX: gl.constexpr,
    G: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
) -> None:
    """Stages each box's page. One that the job does not need gets -1, which TMA reads as zeros, like any bad page."""
    key = (first_box + gl.arange(0, _WINDOW, gl.BlockedLayout([1], [32], [1], [0]))) * BOX
    used = (key >= job.first_block * G.KEYS) & (key < job.sequence.kv_len)
    if G.WINDOWED:
        used = used & (key + BOX > first_key(0, job.sequence, pinned_band(call)))
    pages = gl.load(entry(call.page_table, (job.request, key.to(gl.uint32) // PAGE_SIZE)), used, -1).to(gl.int32)
    thread_barrier()
    window.store(pages)
    thread_barrier()


@gluon.jit
def _copy_box(
    channel: Channel,
    count: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    source: tma.tensor_descriptor,
    box: gl.tensor,
    at: gl.tuple,
) -> None:
    for panel in gl.static_range(channel.buffers.shape[2] // PANEL):
        target = strip(channel, count, panel, box, source.block_shape[2], AS_BOX=True)
        tma_load(source, [at[0], at[1], at[2], panel * PANEL], barrier, target)


@gluon.jit
def _fill(
    channel: Channel, count: gl.tensor, source: tma.tensor_descriptor, outer: gl.tensor, head: gl.tensor, row: gl.tensor
) -> None:
    wait_handed_back(channel, count)
    _copy_box(channel, count, expect_copies(channel, count), source, 0, (outer, head, row))


@gluon.jit
def _gather(
    channel: Channel,
    count: gl.tensor,
    source: tma.tensor_descriptor,
    window: gl.shared_memory_descriptor,
    first: gl.tensor,
    head: gl.tensor,
    key: gl.tensor,
    PAGE_SIZE: gl.constexpr,
) -> None:
    BOX: gl.constexpr = source.block_shape[2]
    wait_handed_back(channel, count)
    barrier = expect_copies(channel, count)
    # Unrolled, the coordinates of all boxes overflow the uniform registers, and this warp falls behind.
    for box in range(pinned(channel.buffers.shape[1] // BOX)):
        keep_loop_rolled()
        row = 0 if PAGE_SIZE == BOX else ((key + box * BOX).to(gl.uint32) % PAGE_SIZE).to(gl.int32)
        _copy_box(channel, count, barrier, source, box, (word_of(window, first + box), head, row))
