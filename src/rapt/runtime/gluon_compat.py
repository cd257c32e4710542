"""All that differs between Gluon versions, in name or in meaning."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, tma, warpgroup_mma_wait

from rapt.runtime.releases import triton_is_before

thread_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

_PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))
_FENCES_PRODUCTS = gl.constexpr(not triton_is_before(3, 7))
# From 3.9 on, ptxas 13 assembles Hopper's code, and spills where ptxas 12 has registers to spare.
SPILLS_SOONER = gl.constexpr(not triton_is_before(3, 9))


@gluon.jit
def reinterpret(
    memory: gl.shared_memory_descriptor, SHAPE: gl.constexpr, LAYOUT: gl.constexpr, DTYPE: gl.constexpr = None
) -> gl.shared_memory_descriptor:
    ELEMENT: gl.constexpr = memory.dtype if DTYPE is None else DTYPE
    if _PUBLIC_REINTERPRET:
        result = memory.reinterpret(ELEMENT, SHAPE, LAYOUT)
    else:
        result = memory._reinterpret(ELEMENT, SHAPE, LAYOUT)
    return result


@builtin
def _tma_reduce_add(
    target: tma.tensor_descriptor, at: gl.tuple, source: gl.shared_memory_descriptor, _semantic: Any = None
) -> None:
    """Older Gluon can lower this instruction on Hopper, but has no name for it."""
    at = _semantic._convert_to_ir_values(at, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, target.handle, at, source.handle)


tma_add = getattr(tma, "async_atomic_add", _tma_reduce_add)


@builtin
def _local_mma_wait(outstanding: int, deps: gl.tuple, _semantic: Any = None) -> Any:
    """Newer Gluon follows a wait with a barrier for all of a partition's warpgroups, unless it bears this mark."""
    results = warpgroup_mma_wait(outstanding, deps, _semantic=_semantic)
    first = results if len(deps) == 1 else results[0]
    first.handle.set_attr("warpGroupLocal", _semantic.builder.get_unit_attr())
    return results


# Waits for this warpgroup's products only. Those of another may still be reading shared memory.
own_mma_wait = _local_mma_wait if not triton_is_before(3, 9) else warpgroup_mma_wait


@gluon.jit
def forestall_fence() -> None:
    """After a rare store to a buffer that a loop's products read. Newer Gluon would otherwise fence in every step."""
    if _FENCES_PRODUCTS:
        fence_async_shared()
