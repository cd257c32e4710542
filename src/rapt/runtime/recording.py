"""Notes what a call launches: for `ops.replay` to launch the same again, or for `ops.start_up` to compile it first."""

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


class Request(NamedTuple):
    kernel: Any  # Triton's JITFunction
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


@dataclass
class Recording:
    launches: list[Launch] = field(default_factory=list)
    scratch: Tensor | None = None  # if the call allocated it


_current: ContextVar[Recording | None] = ContextVar("recording", default=None)
_rehearsed: ContextVar[list[Request] | None] = ContextVar("rehearsal", default=None)


@contextmanager
def recording() -> Iterator[Recording]:
    notes = Recording()
    token = _current.set(notes)
    try:
        yield notes
    finally:
        _current.reset(token)


@contextmanager
def rehearsal() -> Iterator[list[Request]]:
    """Gathers launches in place of making them."""
    requests: list[Request] = []
    token = _rehearsed.set(requests)
    try:
        yield requests
    finally:
        _rehearsed.reset(token)


def note_scratch(buffer: Tensor) -> Tensor:
    if (notes := _current.get()) is not None:
        notes.scratch = buffer
    return buffer
