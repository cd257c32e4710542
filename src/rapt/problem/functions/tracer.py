"""Runs a caller's function on stand-ins for one score and its indices, and keeps what it computes.

It runs at every call, so nothing that the function captures can go stale.
"""

import numbers
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, NoReturn

import numpy
import torch
from torch import Tensor

from rapt.problem.errors import UnsupportedError
from rapt.problem.functions.code import KINDS, Function
from rapt.problem.functions.expression import (
    INPUT_NODES,
    Node,
    apply,
    cast,
    common_kind,
    compare,
    in_order,
    index_number,
    kind_of,
    literal,
    load,
    to_function,
    where,
)
from rapt.problem.functions.operators import OPERATORS
from rapt.problem.scalars import wrong_type

_BINARY = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_CASTS = {"bool": torch.bool, "byte": torch.uint8, "char": torch.int8, "short": torch.int16, "int": torch.int32}
_CASTS |= {name: getattr(torch, name) for name in ("long", "half", "bfloat16", "float", "double")}
_PYTHON_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_NARROW = (torch.uint8, torch.int8, torch.int16)
_REDUCTIONS = {"any": "logical_or", "all": "logical_and", "sum": "add"}
_LONGEST_ROW = 64
_FILLS = {"zeros": 0, "ones": 1, "full": None}
# Refused, since a difference of timestamps would lose all its digits.
_IN_FLOAT32 = "but functions compute in float32; use integers, or capture a float32 tensor"
_TO_TENSOR = "q_index, kv_index, batch, head or a value made from them"


class _Traced:
    device: torch.device | None

    def where(self, condition: Any, other: Any) -> Any:
        return _call("where", condition, self, other)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name == "__getitem__":
            return Slice(args[0], (None,) * args[0].ndim, _device_among(_as_tuple(args[1])))[args[1]]
        if name.startswith("__"):
            name = name.strip("_")
            if name not in OPERATORS and name[1:] in _BINARY:  # reflected, or in place
                name, args = name[1:], args[::-1] if name[0] == "r" else args
        elif name == "where" and function is not torch.where:
            args = args[1], args[0], *args[2:]
        return _call(name, *args, **kwargs)


class Value(_Traced):
    """Passes for a tensor of no axes."""

    shape, ndim, requires_grad = torch.Size(), 0, False

    def __init__(self, node: Node, device: torch.device | None, dtype: torch.dtype | None = None) -> None:
        """A narrow integer keeps its `dtype`, since arithmetic wraps around in that."""
        self.node, self.device, self.dtype = node, device, dtype if dtype in _NARROW else KINDS[node.kind]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(_call, name, self)

    def __bool__(self) -> NoReturn:
        raise UnsupportedError(
            f"it branches on {_TO_TENSOR}; use torch.where, &, | and ~ in place of if, and, or and not, "
            "torch.minimum and torch.maximum in place of min and max, and (a < x) & (x < b) in place of a < x < b"
        )

    def __index__(self) -> NoReturn:
        raise UnsupportedError(
            f"it takes a Python number from {_TO_TENSOR}; "
            "use torch's functions, not math's, and index tensors, not lists"
        )

    __int__ = __float__ = item = __index__


class Slice(_Traced):
    """A captured tensor with some of its indices. None stands for each that is still to come."""

    def __init__(self, tensor: Tensor, indices: tuple[Node | None, ...], device: torch.device | None) -> None:
        self.tensor, self.indices, self.device = tensor, indices, device

    def __getitem__(self, index: Any) -> "Slice | Value":
        free = [axis for axis, own in enumerate(self.indices) if own is None]
        items: list[Any] = []
        for item in _as_tuple(index):
            items += [slice(None)] * (len(free) + 1 - len(_as_tuple(index))) if item is ... else [item]
        if len(items) > len(free):
            raise ValueError(f"it gives too many indices to a tensor of shape {list(self.tensor.shape)}")
        indices = [*self.indices]
        for axis, item in zip(free, items, strict=False):
            indices[axis] = self._index(axis, item)
        known = [own for own in indices if own is not None]
        if len(known) < len(indices):
            return Slice(self.tensor, tuple(indices), self.device)
        return Value(load(self.tensor, *known), self.device, self.tensor.dtype)

    def _index(self, axis: int, item: Any) -> Node | None:
        if isinstance(item, slice) and item.start is None and item.stop is None and item.step is None:
            return None
        index = _operand(item, self.device)
        if not isinstance(index, Node | int) or common_kind(index) not in ("i32", "i64"):
            raise UnsupportedError("it indexes a tensor with something other than an integer or a whole slice")
        is_count = index.is_count if isinstance(index, Node) else index >= 0
        index = cast(index, common_kind(index))
        if is_count:
            return index
        from_end = apply("add", index, Node("size", index.kind, (self.tensor, axis)))
        return where(compare("lt", index, literal(0, index.kind)), from_end, index)

    def __iter__(self) -> Iterator["Slice | Value"]:
        return iter([self[place] for place in range(self.tensor.shape[self.indices.index(None)])])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in OPERATORS and name not in _CASTS and name not in (*_REDUCTIONS, "dot", "to"):
            _refuse_whole(self.tensor)
        return partial(_call, name, self)


