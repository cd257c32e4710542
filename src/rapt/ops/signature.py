"""All that a call's validation and decisions follow from, read in as little time as Python allows.

The *key* is hashed: types, scalars, alignments, which tensors start at the same address and, but in a plan, shapes. The
rest seldom differs under one key, and is quicker to compare than to hash: see `matcher`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from operator import attrgetter, itemgetter, or_
from types import NoneType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from rapt.problem.memory import VECTOR_BYTES
from rapt.problem.tracing import is_recorded_or_transformed

Key = tuple[Any, ...]

_TENSORS, _SCALARS, _SEQUENCES = {Tensor, Parameter}, {bool, int, float, str}, {tuple, list}
_BOUNDS = {int, NoneType}
_shape, _address = attrgetter("shape"), Tensor.data_ptr
# What compiled PyTorch programs call in place of slower public functions. Rapt can do without any of it.
GUARDS: Any = getattr(getattr(torch._C, "_dynamo", None), "guards", None)


class _Form:
    """Where a call has which kind of argument. Types count, since 1 equals True and only one of them is a flag."""

    def __init__(self, tensors: list[int], scalars: list[int], sequences: list[int]) -> None:
        self.tensors, self.scalars, self.sequences = itemgetter(*tensors), itemgetter(*scalars), sequences


@lru_cache(maxsize=1024)
def _form(*kinds: type) -> _Form | None:
    tensors, scalars, sequences, absent = (
        [position for position, kind in enumerate(kinds) if kind in group]
        for group in (_TENSORS, _SCALARS, _SEQUENCES, {NoneType})
    )
    known = len(tensors + scalars + sequences + absent) == len(kinds)
    return _Form(tensors, scalars, sequences) if known and scalars and len(tensors) > 1 else None


def sign(arguments: tuple[Any, ...], kept: tuple[Tensor, ...]) -> tuple[Key, tuple[Tensor, ...], list[int]] | None:
    """The key, the tensors among the arguments, and the addresses of those and of `kept`. None for an unusual call."""
    if (form := _form(*map(type, arguments))) is None:
        return None
    tensors = form.tensors(arguments)
    try:
        addresses = [*map(_address, tensors + kept)]
        key: Key = (form, is_grad_enabled(), form.scalars(arguments))
        if not kept:  # a plan's shapes are fixed, but for the number of pages
            key += tuple(map(_shape, tensors))
    except RuntimeError:  # a tensor without an address or without a shape
        return None
    if reduce(or_, addresses) % VECTOR_BYTES or len({0, *addresses}) <= len(addresses):
        key += (*[address % VECTOR_BYTES if address else -1 for address in addresses], *map(addresses.index, addresses))
    for position in form.sequences:
        if not _BOUNDS.issuperset(map(type, arguments[position])):
            return None
        key += (tuple(arguments[position]),)
    return key, tensors, addresses


def matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells whether other tensors have these ones' shapes, strides, dtypes, devices and flags. It holds no tensor."""
    # PyTorch's check is four times as quick, but fails whenever a tensor is given twice.
    if hasattr(GUARDS, "TensorGuards") and len(set(map(id, tensors))) == len(tensors):
        sizes, strides = [list(tensor.shape) for tensor in tensors], [list(tensor.stride()) for tensor in tensors]
        return GUARDS.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    expected = _facts(tensors)
    # PyTorch's check also fails under a tracer or a transform, whose dispatch keys it compares.
    return lambda *others: not is_recorded_or_transformed() and _facts(others) == expected


def _facts(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg()) for x in tensors]
