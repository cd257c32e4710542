"""Tiles that come by TMA: their descriptors and their copies."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from rapt.kernels.gluon.pipeline import PANEL
from rapt.kernels.gluon.smem_views import strip, swizzled
from rapt.runtime.gluon_compat import tma_load


def _strides(tensor: Tensor) -> list[int]:
    """The stride of an axis of one entry may be anything, but TMA checks its alignment."""
    return [stride if size > 1 else PANEL.value for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def descriptor(tensor: Tensor, box_rows: int, box_columns: int = PANEL.value) -> TensorDescriptor:
    """TMA descriptor of an [outer, rows, heads, dim] view, addressed as (outer, head, row)."""
    (outer, rows, heads, dim), strides = tensor.shape, _strides(tensor)
    shape, box = [outer, heads, rows, dim], [1, 1, box_rows, box_columns]
    return TensorDescriptor(tensor, shape, [strides[0], strides[2], strides[1], 1], box, swizzled(4))


def bias_descriptor(bias: Tensor, box_rows: int) -> TensorDescriptor:
    """TMA descriptor of an expanded [batch, heads, tokens, keys] view. An axis that is broadcast keeps one entry."""
    stored = bias[: None if bias.stride(0) else 1, : None if bias.stride(1) else 1]
    return descriptor(stored.transpose(1, 2), box_rows)


def bounded_descriptor(tensor: Tensor, box_rows: int) -> TensorDescriptor:
    """TMA descriptor for boxes that hold any number of rows and otherwise zeros: see `bounded_box`.

    TMA only clears what lies outside an axis. So one axis picks the first row, and another counts from that row on,
    and is entered below zero. The zeros cannot come last, for that needs a base address before the tensor's, and TMA
    reads at the base address for every row that it clears.
    """
    (outer, rows, heads, dim), strides = tensor.shape, _strides(tensor)
    shape, box = [outer, heads, rows, box_rows, dim], [1, 1, 1, box_rows, PANEL.value]
    return TensorDescriptor(tensor, shape, [strides[0], strides[2], strides[1], strides[1], 1], box, swizzled(5))


@gluon.jit
def bounded_box(
    source: tma.tensor_descriptor, request: gl.tensor, head: gl.tensor, row: gl.tensor, rows: gl.tensor
) -> gl.tuple:
    """The place of a box that ends with up to `rows` rows from `row` on, after zeros."""
    BOX: gl.constexpr = source.block_shape[3]
    return gl.minimum(request, source.shape[0] - 1), head, row, gl.minimum(gl.maximum(rows, 0), BOX) - BOX


@gluon.jit
def copy_box(
    parts: gl.tuple,
    count: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    source: tma.tensor_descriptor,
    box: gl.tensor,
    at: gl.tuple,
    first_column: gl.tensor = 0,
) -> None:
    """Fills a buffer's box-th run of rows from the place `at`. What lies outside the tensor arrives as zeros."""
    for part in gl.static_range(len(parts)):
        for panel in gl.static_range(parts[part].buffers.shape[2] // PANEL):
            target = strip(parts[part], count, panel, box, source.block_shape[len(at) - 1], len(at) + 1)
            column = first_column + part * parts[0].buffers.shape[2] + panel * PANEL
            tma_load(source, at + (gl.to_tensor(column),), barrier, target)  # noqa: RUF005
