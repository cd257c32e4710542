"""Fills Triton's cache with a model's kernels: lists them without compiling, then compiles each in some process."""

import multiprocessing
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import NamedTuple

from rapt.dispatch.self_check import root_cause
from rapt.problem.hardware import Hardware
from rapt.tuning.absent import absent_gpu
from rapt.tuning.steps import Model, Part, Step, steps, take


class Kernel(NamedTuple):
    function: str
    key: str
    step: Step  # the first that launches it


class Compiled(NamedTuple):
    kernel: Kernel
    seconds: float
    fault: str | None = None


def needed_kernels(model: Model, parts: Collection[Part], hardware: Hardware) -> list[Kernel]:
    """Raises what the calls would raise."""
    kernels: dict[str, Kernel] = {}
    with absent_gpu(hardware, wanted=lambda launch: False) as launches:
        for step in steps(model, parts):
            take(model, step)
            for launch in launches:
                kernels.setdefault(launch.key, Kernel(launch.function, launch.key, step))
            launches.clear()
    return list(kernels.values())


def compile_kernel(model: Model, hardware: Hardware, kernel: Kernel) -> Compiled:
    start = time.perf_counter()
    try:
        with absent_gpu(hardware, wanted=lambda launch: launch.key == kernel.key) as launches:
            take(model, kernel.step)
        binary = {launch.key: launch.kernel for launch in launches}[kernel.key]
        if hardware.index is not None:
            from triton.runtime import driver

            # Some releases also build a C launcher for each signature, which needs the real driver's library.
            driver.active.launcher_cls(binary.src, binary.metadata)
    except Exception as error:  # as text, since Triton's errors do not all survive the trip between processes
        return Compiled(kernel, time.perf_counter() - start, root_cause(error))
    return Compiled(kernel, time.perf_counter() - start)


def compile_kernels(model: Model, hardware: Hardware, kernels: Sequence[Kernel], jobs: int) -> Iterator[Compiled]:
    """As each is done."""
    if min(jobs, len(kernels)) <= 1:
        yield from (compile_kernel(model, hardware, kernel) for kernel in kernels)
        return
    # A forked child could use neither CUDA nor the parent's threads.
    pool = ProcessPoolExecutor(min(jobs, len(kernels)), multiprocessing.get_context("spawn"))
    try:
        futures = [pool.submit(compile_kernel, model, hardware, kernel) for kernel in kernels]
        yield from (future.result() for future in as_completed(futures))
    finally:
        pool.shutdown(cancel_futures=True)
