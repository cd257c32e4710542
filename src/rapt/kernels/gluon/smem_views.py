"""Parts of a pipeline's buffers, and other shapes for them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.gluon.pipeline import PANEL, SWIZZLED, VECTOR, Pipeline, stage_of
from rapt.runtime.gluon_compat import reinterpret


@gluon.constexpr_function
def swizzled(axes: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, 16, rank=axes)


@gluon.jit
def statistic(
    pipeline: Pipeline, count: gl.tensor, which: gl.tensor, ROWS: gl.constexpr
) -> gl.shared_memory_descriptor:
    KINDS: gl.constexpr = pipeline.buffers.shape[1] // ROWS
    VECTORS: gl.constexpr = KINDS * pipeline.buffers.shape[0]
    vectors = reinterpret(pipeline.buffers, (gl.constexpr(VECTORS), gl.constexpr(ROWS)), VECTOR)
    return vectors.index(KINDS * stage_of(pipeline, count) + which)


@gluon.jit
def as_box(pipeline: Pipeline, count: gl.tensor) -> gl.shared_memory_descriptor:
    """A buffer with the two leading axes of one entry that a TMA box has."""
    SHAPE: gl.constexpr = _boxes_shape(pipeline.buffers.shape)
    return reinterpret(pipeline.buffers, SHAPE, swizzled(4)).index(stage_of(pipeline, count))


@gluon.constexpr_function
def _boxes_shape(shape: list[int]) -> list[int]:
    return [shape[0], 1, 1, shape[1], shape[2]]


@gluon.constexpr_function
def _strips_shape(strips: int, rows: int, axes: int) -> list[int]:
    return [strips, *[1] * (axes - 2), rows, PANEL.value]


@gluon.jit
def strip(
    pipeline: Pipeline, count: gl.tensor, panel: gl.tensor, index: gl.tensor, ROWS: gl.constexpr, AXES: gl.constexpr = 2
) -> gl.shared_memory_descriptor:
    """The index-th run of ROWS rows in one panel of a buffer, with leading axes of one entry up to AXES."""
    STRIPS: gl.constexpr = pipeline.buffers.shape[1] // ROWS
    PANELS: gl.constexpr = pipeline.buffers.shape[2] // PANEL
    ALL: gl.constexpr = pipeline.buffers.shape[0] * PANELS * STRIPS
    SHAPE: gl.constexpr = _strips_shape(ALL, ROWS, AXES)
    strips = reinterpret(pipeline.buffers, SHAPE, swizzled(AXES))
    return strips.index((stage_of(pipeline, count) * PANELS + panel) * STRIPS + index)


@gluon.jit
def wide_strip(
    parts: gl.tuple, count: gl.tensor, INDEX: gl.constexpr, index: gl.tensor, ROWS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A `strip` in the INDEX-th panel of a `widened` pipeline."""
    PANELS: gl.constexpr = parts[0].buffers.shape[2] // PANEL
    return strip(parts[INDEX // PANELS], count, INDEX - INDEX // PANELS * PANELS, index, ROWS)


@gluon.jit
def columns_of(
    pipeline: Pipeline, count: gl.tensor, INDEX: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The INDEX-th run of COLUMNS columns of a buffer, which is a run of whole panels."""
    return run_of_columns(pipeline, stage_of(pipeline, count), INDEX, COLUMNS)


@gluon.jit
def run_of_columns(
    pipeline: Pipeline, stage: gl.tensor, INDEX: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """`columns_of` the buffer in a given stage."""
    RUNS: gl.constexpr = pipeline.buffers.shape[2] // COLUMNS
    SHAPE: gl.constexpr = _runs_shape(pipeline.buffers.shape, RUNS)
    return reinterpret(pipeline.buffers, SHAPE, SWIZZLED).index(RUNS * stage + INDEX)


@gluon.constexpr_function
def _runs_shape(shape: list[int], runs: int) -> list[int]:
    return [runs * shape[0], shape[1], shape[2] // runs]
