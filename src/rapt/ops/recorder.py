"""Lowers a function under Dynamo, which cannot compare the tracer's stand-ins with a tensor or a dynamic size.

The function runs on tensors instead, while a mode records each operator and computes none. The tracer then runs the
record. The tensors are empty, so whatever gets past the mode is refused, and never taken for a captured value.
"""

from collections.abc import Iterator
from operator import abs as builtin_abs
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.fx.experimental.symbolic_shapes import guard_or_true, guard_scalar, has_static_value
from torch.overrides import TorchFunctionMode

from rapt.ops.folding import Captures, Symbol, is_exporting
from rapt.ops.functions import is_surely
from rapt.problem.errors import UnsupportedError
from rapt.problem.functions import tracer
from rapt.problem.functions.code import INTEGER_LIMIT, Function
from rapt.problem.functions.expression import INPUT_NODES, index_number
from rapt.problem.scalars import wrong_type
from rapt.problem.tracing import is_symbolic

# Their numbers shape the code.
_STATIC = ("pow", "rpow", "ipow", "softplus")
# They ask about a tensor, and give none.
_QUERIES = ("__get__", "__hash__", "dim", "size", "is_floating_point")
# Carries an answer from the graph to the code that Dynamo traces. It traces on one thread at a time.
_NOTED = SimpleNamespace(is_abs=False)


def lower(name: str, function: object, device: torch.device | None, shifted: bool) -> Function:
    if not callable(function):
        raise wrong_type(name, function, "a function, or None")
    recorder = _Recorder(name, device)
    inputs = [recorder.stand_in(dtype, place) for place, dtype in enumerate(_input_dtypes(name))]
    trusted = _trust_defaults(False)
    # Entering a mode counts as a side effect, which a checkpoint forbids, though leaving it undoes that.
    result = _disable_side_effect_safety_checks_for_current_subtracer(_run_in, recorder, function, inputs)
    _trust_defaults(trusted)
    return recorder.finish(result, shifted)


def _run_in(mode: TorchFunctionMode, function: Any, inputs: list[Tensor]) -> Any:
    with mode:
        return function(*inputs)


@torch.compiler.assume_constant_result
def _trust_defaults(trusts: bool) -> bool:
    """Dynamo puts no guard on default arguments, so `lambda ..., reach=reach:` would keep its first `reach`.

    This acts while it traces, and returns the former setting. If tracing stops halfway, the safer one stays.
    """
    config: Any = torch._dynamo.config
    trusted, config.skip_guards_on_constant_func_defaults = config.skip_guards_on_constant_func_defaults, trusts
    return bool(trusted)


@torch.compiler.assume_constant_result
def _name_of(operator: Any) -> str:
    """Dynamo in torch 2.13 does not know a method's name for a string."""
    return str(operator.__name__)


def _note_whether_abs(context: Any) -> None:
    source = node = context.get_local("tensor").as_proxy().node
    while source.target is builtin_abs:
        source = source.args[0]
    _NOTED.is_abs = source is not node and source.target is torch.empty


@torch.compiler.assume_constant_result
def _was_abs() -> bool:
    return bool(_NOTED.is_abs)


def _input_dtypes(name: str) -> tuple[torch.dtype, ...]:
    return (torch.float32,) * (name == "score_mod") + (torch.int32,) * 4


class _Row:
    """A captured tensor with some of its indices. It is no tensor, since Dynamo unpacks those past the mode."""

    def __init__(self, recorder: "_Recorder", place: int, length: int) -> None:
        self.recorder, self.place, self.length = recorder, place, length

    def __getitem__(self, index: Any) -> Any:
        return self.recorder.record("__getitem__", (self, index), {})

    def __iter__(self) -> Iterator[Any]:
        return iter([self[place] for place in range(self.length)])


