"""`BlockMask`: a mask whose hidden and whole blocks are found once, for every layer and both passes."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from rapt.ops.cells import cells_of_function, cells_of_states
from rapt.ops.functions import folded, is_surely, lower
from rapt.problem.arithmetic import ceil_div
from rapt.problem.functions.code import ANY_LENGTH, CELL, HIDDEN, WHOLE, Cells, Function
from rapt.problem.functions.describe import check_captured
from rapt.problem.functions.expression import INPUT_NODES, index_number, literal, load_broadcast, to_function, to_nodes
from rapt.problem.options import ALIGNMENTS
from rapt.problem.scalars import check_choice, integer, integer_or_symbol
from rapt.problem.spec import MAX_ROWS
from rapt.problem.tensors import INDEX_DTYPES, check_tensor
from rapt.problem.tracing import is_symbolic


class BlockMask:
    """A mask for `block_mask=`, made by one of the `from_` methods.

    It keeps copies of what it was made from, and so never changes. It lives on one device.
    """

    def __init__(self, cells: Cells, align: str | None = None) -> None:
        if not isinstance(cells, Cells):
            raise TypeError("a BlockMask is made by BlockMask.from_function, from_dense or from_indices")
        self._cells, self._align = cells, align  # None if any alignment gives the same mask

    @classmethod
    def from_function(
        cls,
        mask_mod: Callable[..., Any],
        *,
        q_len: int,
        kv_len: int,
        batch: int | None = None,
        heads: int | None = None,
        device: torch.device | str | int | None = None,
        align: str = "bottom_right",
    ) -> "BlockMask":
        """Takes a byte for every 64 x 64 pairs.

        Args:
            mask_mod: f(batch, head, q_index, kv_index), as for `rapt.attention`.
            batch: How many requests have a mask of their own. With None all share one, and the function is given 0.
            heads: Likewise for query heads.
            device: By default that of the tensors that the function captures, or else the GPU if there is one.
            align: That of the calls which will take it. q_index is i + kv_len - q_len, or i with "top_left".
        """
        q_len, kv_len = _length("q_len", q_len), _length("kv_len", kv_len)
        batch, heads = (
            1 if n is None else integer_or_symbol(name, n, least=1) for name, n in (("batch", batch), ("heads", heads))
        )
        check_choice("align", align, ALIGNMENTS)
        is_square = is_surely(q_len == kv_len)
        shifted = align == "bottom_right" and not is_square
        if device is None:
            devices = [tensor.device for tensor in lower("mask_mod", mask_mod, None).tensors if tensor.ndim]
            device = devices[0] if devices else "cuda" if torch.cuda.is_available() else "cpu"
        device = torch.empty(0, device=device).device  # with its index
        function = lower("mask_mod", mask_mod, device, shifted)
        exact = folded(_fixed, function, is_surely(batch == 1), is_surely(heads == 1), kv_len - q_len)
        check_captured({f"captured tensor {n + 1} of mask_mod": x for n, x in enumerate(exact.tensors)}, device)
        return cls(
            cells_of_function(with_copies(exact), (batch, heads, q_len, kv_len), device), None if is_square else align
        )

    @classmethod
    def from_dense(cls, mask: Tensor) -> "BlockMask":
        """From a boolean tensor that broadcasts to [batch, heads, queries, keys]; True attends."""
        if check_tensor("mask", mask, (torch.bool,)).ndim > 4:
            raise ValueError(f"mask has shape {list(mask.shape)}; it must broadcast to [batch, heads, queries, keys]")
        mask = _copy(mask[(None,) * (4 - mask.ndim)])
        batch, heads = (1 if mask.stride(axis) == 0 else mask.shape[axis] for axis in (0, 1))
        exact = folded(reading, mask)
        states = cells_of_function(exact, (batch, heads, mask.shape[2], mask.shape[3]), mask.device).states
        return cls(Cells(states, exact, *[ANY_LENGTH if length == 1 else length for length in mask.shape[2:]]))

    @classmethod
    def from_indices(cls, indices: Tensor, *, q_len: int, kv_len: int, block_size: int = 128) -> "BlockMask":
        """From the key blocks that each block of queries sees whole. Nothing is read back from the device.

        Args:
            indices: [batch or 1, heads or 1, query blocks, k], int32 or int64, in any order. -1, like any other index
                that names no block, stands for none.
            block_size: A multiple of 64.
        """
        q_len, kv_len = _length("q_len", q_len), _length("kv_len", kv_len)
        if (size := integer("block_size", block_size, least=1)) % CELL:
            raise ValueError(f"block_size is {size}; it must be a multiple of {CELL}")
        check_tensor("indices", indices, INDEX_DTYPES, None, ("batch or 1", "heads or 1", "query blocks", "k"))
        if indices.shape[2] != ceil_div(q_len, size):
            raise ValueError(
                f"indices has shape {list(indices.shape)}; "
                f"{q_len} queries in blocks of {size} need {ceil_div(q_len, size)} in its third axis"
            )
        states = marked(indices, ceil_div(kv_len, size), WHOLE)
        return cls(cells_of_states(states, (size, size), q_len, kv_len))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """[batch or 1, heads or 1, queries, keys]"""
        states, _, q_len, kv_len = self._cells
        return states.shape[0], states.shape[1], abs(q_len), abs(kv_len)

    @property
    def density(self) -> float:
        """The share of 64 x 64 blocks that are not hidden. It waits for the device."""
        states = self._cells.states
        return sum(int(lines.count_nonzero()) for lines in states.split(1024, 2)) / max(states.numel(), 1)

    def __repr__(self) -> str:
        return f"BlockMask(shape={list(self.shape)}, density={self.density:.1%}, device={self._cells.states.device})"


def marked(indices: Tensor, blocks: int, state: int) -> Tensor:
    """uint8 [..., blocks]: `state` at the indices, and hidden elsewhere. Bad indices go to a spare column."""
    places = torch.where((indices >= 0) & (indices < blocks), indices, blocks).long()
    states = indices.new_full((*indices.shape[:-1], blocks + 1), HIDDEN, dtype=torch.uint8)
    return states.scatter_(-1, places, state)[..., :blocks]


def reading(mask: Tensor) -> Function:
    """The function that reads a boolean tensor of four axes."""
    return to_function(load_broadcast(mask, *INPUT_NODES[1:5]))


def _fixed(function: Function, one_request: bool, one_head: bool, shift: int) -> Function:
    """With the inputs that a block mask settles by itself."""
    zeros = {name: literal(0, "i32") for name, is_one in (("batch", one_request), ("head", one_head)) if is_one}
    return to_function(to_nodes(function, {"shift": index_number(shift), **zeros})[-1])


def _length(name: str, value: Any) -> int:
    if is_symbolic(value):  # a size, which the call checks
        return cast(int, value)
    if (length := integer(name, value, least=0)) > MAX_ROWS:
        raise ValueError(f"{name} is {length}; it must be at most {MAX_ROWS}")
    return length


def _copy(tensor: Tensor) -> Tensor:
    """Axes that repeat go on repeating."""
    stored = tensor[tuple([slice(1 if stride == 0 else None) for stride in tensor.stride()])]
    return stored.clone().expand(tensor.shape)


def with_copies(function: Function) -> Function:
    return function._replace(tensors=tuple(map(_copy, function.tensors)))
