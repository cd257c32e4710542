"""Notes what a call launches, so that `ops.replay` can launch the same again without deciding anything."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor


class Launch(NamedTuple):
    kernel: Any  # Triton's CompiledKernel
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]


@dataclass
class Recording:
    launches: list[Launch] = field(default_factory=list)
    scratch: Tensor | None = None  # if the call allocated it


_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def recording() -> Iterator[Recording]:
    notes = Recording()
    token = _current.set(notes)
    try:
        yield notes
    finally:
        _current.reset(token)


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """`kernel[grid](...)`, with all of the kernel's arguments by position.

    A forward pass must do all its work on the device through this, since nothing else is replayed.
    """
    compiled = kernel[grid](*arguments, **options)
    if (notes := _current.get()) is not None:
        notes.launches.append(Launch(compiled, grid, arguments))


def note_scratch(buffer: Tensor) -> Tensor:
    if (notes := _current.get()) is not None:
        notes.scratch = buffer
    return buffer
