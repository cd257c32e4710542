"""Masks as lowered functions of a step's rows and keys. They are lowered once a step, and serve all its layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.ops.block_mask import with_copies
from rapt.ops.functions import folded, is_surely, lower
from rapt.problem.functions import expression
from rapt.problem.functions.code import Function
from rapt.problem.functions.expression import INPUT_NODES, Node, load, to_function, to_nodes

MaskFunction = Callable[..., Any]


class Labels(NamedTuple):
    """A query sees the keys that have its own label. Both are [batch, tokens]."""

    queries: Tensor
    keys: Tensor

    def as_tensor(self) -> Tensor:
        return self.queries[:, None, :, None] == self.keys[:, None, None, :]

    def as_function(self) -> Function:
        return folded(_same_label, self.queries.int(), self.keys.int())


def _same_label(queries: Tensor, keys: Tensor) -> Function:
    _, batch, _, row, key, *_ = INPUT_NODES
    return to_function(expression.compare("eq", load(queries, batch, row), load(keys, batch, key)))


def lowered(function: MaskFunction, device: torch.device, has_overlay: bool) -> Function | None:
    """None if the function has to be evaluated on tensors."""
    try:
        found = lower("mask_mod", function, device, shifted=False)
        if has_overlay and ("mul i32" in found.code or "shl i32" in found.code):  # transformers' indices are int64
            return lower("mask_mod", lambda *indices: function(*[x.long() for x in indices]), device, shifted=False)
    except Exception:  # a real fault recurs when the function is evaluated
        return None
    return found


def placed(function: Function, q_offset: int | Tensor, kv_offset: int, device: torch.device) -> Function:
    """For a step whose rows and keys start at these indices. It has copies of what the caller may go on to change."""
    own = with_copies(function._replace(tensors=tuple([x.to(device) for x in function.tensors])))
    offsets = [x if isinstance(x, Tensor) or not is_surely(x == 0) else None for x in (q_offset, kv_offset)]
    return folded(_placed, own, *offsets)


def _placed(function: Function, q_offset: Any, kv_offset: Any) -> Function:
    zero = expression.literal(0, "i32")

    def moved(index: Node, offset: Any) -> Node:
        if isinstance(offset, Tensor):
            return expression.apply("add", index, expression.cast(load(offset, *[zero] * offset.ndim), "i32"))
        return index if offset is None else expression.apply("add", index, expression.index_number(offset))

    inputs = {"head": zero, "row": moved(INPUT_NODES.row, q_offset), "key": moved(INPUT_NODES.key, kv_offset)}
    return to_function(to_nodes(function, inputs)[-1])
