"""The steps of the producer warpgroup, which loads Q and K. It waits only for a free buffer, never for a copy."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.gluon.pipeline import PANEL, buffer, producer_acquire, producer_commit_cp_async
from rapt.kernels.gluon.ptx import aligned_rows
from rapt.kernels.hopper.mla.common.pipelines import V_DIM
from rapt.runtime.gluon_compat import async_load

# Eight threads copy a cache line of one row.
_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_PREFETCHES = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))
COPIED_ROW = gl.constexpr(gl.SliceLayout(1, _LINES.value))
PREFETCHED_ROW = gl.constexpr(gl.SliceLayout(1, _PREFETCHES.value))


@gluon.jit
def copy_rows(parts: gl.tuple, count: gl.tensor, starts: gl.tensor, real: gl.tensor) -> None:
    """Copies a block of rows. Those that are not real are filled with zeros: a zero weight would not stop a NaN."""
    starts = aligned_rows(starts)
    producer_acquire(parts[0], count)
    for chunk in gl.static_range(len(parts)):
        target = buffer(parts[chunk], count)
        columns = chunk * V_DIM + gl.arange(0, target.shape[1], gl.SliceLayout(0, _LINES))
        async_load(target, starts + columns[None, :], real[:, None])
    producer_commit_cp_async(parts[0], count)


@gluon.jit
def prefetch_queries(starts: gl.tensor) -> None:
    """Prefetches Q into L2. Its one buffer is free only when it is already needed."""
    lines = gl.arange(0, V_DIM // PANEL, gl.SliceLayout(0, _PREFETCHES)) * PANEL
    pointers = starts[:, None] + lines[None, :]
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], gl.int32, False, 1)
