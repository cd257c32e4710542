"""The one way in which Rapt launches a kernel."""

from functools import cache
from typing import Any

from rapt.runtime.recording import Launch, Request, _current, _rehearsed


@cache
def mend_triton() -> None:
    """Before the first kernel is hashed or interpreted."""
    from rapt.runtime import cache_keys, interpreter

    cache_keys.settle()
    interpreter.mend()


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """`kernel[grid](...)`, with all of the kernel's arguments by position.

    A forward pass must do all its work on the device through this, since nothing else is replayed.
    """
    mend_triton()
    if (requests := _rehearsed.get()) is not None:
        requests.append(Request(kernel, grid, arguments, options))
        return
    compiled = kernel[grid](*arguments, **options)
    if (notes := _current.get()) is not None:
        notes.launches.append(Launch(compiled, grid, arguments))
