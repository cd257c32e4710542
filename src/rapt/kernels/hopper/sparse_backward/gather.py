"""Copies of rows into shared memory, 16 bytes a thread, by the partition that then waits for them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from rapt.kernels.gluon.pipeline import PANEL
from rapt.kernels.gluon.ptx import aligned_rows
from rapt.kernels.hopper.mla.common.pipelines import V_DIM
from rapt.runtime.gluon_compat import async_load, thread_barrier


@gluon.constexpr_function
def lines(warps: int, run: int = 8) -> gl.BlockedLayout:
    """Eight threads take a cache line of one row."""
    return gl.BlockedLayout([1, run], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def copy_rows(parts: gl.tuple, starts: gl.tensor, real: gl.tensor) -> None:
    """Rows that are not real are filled with zeros: a zero weight would not stop a NaN."""
    for part in gl.static_range(len(parts)):
        target = parts[part].buffers.index(0)
        columns = part * V_DIM + gl.arange(0, target.shape[1], gl.SliceLayout(0, lines(gl.num_warps())))
        async_load(target, aligned_rows(starts) + columns[None, :], real[:, None])
    async_copy.commit_group()


@gluon.jit
def wait_for_copies() -> None:
    async_copy.wait_group(0)
    fence_async_shared()
    thread_barrier()


@gluon.jit
def prefetch_rows(starts: gl.tensor, real: gl.tensor) -> None:
    """Brings the first eight cache lines of each real row into L2."""
    LAYOUT: gl.constexpr = lines(gl.num_warps(), 1)
    ROW: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    starts, real = gl.convert_layout(starts, ROW, True), gl.convert_layout(real, ROW, True)
    pointers = starts[:, None] + gl.arange(0, 8, gl.SliceLayout(0, LAYOUT))[None, :] * PANEL
    PREFETCH: gl.constexpr = "@$2 prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(PREFETCH, "=r,l,b", [pointers, real[:, None]], gl.int32, False, 1)
