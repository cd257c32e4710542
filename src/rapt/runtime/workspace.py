"""Scratch memory. An implementation has one layout routine, which runs twice: to add up its size, then to carve it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from rapt.runtime.replay.tensors import TracedTensor, contiguous_strides

# What a caller's buffer must meet, and all that any kernel needs.
BASE_ALIGNMENT = 16
# Regions start a whole number of cache lines from the base, so that two never share a line of an allocator's block.
REGION_ALIGNMENT = 128


class Region(NamedTuple):
    offset: int
    size: int


class Workspace:
    """Hands out consecutive regions of a uint8 buffer, whose contents are dirty. Without a buffer it only adds up."""

    def __init__(self, buffer: Tensor | None = None) -> None:
        self._buffer = buffer
        self.regions: dict[str, Region] = {}
        self.size = 0

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The next region as a contiguous tensor; one without memory while sizing."""
        if name in self.regions:
            raise ValueError(f"the workspace already has a region named {name!r}")
        offset = -(-self.size // REGION_ALIGNMENT) * REGION_ALIGNMENT
        end = offset + math.prod(shape) * dtype.itemsize
        if self._buffer is not None and end > self._buffer.numel():
            raise ValueError(f"workspace has {self._buffer.numel()} bytes, but region {name!r} ends at byte {end}")
        self.regions[name] = Region(offset, end - offset)
        self.size = end
        if self._buffer is None:
            return TracedTensor.make(cast(Any, None), shape, contiguous_strides(shape), dtype)
        return self._buffer[offset:end].view(dtype).view(shape)


def measure(layout: Callable[[Workspace], object]) -> int:
    """The bytes that `layout` takes. Allocates and launches nothing."""
    sizing = Workspace()
    layout(sizing)
    return sizing.size
