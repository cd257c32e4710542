"""Every Gluon name that differs between Triton versions."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

thread_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

_PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


@gluon.jit
def reinterpret(
    memory: gl.shared_memory_descriptor, SHAPE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.shared_memory_descriptor:
    if _PUBLIC_REINTERPRET:
        result = memory.reinterpret(memory.dtype, SHAPE, LAYOUT)
    else:
        result = memory._reinterpret(memory.dtype, SHAPE, LAYOUT)
    return result


@builtin
def _tma_reduce_add(
    target: tma.tensor_descriptor, at: gl.tuple, source: gl.shared_memory_descriptor, _semantic: Any = None
) -> None:
    """Older Gluon can lower this instruction on Hopper, but has no name for it."""
    at = _semantic._convert_to_ir_values(at, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, target.handle, at, source.handle)


tma_add = getattr(tma, "async_atomic_add", _tma_reduce_add)
