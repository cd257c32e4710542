"""Tiles that come by TMA: their descriptors, their copies, and the clearing of rows that belong to someone else."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from rapt.kernels.hopper.channel import BOX_LAYOUT, PANEL, Channel, strip
from rapt.kernels.hopper.compat import thread_barrier, tma_load


def descriptor(tensor: Tensor, box_rows: int) -> TensorDescriptor:
    """Of an [outer, rows, heads, dim] view, addressed as (outer, head, row, column)."""
    outer, rows, heads, dim = tensor.shape
    # The stride of an axis of one entry may be anything, but TMA checks its alignment.
    strides = [stride if size > 1 else dim for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    shape, box = [outer, heads, rows, dim], [1, 1, box_rows, PANEL.value]
    return TensorDescriptor(tensor, shape, [strides[0], strides[2], strides[1], 1], box, BOX_LAYOUT.value)


@gluon.jit
def copy_box(
    channel: Channel,
    count: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    source: tma.tensor_descriptor,
    box: gl.tensor,
    at: gl.tuple,
) -> None:
    """Fills a buffer's box-th run of rows from (outer, head, row). What lies outside the tensor arrives as zeros."""
    for panel in gl.static_range(channel.buffers.shape[2] // PANEL):
        target = strip(channel, count, panel, box, source.block_shape[2], AS_BOX=True)
        tma_load(source, [at[0], at[1], at[2], panel * PANEL], barrier, target)


@gluon.jit
def clear_rows_outside(channel: Channel, count: gl.tensor, first: gl.tensor, end: gl.tensor) -> None:
    """Zeroes all of a full buffer but rows `first` to `end`: a zero weight would not stop their NaN."""
    ROWS: gl.constexpr = 4 * gl.num_warps()
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    for index in range(channel.buffers.shape[1] // ROWS):
        top = index * ROWS
        if (top < first) | (top + ROWS > end):
            row = top + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
            for panel in gl.static_range(channel.buffers.shape[2] // PANEL):
                rows = strip(channel, count, panel, index, ROWS)
                rows.store(gl.where((row >= first) & (row < end), rows.load(LAYOUT), 0.0))
    fence_async_shared()
    thread_barrier()
