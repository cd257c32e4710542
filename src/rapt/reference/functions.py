"""Evaluates a lowered function with PyTorch's operators."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rapt.problem.functions.code import KINDS, Function, literal_value, steps_of


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    """The least integer over -1 would trap on a CPU."""
    return torch.where(b == -1, -a, torch.div(a, b.masked_fill(b == -1, 1), rounding_mode="trunc"))


# The others have the names of PyTorch's functions.
_OPS: dict[str, Callable[..., Tensor]] = {
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "quotient": _quotient,
    "cast": lambda x: x,
}


def evaluate(function: Function, inputs: Sequence[Tensor], device: torch.device) -> Tensor:
    """`inputs` are the first of `INPUTS`, and broadcast together."""
    values: list[Tensor] = []
    for op, kind, detail, places in steps_of(function.code):
        operands, dtype = [values[place] for place in places], KINDS[kind]
        if op == "input":
            value = inputs[int(detail)]
        elif op in ("number", "literal", "size"):
            value = torch.full((), _scalar(function, op, kind, detail), dtype=dtype, device=device)
        elif op == "load":
            value = _load(function.tensors[int(detail)], operands)
        elif op == "scatter":
            _scatter(function.tensors[int(detail)], value := operands[0], operands[1:])
        else:
            value = (_OPS.get(op) or getattr(torch, op))(*operands)
        values.append(value.to(dtype))
    return values[-1]


def _scalar(function: Function, op: str, kind: str, detail: str) -> float:
    if op == "size":
        place, axis = map(int, detail.split(":"))
        return function.tensors[place].shape[axis]
    if op == "number":
        return (function.floats if kind == "f32" else function.integers)[int(detail)]
    return literal_value(kind, detail)


def _inside(tensor: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Which indices lie in the tensor, and all of them moved into it."""
    inside = tensor.new_ones((), dtype=torch.bool)
    # With an axis, since one without would be read back as a Python number.
    moved = tuple(torch.atleast_1d(x.long().clamp(0, size - 1)) for x, size in zip(indices, tensor.shape, strict=True))
    for index, own in zip(indices, moved, strict=True):
        inside = inside & (index == own)
    return inside, moved


def _load(tensor: Tensor, indices: Sequence[Tensor]) -> Tensor:
    if not tensor.numel():
        return tensor.new_zeros(())
    inside, moved = _inside(tensor, indices)
    return tensor[moved].masked_fill(~inside, 0)


def _scatter(sums: Tensor, values: Tensor, indices: Sequence[Tensor]) -> None:
    if sums.ndim == 0:
        sums += values.sum()
    elif sums.numel():
        inside, moved = _inside(sums, indices)
        sums.index_put_(moved, values.where(inside, 0).sum_to_size(inside.shape), accumulate=True)
