"""Compiles a call's kernels side by side. Most of that work is native code or a child process, so threads will do."""

import copy
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from itertools import zip_longest
from threading import Lock
from typing import Any

import torch

from rapt.runtime.launch import on_device
from rapt.runtime.replay.symbols import concrete, map_leaves, pinned
from rapt.runtime.replay.tensors import TracedTensor
from rapt.runtime.replay.trace import Launch

_MOST_THREADS = 8


class Pointer:
    """As much of a tensor as Triton looks at."""

    def __init__(self, dtype: torch.dtype, address: int) -> None:
        self.dtype, self.address = dtype, address

    def data_ptr(self) -> int:
        return self.address

    def ptr_range(self) -> int:
        """For AMD, where a tensor of over 2 GiB gets a kernel of its own, at its launch."""
        return 0


def for_triton(value: Any) -> Any:
    """An argument's leaf, with the values of the traced run."""
    from triton.language import constexpr

    if isinstance(value, TracedTensor):
        return Pointer(value.dtype, concrete(value.data_ptr()))
    if isinstance(value, constexpr):
        return constexpr(pinned(value.value))
    if not hasattr(value, "block_shape"):  # no TMA descriptor
        return concrete(value)
    own = copy.copy(value)
    own.base, own.block_shape = for_triton(value.base), pinned(value.block_shape)
    own.shape, own.strides = concrete((value.shape, value.strides))
    return own


@lru_cache(maxsize=256)
def _lock_for(kernel: Any, form: str) -> Lock:
    """Triton would compile a binary in each thread that asks for it meanwhile."""
    return Lock()


def _outline(leaf: Any) -> Any:
    """Of an argument's leaf, most of what tells a kernel's binaries apart."""
    return getattr(leaf, "value", None) or getattr(leaf, "dtype", type(leaf))


def compile_together(launches: Sequence[Launch], device: torch.device) -> list[Any]:
    """Triton's CompiledKernel for each launch."""
    from triton.runtime import cache, driver

    def compile_one(launch: Launch, arguments: list[Any], options: dict[str, Any]) -> Any:
        with on_device(device), _lock_for(launch.kernel, repr(map_leaves(_outline, arguments))):
            binary = launch.kernel.run(*arguments, grid=(1,), warmup=True, **options)
            if binary.module is None:
                driver.active.launcher_cls(binary.src, binary.metadata)  # some releases build it in C, and cache it
        return binary

    tasks = [
        partial(
            compile_one,
            launch,
            map_leaves(for_triton, [*launch.arguments.values()]),
            {name: pinned(value) for name, value in launch.options.items()},
        )
        for launch in launches
    ]
    # Triton hashes its own library and builds its driver's helper, while the kernels are hashed.
    side_by_side([cache.triton_key, lambda: driver.active, lambda: [launch.kernel.cache_key for launch in launches]])
    return side_by_side(tasks)


def side_by_side(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """A task that fails in a thread runs again in this one: some Pythons cannot parse two sources at once."""
    futures: list[Future[Any]] = []
    # Triton's front end changes the warning filters, and threads can restore them in the wrong order.
    # Submitting fails where no thread is to be had, as after the main one has ended.
    with warnings.catch_warnings(), ThreadPoolExecutor(_MOST_THREADS) as pool, suppress(RuntimeError):
        futures.extend(pool.submit(task) for task in tasks if len(tasks) > 1)
    return [own.result() if own and not own.exception() else task() for task, own in zip_longest(tasks, futures)]