class Row(_Traced):
    """Passes for a tensor of one axis. It is unrolled, so that back ends see no reduction."""

    def __init__(self, elements: list[Value]) -> None:
        self.elements, self.device = elements, elements[0].device

    __getattr__ = Value.__getattr__
    __bool__ = Value.__bool__


def _refuse_whole(tensor: Tensor) -> NoReturn:
    raise UnsupportedError(
        f"it computes with several elements of a tensor of shape {list(tensor.shape)}; give that an index on every axis"
    )


def _define_operators(kind: type) -> None:
    def forward(name: str) -> Callable[..., Any]:
        return lambda *operands: _call(name, *operands)

    def reflected(name: str) -> Callable[..., Any]:
        return lambda own, other: _call(name, other, own)

    for name in (*_BINARY, "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
        setattr(kind, f"__{name}__", forward(name))
    for name in _BINARY:
        setattr(kind, f"__r{name}__", reflected(name))


for _kind in (Value, Slice, Row):
    _define_operators(_kind)


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _device_among(values: Any) -> torch.device | None:
    return next((value.device for value in values if isinstance(value, _Traced)), None)


def _operand(value: Any, device: torch.device | None) -> Any:
    """A node or a Python number. Anything else is an operator's option, and stays."""
    if isinstance(value, Value):
        return value.node
    if isinstance(value, Slice):
        _refuse_whole(value.tensor)
    if isinstance(value, Row):
        raise UnsupportedError("it computes with several elements of a tensor; index every axis, or reduce the last")
    if isinstance(value, Tensor):
        if value.numel() != 1:
            _refuse_whole(value)
        if value.ndim == 0 and value.is_cpu and device is not None and device.type != "cpu":
            # As in PyTorch, it goes with tensors on any device.
            return load(value.to(device)) if value.requires_grad else value.item()
        return load(value, *[literal(0, "i32")] * value.ndim)
    if isinstance(value, bool | int | float):
        return value
    if isinstance(value, torch.SymInt):
        return index_number(value)
    if isinstance(value, numpy.generic):
        return value.item()
    return float(value) if isinstance(value, torch.SymFloat | numbers.Real) else value


def _as_dtype(operand: Any, dtype: torch.dtype, device: torch.device | None) -> Value:
    if dtype == torch.float64:
        raise UnsupportedError(f"it casts to float64, {_IN_FLOAT32}")
    node = cast(operand, kind_of(dtype))
    if dtype in _NARROW:
        least, most = (literal(own, "i32") for own in (torch.iinfo(dtype).min, 2 ** (8 * dtype.itemsize) - 1))
        node = apply("add", apply("and", apply("sub", node, least), most), least)
    return Value(node, device, dtype)


def _target(name: str, given: tuple[Any, ...]) -> torch.dtype | None:
    """The dtype among the arguments of `to`, `type` or `type_as`. The others name a device, or are flags."""
    for own in given:
        if isinstance(own, torch.dtype):
            return own
        if isinstance(own, type) and own in _PYTHON_TYPES:
            return _PYTHON_TYPES[own]
        if isinstance(own, Tensor | Value):
            return own.dtype
    if name != "to":
        raise UnsupportedError(f"it gives {name} something other than a torch.dtype")
    return None


def _elements(value: Any, device: torch.device | None) -> list[Any]:
    if isinstance(value, Tensor) and value.ndim == 1:
        value = Slice(value, (None,), device)
    if not isinstance(value, Slice):
        return value.elements if isinstance(value, Row) else [value]
    if value.indices.count(None) > 1 or not 0 < value.tensor.shape[value.indices.index(None)] <= _LONGEST_ROW:
        _refuse_whole(value.tensor)
    return [*value]


def _call_on_rows(name: str, *args: Any, **kwargs: Any) -> Any:
    if name == "dot":
        return _call("sum", _call("mul", *args))
    rows = [_elements(x, _device_among(args)) for x in args]
    if name in _REDUCTIONS:
        if kwargs.keys() - {"dim"} or (*args[1:], *kwargs.values()) not in ((), (0,), (-1,)):
            raise UnsupportedError(f"it gives {name} an option other than its one axis")
        dtype = torch.bool if name != "sum" else torch.float32 if rows[0][0].dtype.is_floating_point else torch.int64
        return reduce(partial(_call, _REDUCTIONS[name]), [_call("to", x, dtype) for x in rows[0]])
    if len(lengths := {len(row) for row in rows} | {1}) > 2:
        raise ValueError(f"it combines rows of {sorted(lengths)[1:]} elements")
    return Row([_call(name, *[row[place % len(row)] for row in rows], **kwargs) for place in range(max(lengths))])


def _call(name: str, *args: Any, **kwargs: Any) -> Any:
    if "input" in kwargs and not args:
        args = (kwargs.pop("input"),)
    if name == "unsqueeze":
        if isinstance(args[0], Value):
            return Row([args[0]])
    elif any(isinstance(x, Row | Slice) for x in args):
        return _call_on_rows(name, *args, **kwargs)
    given = (*args, *kwargs.values())
    device = _device_among(given)
    if name in _CASTS or name in ("to", "type", "type_as"):
        dtype = _CASTS.get(name) or _target(name, given[1:]) or args[0].dtype
        return _as_dtype(_operand(args[0], device), dtype, device)
    if (fill := name.removeprefix("new_").removesuffix("_like")) in _FILLS and fill != name:
        value = kwargs.get("fill_value", args[-1]) if fill == "full" else _FILLS[fill]
        return _as_dtype(_operand(value, device), kwargs.get("dtype") or args[0].dtype, device)
    if name not in OPERATORS:
        raise UnsupportedError(f"it uses {name}, which cannot be lowered")
    operands = [_operand(x, device) for x in args]
    options = {key: _operand(x, device) for key, x in kwargs.items()}
    if options.get("inplace") or (name in ("max", "min") and not (len(args) == 2 and hasattr(args[1], "dtype"))):
        raise UnsupportedError(f"it uses {name} in place or as a reduction, which cannot be lowered")
    node = OPERATORS[name](*operands, **options)
    dtype = reduce(torch.promote_types, [x.dtype for x in given if isinstance(x, Tensor | Value)], torch.bool)
    return _as_dtype(node, dtype, device) if node.kind in ("i32", "i64") and dtype in _NARROW else Value(node, device)


def trace(name: str, function: object, device: torch.device | None, *inputs: Node) -> Node:
    """`name` is the argument's. A mask function takes four inputs, and a score function five."""
    if not callable(function):
        raise wrong_type(name, function, "a function, or None")
    try:
        result = _operand(function(*[Value(node, device) for node in inputs]), device)
    except UnsupportedError as error:
        raise UnsupportedError(f"{name} is not supported: {error}").with_traceback(error.__traceback__) from None
    is_mask = len(inputs) == 4
    kind = common_kind(result) if isinstance(result, Node | int | float) else None
    if kind is None or (kind == "bool") != is_mask:
        found = type(result).__name__ if kind is None else KINDS[kind]
        raise TypeError(f"{name} returned {found}; it must return {'a boolean' if is_mask else 'a score'}")
    node = cast(result, "bool" if is_mask else "f32")
    if any(x.op == "load" and x.detail.dtype == torch.float64 for x in in_order([node])):
        raise UnsupportedError(f"{name} reads a float64 tensor, {_IN_FLOAT32}")
    return node


def lower(name: str, function: object, device: torch.device | None, shifted: bool = True) -> Function:
    """A `score_mod`, or under any other name a mask function. Unless `shifted`, its q_index is the row."""
    score, batch, head, row, key, shift, *_ = INPUT_NODES
    indices = batch, head, apply("add", row, shift) if shifted else row, key
    if name == "score_mod":
        return to_function(trace(name, function, device, score, *indices))
    return without_gradients(to_function(trace(name, function, device, *indices)))


def without_gradients(function: Function) -> Function:
    return function._replace(tensors=tuple([x.detach() if x.requires_grad else x for x in function.tensors]))