class _Recorder(TorchFunctionMode):
    def __init__(self, name: str, device: torch.device | None) -> None:
        super().__init__()
        self.name, self.device, self.captures = name, device, Captures()
        self.steps: list[tuple[Any, ...]] = []
        # Where each stand-in is among the inputs and the steps; -1 once it has been changed in place.
        self.places: dict[Tensor, int] = {}

    def stand_in(self, dtype: torch.dtype, place: int) -> Tensor:
        tensor = torch.empty(0, place, dtype=dtype, device=self.device)
        self.places[tensor] = place
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if name in _QUERIES or not self._has_stand_in((*args, *kwargs.values())):
            return func(*args, **kwargs)
        if name == "where" and func is not torch.where:
            args = args[1], args[0], *args[2:]
        is_in_place = name.endswith("_") and not name.endswith("__")  # as `+=` arrives
        result = self.record(name[:-1] if is_in_place else name, args, kwargs)
        if is_in_place:
            self.places[args[0]] = -1
        return result

    def _has_stand_in(self, value: Any) -> bool:
        if isinstance(value, tuple | list):
            return any([self._has_stand_in(x) for x in value])
        return isinstance(value, _Row) or (isinstance(value, Tensor) and self._knows(value))

    def _knows(self, tensor: Tensor) -> bool:
        """In torch 2.13 Python's `abs` gets past the mode. Its result's shape still tells the operand's place."""
        if tensor not in self.places and tensor.ndim == 2 and is_surely(tensor.shape[0] == 0):
            comptime(_note_whether_abs)
            if _was_abs():
                operand = self.stand_in(tensor.dtype, tensor.shape[1])
                self.places[tensor] = self.places[self.record("abs", (operand,), {})]
        return tensor in self.places

    def record(self, operator: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_static = operator.strip("_") in _STATIC
        operands = [self._describe(x, is_static) for x in (*args, *kwargs.values())]
        self.steps.append(("tuple", ("constant", operator), ("constant", tuple(kwargs)), *operands))
        made = self.captures.fold(_last_value, ("tuple", ("constant", self.name), *self.steps))
        place = len(_input_dtypes(self.name)) + len(self.steps) - 1
        return self.stand_in(made, place) if isinstance(made, torch.dtype) else _Row(self, place, made)

    def _describe(self, value: Any, is_static: bool = False) -> tuple[Any, ...]:
        if isinstance(value, tuple):
            return "tuple", *[self._describe(x, is_static) for x in value]
        if isinstance(value, _Row):
            return "constant", ("step", value.place)
        if isinstance(value, Tensor) and self._knows(value):
            if self.places[value] < 0:
                raise UnsupportedError(f"{self.name} is not supported: it reads a value that it changed in place")
            return "constant", ("step", self.places[value])
        return self.captures.describe(self._captured(value, is_static))

    def _captured(self, value: Any, is_static: bool) -> Any:
        if isinstance(value, Tensor):
            return value.to(self.device) if value.ndim == 0 and value.is_cpu and self.device is not None else value
        if isinstance(value, float) and not (is_static or has_static_value(value)):
            return torch.ones((), device=self.device) * value  # an operator's floats are constants of the graph
        if not is_symbolic(value):
            return value
        fits = is_exporting() or guard_or_true(abs(value) < INTEGER_LIMIT)
        return value if fits and not is_static else guard_scalar(value)

    def finish(self, result: Any, shifted: bool) -> Function:
        known = ("constant", self.name), ("constant", shifted), self._describe(result)
        function = self.captures.fold(_lower_record, ("tuple", *known, *self.steps))
        return function if self.name == "score_mod" else tracer.without_gradients(function)


def _operand(value: Any, values: list[Any]) -> Any:
    if isinstance(value, Symbol):
        return tracer.Value(index_number(value), None)
    if not isinstance(value, tuple):
        return value
    is_step = len(value) == 2 and isinstance(value[0], str)
    return values[value[1]] if is_step else tuple(_operand(x, values) for x in value)


def _replay(steps: tuple[Any, ...], *inputs: Any) -> list[Any]:
    values = [*inputs]
    for operator, keywords, *recorded in steps:
        operands, count = [_operand(x, values) for x in recorded], len(recorded) - len(keywords)
        args, kwargs = operands[:count], dict(zip(keywords, operands[count:], strict=True))
        if operator == "__getitem__" and not isinstance(args[0], Tensor):
            values.append(args[0][args[1]])
        else:
            function = torch.where if operator == "where" else SimpleNamespace(__name__=operator)
            values.append(tracer.Value.__torch_function__(function, (), args, kwargs))
    return values


def _last_value(name: str, *steps: Any) -> torch.dtype | int:
    """Its dtype, or for a tensor that lacks indices, the length of the next axis."""
    inputs = INPUT_NODES[0 if name == "score_mod" else 1 : 5]
    try:
        last = _replay(steps, *[tracer.Value(node, None) for node in inputs])[-1]
    except UnsupportedError as error:
        raise UnsupportedError(f"{name} is not supported: {error}") from None
    return last.tensor.shape[last.indices.index(None)] if isinstance(last, tracer.Slice) else last.dtype


def _lower_record(name: str, shifted: bool, result: Any, *steps: Any) -> Function:
    return tracer.lower(name, lambda *inputs: _operand(result, _replay(steps, *inputs)), None, shifted)
