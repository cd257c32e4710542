"""The warps that move the forward kernel's data: one for keys and values, and one for each consumer's rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, tma

from rapt.kernels.common.arguments import View, entry, locate
from rapt.kernels.common.call import Call
from rapt.kernels.common.mask import first_key
from rapt.kernels.common.results import tile_rows
from rapt.kernels.common.work import NONE, Cursor, Job, first_cursor, job_at
from rapt.kernels.hopper.channel import PANEL, Channel, expect_copies, publish, strip, wait_empty
from rapt.kernels.hopper.compat import async_load, thread_barrier, tma_load

_STRIP_ROWS = gl.constexpr(8)
_STRIP = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0]))


@gluon.jit
def stream_keys(
    call: Call,
    k_source: tma.tensor_descriptor,
    v_source: tma.tensor_descriptor,
    keys: Channel,
    values: Channel,
    G: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
) -> None:
    """Feeds each job's blocks, last to first."""
    cursor = first_cursor(call.work)
    count = 0
    while cursor.index != NONE:
        job = job_at(call.work, cursor, call.band, G)
        for step in range(job.end_block - job.first_block):
            boxes = _boxes(call, job, (job.end_block - 1 - step) * G.KEYS, k_source, G, PAGE_SIZE)
            _fill(keys, count, k_source, job.head, boxes)
            _fill(values, count, v_source, job.head, boxes)
            count += 1
        cursor = job.next


@gluon.jit
def _boxes(
    call: Call, job: Job, key: gl.tensor, source: tma.tensor_descriptor, G: gl.constexpr, PAGE_SIZE: gl.constexpr
) -> gl.tuple:
    """The (batch entry or page, row) of each TMA box of a block. A box outside the tensor arrives as zeros."""
    sequence = job.sequence
    if call.page_table is None:
        boxes = ((gl.minimum(job.request, source.shape[0] - 1), sequence.kv_start + key),)
    else:
        BOX: gl.constexpr = source.block_shape[2]
        oldest = first_key(0, sequence, call.band)
        boxes = ()
        for box in gl.static_range(G.KEYS // BOX):
            start = key + box * BOX
            used = start < sequence.kv_len
            if G.WINDOWED:
                used = used & (start + BOX > oldest)
            page = gl.load(entry(call.page_table, (job.request, start.to(gl.uint32) // PAGE_SIZE)), used, -1)
            row = 0 if PAGE_SIZE == BOX else (start.to(gl.uint32) % PAGE_SIZE).to(gl.int32)
            boxes = boxes + ((page.to(gl.int32), row),)  # noqa: RUF005
    return boxes


@gluon.jit
def _fill(channel: Channel, count: gl.tensor, source: tma.tensor_descriptor, head: gl.tensor, boxes: gl.tuple) -> None:
    wait_empty(channel, count)
    barrier = expect_copies(channel, count)
    for box in gl.static_range(len(boxes)):
        for panel in gl.static_range(channel.buffers.shape[2] // PANEL):
            target = strip(channel, count, panel, box, source.block_shape[2], AS_BOX=True)
            tma_load(source, [boxes[box][0], head, boxes[box][1], panel * PANEL], barrier, target)


@gluon.jit
def move_rows(call: Call, tiles: Channel, WARPGROUP: gl.constexpr, G: gl.constexpr) -> None:
    """Brings a consumer its queries, and takes away the output that it leaves in the same buffer.

    Addressing each row by itself serves any group size, layout and ragged end, which TMA boxes would not.
    """
    STAGES: gl.constexpr = tiles.buffers.shape[0]
    loading = first_cursor(call.work)
    storing = loading
    count = 0
    while storing.index != NONE:
        if count >= STAGES:
            storing = _store_output(call, tiles, count, storing, WARPGROUP, G)
        if loading.index != NONE:
            loading = _load_queries(call, tiles, count, loading, WARPGROUP, G)
        count += 1


@gluon.jit
def _strip_pointers(tensor: View, job: Job, row: gl.tensor, G: gl.constexpr) -> gl.tuple:
    rows = tile_rows(job.row, row + gl.arange(0, _STRIP_ROWS, gl.SliceLayout(1, _STRIP)), job.head, job.sequence, G)
    # The pipeline's rules promise 16-byte alignment, which Triton only infers from strides of 16 elements.
    starts = gl.multiple_of(locate(tensor, job.request, job.sequence.q_start + rows.token, rows.head), 16)
    return starts[:, None] + gl.arange(0, PANEL, gl.SliceLayout(0, _STRIP))[None, :], rows.real[:, None]


@gluon.jit
def _load_queries(
    call: Call, tiles: Channel, count: gl.tensor, cursor: Cursor, WARPGROUP: gl.constexpr, G: gl.constexpr
) -> Cursor:
    ROWS: gl.constexpr = tiles.buffers.shape[1]
    job = job_at(call.work, cursor, call.band, G)
    for index in range(ROWS // _STRIP_ROWS):
        pointers, real = _strip_pointers(call.q, job, WARPGROUP * ROWS + index * _STRIP_ROWS, G)
        for panel in gl.static_range(tiles.buffers.shape[2] // PANEL):
            target = strip(tiles, count, panel, index, _STRIP_ROWS)
            async_load(target, pointers + panel * PANEL, real)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    thread_barrier()
    publish(tiles, count)
    return job.next


@gluon.jit
def _store_output(
    call: Call, tiles: Channel, count: gl.tensor, cursor: Cursor, WARPGROUP: gl.constexpr, G: gl.constexpr
) -> Cursor:
    ROWS: gl.constexpr = tiles.buffers.shape[1]
    job = job_at(call.work, cursor, call.band, G)
    real_rows = gl.minimum(job.sequence.q_len * G.GROUP - job.row - WARPGROUP * ROWS, ROWS)
    strips = gl.where(job.slot == NONE, gl.cdiv(real_rows, _STRIP_ROWS), 0)
    wait_empty(tiles, count)
    for index in range(strips):
        pointers, real = _strip_pointers(call.results.out, job, WARPGROUP * ROWS + index * _STRIP_ROWS, G)
        for panel in gl.static_range(tiles.buffers.shape[2] // PANEL):
            source = strip(tiles, count, panel, index, _STRIP_ROWS)
            gl.store(pointers + panel * PANEL, source.load(_STRIP), real)
    return job.next
