"""Tiles of 8-bit numbers in shared memory. They lie in panels of 128 columns, or in a single one of 64."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from rapt.kernels.gluon.pipeline import Pipeline, producer_expect_tx, stage_of, tile_layout
from rapt.runtime.gluon_compat import reinterpret, tma_load

BYTE_PANEL = gl.constexpr(128)


def byte_descriptor(tensor: Tensor, box_rows: int, columns: int) -> TensorDescriptor:
    """TMA descriptor of a view of four axes, for tiles of that many columns over the last two."""
    strides = [stride if size > 1 else 16 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    box = [1, 1, box_rows, min(columns, BYTE_PANEL.value)]
    return TensorDescriptor(tensor, list(tensor.shape), [*strides[:3], 1], box, tile_layout(8, columns, 4))


@gluon.constexpr_function
def _strips_shape(shape: list[int], rows: int, axes: int) -> list[int]:
    columns = min(shape[2], BYTE_PANEL.value)
    return [shape[0] * shape[1] * shape[2] // (rows * columns), *[1] * (axes - 2), rows, columns]


@gluon.jit
def byte_strip(
    pipeline: Pipeline, count: gl.tensor, panel: gl.tensor, index: gl.tensor, ROWS: gl.constexpr, AXES: gl.constexpr = 2
) -> gl.shared_memory_descriptor:
    """The index-th run of ROWS rows in one panel of a buffer, with leading axes of one entry up to AXES."""
    COLUMNS: gl.constexpr = pipeline.buffers.shape[2]
    STRIPS: gl.constexpr = pipeline.buffers.shape[1] // ROWS
    PANELS: gl.constexpr = max(COLUMNS // BYTE_PANEL, 1)
    SHAPE: gl.constexpr = _strips_shape(pipeline.buffers.shape, ROWS, AXES)
    strips = reinterpret(pipeline.buffers, SHAPE, tile_layout(8, COLUMNS, AXES))
    return strips.index((stage_of(pipeline, count) * PANELS + panel) * STRIPS + index)


@gluon.jit
def copy_byte_tile(pipeline: Pipeline, count: gl.tensor, source: tma.tensor_descriptor, at: gl.tuple) -> None:
    """Fills and commits an acquired buffer from the place `at`. What lies outside the tensor arrives as zeros."""
    barrier = producer_expect_tx((pipeline,), count)
    for panel in gl.static_range(max(pipeline.buffers.shape[2] // BYTE_PANEL, 1)):
        target = byte_strip(pipeline, count, panel, 0, pipeline.buffers.shape[1], 4)
        tma_load(source, (at[0], at[1], at[2], gl.to_tensor(at[3] + panel * BYTE_PANEL)), barrier, target)
