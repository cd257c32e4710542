"""Shortens the first call of a kind, by doing side by side what Triton would do in turn.

Most of that work is native code or a child process, so threads are enough.
A compiler's error is left for the call itself to meet.
"""

import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from rapt.dispatch.impl import Selection
from rapt.problem.hardware import Hardware
from rapt.runtime.recording import Request, rehearsal

_THREADS = 3  # a planned call's kernels
_started: set[tuple[Any, ...]] = set()


def claim_first(selection: Selection, is_planned: bool, hardware: Hardware) -> bool:
    """True once for each kind of call. A later one may still need a kernel of its own, and compiles that as usual."""
    problem = selection.problem
    kind = selection.pipeline.name, is_planned, problem.addressing, problem.dtype, problem.dim, problem.group, hardware
    if kind in _started or hardware.index is None or selection.pipeline.backend == "torch":
        return False
    _started.add(kind)
    return True


def compile_ahead(work: Callable[[], None], on_device: Callable[[], AbstractContextManager[Any]]) -> None:
    """Compiles the kernels that `work` would launch. Nothing runs."""
    from triton.runtime import cache, driver

    def compile_one(request: Request) -> None:
        with on_device():
            binary = request.kernel.run(*request.arguments, grid=request.grid, warmup=True, **request.options)
            if binary is not None and binary.module is None:
                driver.active.launcher_cls(binary.src, binary.metadata)  # some releases build it in C, and cache it

    # Triton's front end changes the warning filters, and threads can restore them in the wrong order.
    with warnings.catch_warnings(), ThreadPoolExecutor(_THREADS) as pool:
        # Triton hashes its own library and builds its driver's helper, while the kernels are imported and hashed.
        preludes = _start(pool, [cache.triton_key, lambda: driver.active])
        with rehearsal() as requests:
            work()
        for request in requests:
            _ = request.kernel.cache_key
        wait(preludes)
        # Waiting here lets the pool still join its threads after an interrupt.
        wait(_start(pool, [partial(compile_one, request) for request in requests]))


def _start(pool: ThreadPoolExecutor, tasks: list[Callable[[], object]]) -> list[Future[object]]:
    try:
        return [pool.submit(task) for task in tasks]
    except RuntimeError:  # no thread is to be had, as after the main one has ended
        return []
