"""Compiles the kernels that calls would launch on a GPU, which need not be there. Nothing runs.

    with absent_gpu(TARGETS["sm90"]) as launches:
        rapt.attention(q, k, v)  # CPU or meta tensors

The library's own launchers choose the configs and pass the arguments, so the binaries are those of a real call, and
Triton's cache keeps them for it. While this lasts, it holds for every thread of the process.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from rapt.problem.hardware import Hardware, standing_in


class Launch(NamedTuple):
    module: str
    function: str
    key: str  # equal for launches that share a binary, in any process
    grid: tuple[int, ...]
    kernel: Any  # Triton's CompiledKernel, unless it is neither wanted nor at hand

    @property
    def name(self) -> str:
        return f"{self.module}.{self.function}"


# By kernel hash, since Triton shows a key only until it has the kernel.
_KEYS: dict[str, str] = {}


class _Driver:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        arch = self._hardware.arch
        if self._hardware.is_amd:
            return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
        return GPUTarget("cuda", self._hardware.capability, 32)

    def get_current_device(self) -> str:
        # A kernel keeps its target and binaries by device, so each target needs a device of its own.
        return self._hardware.arch

    def get_current_stream(self, device: object = None) -> int:
        return 0


@contextmanager
def absent_gpu(
    hardware: Hardware, wanted: Callable[[Launch], bool] = lambda launch: True, record: type[Launch] = Launch
) -> Iterator[list[Launch]]:
    """Yields a list that gathers a `record` of every launch. Only those that are `wanted` are compiled."""
    from triton import knobs
    from triton.runtime import JITFunction, driver

    launches: list[Launch] = []
    real_run = JITFunction.run

    def compile_only(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        launch = record(function.module, function.__name__, "", tuple(grid), None)

        def skips(*, key: object, **_: object) -> bool:
            nonlocal launch
            launch = launch._replace(key=f"{launch.name}{key}")
            return not wanted(launch)

        with patch.object(knobs.runtime, "jit_cache_hook", skips):
            kernel = real_run(function, *args, grid=grid, warmup=True, **kwargs)
        if kernel is not None:
            launch = launch._replace(key=_KEYS.setdefault(kernel.hash, launch.key), kernel=kernel)
        launches.append(launch)
        return kernel

    with (
        standing_in(hardware),
        patch.object(driver, "_active", _Driver(hardware)),
        patch.object(JITFunction, "run", compile_only),
    ):
        yield launches
