"""Tensors that are only an address, sizes and strides, which may be symbols, with the views that host code takes."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.problem.memory import VECTOR_BYTES
from rapt.runtime.replay.symbols import Named, Symbol, Untraceable

_NOTHING = torch.empty(0, device="meta")


class Memory(NamedTuple):
    """One of a call's tensors, or one that it allocates."""

    name: str
    address: Symbol
    residue: int  # of its address, modulo VECTOR_BYTES; part of the call's form
    device: torch.device
    trace: Any  # the `Trace` that allocates and takes steps


class _Address(Symbol):
    __slots__ = ("residue",)
    residue: int

    def __mod__(self, divisor: int) -> int:
        return self.residue % divisor if divisor == VECTOR_BYTES else Symbol.__mod__(self, divisor)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class TracedTensor(Tensor, Named):
    """Any operation that is not defined here ends the trace."""

    memory: Memory
    offset: int  # in bytes
    is_whole: bool  # it is the tensor that `memory` names, and no view of that
    _strides: tuple[int, ...]
    # Plain attributes, in place of Tensor's properties.
    shape: Any = ()
    dtype: Any = None
    requires_grad = is_meta = is_nested = False
    layout = torch.strided

    @staticmethod
    def make(
        memory: Memory, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int | None = None
    ) -> "TracedTensor":
        tensor = Tensor._make_subclass(TracedTensor, _NOTHING)
        tensor.memory, tensor.shape, tensor._strides, tensor.dtype = memory, tuple(shape), tuple(strides), dtype
        tensor.offset, tensor.is_whole = 0 if offset is None else offset, offset is None
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.empty_like and not kwargs:
            return args[0]._empty_like(args[0].dtype)
        raise Untraceable(f"{getattr(function, '__name__', function)} was called on a tensor")

    def spelling(self) -> str:
        if not self.is_whole:
            raise Untraceable("a view was needed as a tensor of its own")
        return self.memory.name

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedTensor({list(self.shape)}, {self.dtype})"

    device: Any = property(lambda self: self.memory.device)
    ndim: Any = property(lambda self: len(self.shape))
    itemsize: Any = property(lambda self: self.dtype.itemsize)
    nbytes: Any = property(lambda self: self.numel() * self.itemsize)

    def is_neg(self) -> bool:
        return False

    _is_zerotensor = is_neg

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def data_ptr(self) -> Any:
        symbol = self.memory.address + self.offset
        address = _Address(symbol.source, symbol.name, symbol.value, symbol.stage)
        address.residue = self.memory.residue + self.offset
        return address

    def is_contiguous(self) -> bool:  # type: ignore[override]
        axes = zip(self.shape, self._strides, contiguous_strides(self.shape), strict=True)
        return all(stride == dense or size == 1 for size, stride, dense in axes) or self.numel() == 0

    def new_empty(self, size: Any, *, dtype: torch.dtype | None = None) -> "TracedTensor":  # type: ignore[override]
        shape = (size,) if isinstance(size, int) else tuple(size)
        return self.memory.trace.allocate(self.device, shape, contiguous_strides(shape), dtype or self.dtype)

    def _empty_like(self, dtype: torch.dtype) -> "TracedTensor":
        """Dense, with the axes in the order of the strides."""
        order = sorted(range(self.ndim), key=lambda axis: -self._strides[axis])
        steps = [self._strides[axis] for axis in order if self.shape[axis] != 1]
        if any(outer == inner for outer, inner in pairwise([*steps, 0])):
            raise Untraceable("PyTorch has rules of its own for the axis order of a tensor that overlaps itself")
        strides = dict(zip(order, contiguous_strides([self.shape[axis] for axis in order]), strict=True))
        return self.memory.trace.allocate(self.device, self.shape, [strides[axis] for axis in range(self.ndim)], dtype)

    def contiguous(self) -> "TracedTensor":  # type: ignore[override]
        return self if self.is_contiguous() else self._copied(self.new_empty(self.shape))

    def to(self, dtype: torch.dtype) -> "TracedTensor":  # type: ignore[override]
        return self if dtype == self.dtype else self._copied(self._empty_like(dtype))

    def _copied(self, target: "TracedTensor") -> "TracedTensor":
        self.memory.trace.step(Tensor.copy_, (target, self))
        return target

    def zero_(self) -> "TracedTensor":
        if self.is_whole:
            self.memory.trace.step(Tensor.zero_, (self,))
        elif self.is_contiguous():
            whole = self.make(self.memory, (), (), self.dtype)
            self.memory.trace.step(_zero_bytes, (whole, self.offset, self.nbytes))
        else:
            raise Untraceable("a view with gaps was cleared")
        return self

    def as_strided(self, size: Sequence[int], stride: Sequence[int]) -> "TracedTensor":  # type: ignore[override]
        return self._view(size, stride)

    def _view(self, shape: Sequence[int], strides: Sequence[int], skipped: int = 0) -> "TracedTensor":
        return self.make(self.memory, shape, strides, self.dtype, self.offset + skipped * self.itemsize)

    def view(self, *target: Any) -> "TracedTensor":
        if isinstance(dtype := target[0], torch.dtype) and dtype.itemsize == self.itemsize:
            return self.make(self.memory, self.shape, self._strides, dtype, self.offset)
        if not self.is_contiguous():
            raise Untraceable("a tensor that is not contiguous was viewed in another shape")
        if isinstance(dtype, torch.dtype):
            shape = [*self.shape[:-1], self.shape[-1] * self.itemsize // dtype.itemsize]
        else:
            shape, dtype = list(target[0] if isinstance(target[0], tuple | list) else target), self.dtype
            known = [size for size in shape if not _is_minus_one(size)]
            shape = [self.numel() // math.prod(known) if _is_minus_one(size) else size for size in shape]
        return self.make(self.memory, shape, contiguous_strides(shape), dtype, self.offset)

    def transpose(self, first: int, second: int) -> "TracedTensor":  # type: ignore[override]
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self._view([self.shape[axis] for axis in order], [self._strides[axis] for axis in order])

    def unsqueeze(self, dim: int) -> "TracedTensor":
        return self[(*[slice(None)] * (dim % (self.ndim + 1)), None)]

    def unbind(self, dim: int) -> tuple["TracedTensor", ...]:  # type: ignore[override]
        return tuple(self[(*[slice(None)] * dim, index)] for index in range(self.shape[dim]))

    def expand(self, *target: Any) -> "TracedTensor":  # type: ignore[override]
        target = tuple(target[0]) if isinstance(target[0], tuple | list) else target
        padded = self[(None,) * (len(target) - self.ndim)]
        shape = [own if _is_minus_one(size) else size for own, size in zip(padded.shape, target, strict=True)]
        axes = zip(padded.shape, shape, padded.stride(), strict=True)
        return self._view(shape, [stride if own == size else 0 for own, size, stride in axes])

    def __getitem__(self, index: Any) -> "TracedTensor":
        items = list(index) if isinstance(index, tuple) else [index]
        rest = [slice(None)] * (self.ndim - sum(item is not None and item is not ... for item in items))
        at = next((place for place, item in enumerate(items) if item is ...), len(items))
        items[at : at + 1] = rest
        axes, strides, added, skipped = zip(self.shape, self._strides, strict=True), [], [], 0
        shape: list[int] = []
        for item in items:
            size, stride = (1, 1) if item is None else next(axes)
            if isinstance(item, int) and 0 <= item < size:
                skipped += item * stride
                continue
            if item is None:
                added.append(len(shape))
            else:
                start, end = _bounds(item, size)
                size, skipped = end - start, skipped + (0 if item.start is None else start * stride)
            shape.append(size)
            strides.append(stride)
        for axis in reversed(added):
            if axis + 1 < len(shape):  # as PyTorch does it
                strides[axis] = shape[axis + 1] * strides[axis + 1]
        return self._view(shape, strides, skipped)


def _zero_bytes(tensor: Tensor, offset: int, count: int) -> None:
    start = int(tensor.storage_offset()) * tensor.itemsize + offset
    tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage(), start, (count,), (1,)).zero_()


def _is_minus_one(size: int) -> bool:
    return type(size) is int and size == -1


def _bounds(item: object, size: int) -> tuple[int, int]:
    if not isinstance(item, slice) or item.step is not None:
        raise Untraceable(f"a tensor was indexed with {item!r}")

    def place(given: int) -> int:
        return max(given + size, 0) if given < 0 else min(given, size)

    start, end = 0 if item.start is None else place(item.start), size if item.stop is None else place(item.stop)
    return start, end if item.start is None else max(start, end)
