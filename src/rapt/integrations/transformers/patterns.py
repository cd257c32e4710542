"""Reads a mask function's pattern by calling it on symbolic indices, so that it need not be evaluated for every pair.

The symbols know the few operations that windows, chunks and packing are written with. Any other gives no pattern.
`torch.compile` cannot look into a closure, but it can follow this call.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

MaskFunction = Callable[..., Any]


class Pattern(NamedTuple):
    """A token sees from `left` before it to `right` after it; None is unbounded. Tensors are [batch, tokens]."""

    left: int | None = None
    right: int | None = None
    chunked: bool = False  # and only within its chunk
    labels: tuple[Tensor, ...] = ()  # and only tokens with its own label in each of these
    positions: tuple[Tensor, ...] = ()  # what the window and the chunks count in, where that is not the index


def recognise(function: MaskFunction, has_overlay: bool) -> Pattern | None:
    """The function's pattern, or None if it has to be evaluated."""
    if function is masking_utils.causal_mask_function:
        return Pattern(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    if has_overlay and is_tracing():
        return None  # an operation that the symbols lack would break the graph, and labels could not be checked
    try:
        with _Lookups():
            result = function(_Index("batch"), _Symbol(), _Index("q"), _Index("kv"))
    except Exception:  # a real fault recurs when the function is evaluated
        return None
    return result.pattern if isinstance(result, _Condition) else None


class _Symbol:
    """A value of which nothing is known."""

    device = None

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no truth value")

    def __and__(self, other: object) -> "_Symbol":
        return _Symbol()

    __or__ = __sub__ = __floordiv__ = __le__ = __ge__ = __gt__ = __and__

    def __eq__(self, other: object) -> Any:
        return _Symbol()

    def __abs__(self) -> "_Symbol":
        return _Symbol()

    def to(self, device: object) -> "_Symbol":
        return self if device is None else _Symbol()

    def new_ones(self, shape: tuple[int, ...], dtype: torch.dtype) -> "_Symbol":
        return _Condition(Pattern()) if shape == () and dtype == torch.bool else _Symbol()

    def new_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> "_Symbol":
        return _Symbol()


class _Lookups(TorchFunctionMode):
    """Lets symbols index a tensor. The compiler would not ask the symbols themselves."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in ("__getitem__", "getitem"):
            return func(*args, **(kwargs or {}))
        table, indices = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
        sides = [x.side if isinstance(x, _Index) and x.table is None else None for x in indices]
        known = len(sides) == table.ndim and sides in (["batch"], ["batch", "q"], ["batch", "kv"])
        return _Index(indices[-1].side, table) if known else _Symbol()


class _Condition(_Symbol):
    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def __and__(self, other: object) -> _Symbol:
        if not isinstance(other, _Condition):
            return _Symbol()
        a, b = self.pattern, other.pattern
        left, right = _tighter(a.left, b.left), _tighter(a.right, b.right)
        return _Condition(Pattern(left, right, a.chunked or b.chunked, a.labels + b.labels, a.positions + b.positions))


def _tighter(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


class _Index(_Symbol):
    """The index of the batch entry, the query or the key, or a table's entry there."""

    def __init__(self, side: str, table: Tensor | None = None) -> None:
        self.side, self.table = side, table

    def pairs_with(self, other: Any) -> bool:
        """Whether these are the query's and the key's entries of one table."""
        alike = isinstance(other, _Index) and other.table is self.table
        return alike and (self.side, other.side) in (("q", "kv"), ("kv", "q"))

    def within(self, left: int | None, right: int | None, chunked: bool = False) -> _Condition:
        return _Condition(Pattern(left, right, chunked, (), () if self.table is None else (self.table,)))

    def __sub__(self, other: object) -> _Symbol:
        return _Difference(self, other)

    def __le__(self, other: object) -> _Symbol:  # kv <= q
        return self.within(None, 0) if self.side == "kv" and self.pairs_with(other) else _Symbol()

    def __ge__(self, other: object) -> _Symbol:  # q >= 0, which transformers writes for True
        return self.within(None, None) if isinstance(other, int) and other == 0 and self.side == "q" else _Symbol()

    def __gt__(self, other: object) -> _Symbol:  # kv > q - size
        if self.side == "kv" and isinstance(other, _Difference) and self.pairs_with(other.index):
            if isinstance(other.less, int) and other.less > 0:
                return self.within(other.less - 1, None)
        return _Symbol()

    def __eq__(self, other: object) -> Any:  # labels[batch, q] == labels[batch, kv]
        if self.table is not None and self.pairs_with(other):
            return _Condition(Pattern(None, None, False, (self.table,)))
        return _Symbol()


class _Difference(_Symbol):
    def __init__(self, index: _Index, less: object) -> None:
        self.index, self.less = index, less

    def __abs__(self) -> _Symbol:
        return _Distance(self.index) if self.index.pairs_with(self.less) else _Symbol()

    def __floordiv__(self, size: object) -> _Symbol:
        if isinstance(size, int) and isinstance(self.less, _Index) and self.less.side == "batch":
            return _Chunk(self.index, self.less.table, size)
        return _Symbol()


class _Distance(_Symbol):
    def __init__(self, index: _Index) -> None:
        self.index = index

    def __le__(self, size: object) -> _Symbol:  # abs(q - kv) <= size
        return self.index.within(size, size) if isinstance(size, int) and size >= 0 else _Symbol()


class _Chunk(_Symbol):
    """(index - origins[batch]) // size"""

    def __init__(self, index: _Index, origins: Tensor | None, size: int) -> None:
        self.index, self.origins, self.size = index, origins, size

    def __eq__(self, other: Any) -> Any:
        alike = isinstance(other, _Chunk) and other.origins is self.origins and other.size == self.size
        return self.index.within(None, None, True) if alike and self.index.pairs_with(other.index) else _Symbol()
