"""Builds a lowered function while Dynamo traces, outside its interpreter, which would take seconds over each.

The code depends only on constants, so it is made at once from placeholders. The graph then gets the code as a constant,
and the tensors and dynamic integers that the placeholders stood for. Importing this imports the compiler.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from rapt.problem.errors import UnsupportedError
from rapt.problem.functions.code import Function
from rapt.problem.tracing import is_symbolic

_ERRORS = UnsupportedError, TypeError, ValueError, ZeroDivisionError


class Symbol:
    """Stands for a dynamic integer."""

    def __init__(self, place: int) -> None:
        self.place = place


class Captures:
    """Describes values by constants, and keeps the tensors and the dynamic integers among them."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._tensors: dict[Tensor, tuple[Any, ...]] = {}

    def describe(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, Tensor):
            if value not in self._tensors:
                self._tensors[value] = "tensor", self._keep(value), value.dtype, *_layout(value)
            return self._tensors[value]
        if isinstance(value, tuple):
            return "function" if isinstance(value, Function) else "tuple", *[self.describe(x) for x in value]
        if is_symbolic(value):
            return "symbol", self._keep(value)
        # Even `size - size` is no constant until it is asked for its value.
        return "constant", guard_scalar(value) if isinstance(value, int | float) else value

    def _keep(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def fold(self, recipe: Callable[..., Any], described: tuple[Any, ...]) -> Any:
        """`recipe` gets the described arguments, and returns a `Function` or constants."""
        kind, *found = _run(recipe, described)
        if kind == "error":
            raise _ERRORS[found[0]](found[1])
        if kind == "constant":
            return found[0]
        code, tensors, integers, floats = found
        integers = [self.values[x] if is_place else x for is_place, x in integers]
        return Function(code, tuple([self.values[place] for place in tensors]), tuple(integers), tuple(floats))


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked plainly, Dynamo says so for `torch.compile` too."""
    return torch.compiler.is_exporting()


def _layout(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Sizes, of which a dynamic one passes for 2, and strides of 1, or of 0 for axes that repeat."""
    sizes = [2 if is_symbolic(size) else int(guard_scalar(size)) for size in tensor.shape]
    return tuple(sizes), tuple([0 if statically_known_true(stride == 0) else 1 for stride in tensor.stride()])


@torch.compiler.assume_constant_result
def _run(recipe: Callable[..., Any], described: tuple[Any, ...]) -> tuple[Any, ...]:
    tensors: dict[int, Tensor] = {}

    def placeholder(kind: str, *parts: Any) -> Any:
        if kind == "tensor":
            return tensors.setdefault(parts[0], torch.empty_strided(*parts[2:], dtype=parts[1], device="meta"))
        if kind in ("tuple", "function"):
            items = tuple(placeholder(*part) for part in parts)
            return items if kind == "tuple" else Function(*items)
        return Symbol(parts[0]) if kind == "symbol" else parts[0]

    try:
        result = recipe(*placeholder(*described))
    except _ERRORS as error:  # raised from here, it would pass for a fault of the compiler
        return "error", next(n for n, kind in enumerate(_ERRORS) if isinstance(error, kind)), str(error)
    if not isinstance(result, Function):
        return "constant", result
    places = {id(tensor): place for place, tensor in tensors.items()}
    integers = tuple((True, x.place) if isinstance(x, Symbol) else (False, x) for x in result.integers)
    return "function", result.code, tuple(places[id(x)] for x in result.tensors), integers, result.floats
