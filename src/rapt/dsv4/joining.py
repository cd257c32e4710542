"""Turns FlashMLA's lists, one for each pool and each with its lengths, into the one that `sparse_attention` takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.ops import registries
from rapt.ops.operation import Operation
from rapt.ops.runner import Call, Results, zero
from rapt.problem.dsv4.records import ListJoin, RowList
from rapt.problem.options import Options
from rapt.problem.spec import MAX_ROWS


def join_lists(first: RowList, second: RowList | None = None) -> Results:
    """Flat indices and their offsets. The caller has checked the tensors' types and shapes."""
    return _JOIN_LISTS((*first, *(second or (None, None, 0))), {})


class _Arguments(NamedTuple):
    indices: Tensor
    lengths: Tensor | None
    rows: int
    extra_indices: Tensor | None
    extra_lengths: Tensor | None
    extra_rows: int

    @property
    def tokens(self) -> int:
        return self.indices.shape[0] * self.indices.shape[1]

    @property
    def entries(self) -> int:
        return self.indices.numel() + (0 if self.extra_indices is None else self.extra_indices.numel())


def _describe(arguments: _Arguments, options: Options) -> Call:
    if arguments.entries > MAX_ROWS:
        raise ValueError(f"the indices have {arguments.entries} entries; there may be at most {MAX_ROWS}")
    parts = [RowList(*arguments[:3])]
    if arguments.extra_indices is not None:
        parts.append(RowList(arguments.extra_indices, *arguments[4:]))

    def operands(out: Tensor, offsets: Tensor) -> Results | None:
        if arguments.entries == 0:
            zero(offsets)
            return None
        return out, offsets

    return Call(ListJoin(tuple(parts)), arguments._asdict(), operands)


def _allocate(arguments: _Arguments, options: Options) -> Results:
    return tuple(arguments.indices.new_empty(n, dtype=torch.int32) for n in (arguments.entries, arguments.tokens + 1))


_JOIN_LISTS = Operation("join_lists", _Arguments, _describe, registries.JOIN_LISTS, _allocate, options=())
