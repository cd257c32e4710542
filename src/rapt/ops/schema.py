"""An operator's schema, and the conversions to and from its flat arguments, from annotations."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from rapt.problem.cache import Scale
from rapt.problem.functions.code import Cells, Function
from rapt.problem.options import Options, WindowBounds, window_bounds
from rapt.problem.scalars import check_flag, finite_number, integer_or_symbol, positive_number
from rapt.problem.tensors import check_are_tensors


class _Kind(NamedTuple):
    parameters: str  # with places for the name, and for an alias set where a tensor may be written
    lower: Callable[[str, Any], tuple[Any, ...]]  # refuses what the dispatcher would, but more clearly
    lift: Callable[..., Any] | None = None  # takes its parameters, unless it is one of them as it stands


def _unchecked(name: str, value: Any) -> tuple[Any]:
    return (value,)


def _tensor(name: str, value: Any) -> tuple[Any]:
    check_are_tensors({name: value}, {})
    return (value,)


def _tensors(name: str, values: Any) -> tuple[Any]:
    check_are_tensors({f"{name}[{index}]": value for index, value in enumerate(values)}, {})
    return (values,)


def _flag(name: str, value: Any) -> tuple[Any]:
    check_flag(name, value)
    return (value,)


def _scale(name: str, value: Any) -> tuple[Any, Any]:
    return (value, None) if value is None or isinstance(value, Tensor) else (None, positive_number(name, value))


def _optional(kind: _Kind) -> _Kind:
    return _Kind(kind.parameters.replace(" ", "? "), lambda name, x: (None,) if x is None else kind.lower(name, x))


_KINDS: dict[Any, _Kind] = {
    Tensor: _Kind("Tensor{alias} {name}", _tensor),
    bool: _Kind("bool {name}", _flag),
    int: _Kind("SymInt {name}", lambda name, value: (integer_or_symbol(name, value, least=-(2**63)),)),
    float: _Kind("float {name}", lambda name, value: (finite_number(name, value),)),
    str: _Kind("str {name}", _unchecked),
    torch.dtype: _Kind("ScalarType {name}", _unchecked),
}
_KINDS |= {annotation | None: _optional(kind) for annotation, kind in _KINDS.items()}
_KINDS |= {
    list[Tensor]: _Kind("Tensor[] {name}", _tensors),
    tuple[bool, ...]: _Kind("bool[] {name}", _unchecked, tuple),
    # A schema has no unions and no optional items, so each of these takes two places.
    Scale | None: _Kind("Tensor? {name}s, float? {name}", _scale, lambda many, one: one if many is None else many),
    WindowBounds | None: _Kind(
        "SymInt? left, SymInt? right", lambda _, value: window_bounds(value), lambda *pair: pair
    ),
}


def _lower_function(name: str, function: Function | None) -> tuple[Any, ...]:
    return (None, [], [], []) if function is None else (function.code, *map(list, function[1:]))


def _lift_function(code: str | None, *lists: Any) -> Function | None:
    return None if code is None else Function(code, *map(tuple, lists))


def _lower_cells(name: str, cells: Cells | None) -> tuple[Any, ...]:
    if cells is None:
        return None, *_lower_function(name, None), 0, 0
    return cells.states, *_lower_function(name, cells.exact), cells.q_len, cells.kv_len


def _lift_cells(states: Tensor | None, *flat: Any) -> Cells | None:
    return None if states is None else Cells(states, Function(flat[0], *map(tuple, flat[1:4])), *flat[4:])


_FUNCTION = "str? {name}, Tensor[] {name}_tensors, SymInt[] {name}_integers, float[] {name}_floats"
_KINDS[Function] = _Kind(_FUNCTION, _lower_function, _lift_function)
_KINDS[Cells] = _Kind(f"Tensor? states, {_FUNCTION}, SymInt q_len, SymInt kv_len", _lower_cells, _lift_cells)
_OPTIONS = get_type_hints(Options) | {"causal": bool, "score_mod": Function, "mask_mod": Function, "block_mask": Cells}


def _record_kind(record: Any) -> _Kind:
    own = Schema(record, ())
    return _Kind(own.parameters, lambda _, value: own.lower(value, Options()), lambda *flat: own.lift(flat)[0])


class Schema:
    """Of a NamedTuple of arguments, followed by some of `Options`."""

    def __init__(self, arguments: Any, options: Sequence[str], written: Collection[str] = ()) -> None:
        self._arguments, self._options = arguments, tuple(options)
        hints = get_type_hints(arguments) | {name: _OPTIONS[name] for name in options}
        self._kinds = tuple((name, _KINDS.get(hint) or _record_kind(hint)) for name, hint in hints.items())
        aliases = {name: f"({letter}!)" for letter, name in zip("abcdefgh", written, strict=False)}
        spelled = [kind.parameters.format(name=name, alias=aliases.get(name, "")) for name, kind in self._kinds]
        self.parameters = ", ".join(spelled)
        self.names = [parameter.split()[-1] for parameter in self.parameters.split(", ")]
        edges = pairwise(accumulate((own.count(",") + 1 for own in spelled), initial=0))
        self._lifts = [(kind.lift, *edge) for (_, kind), edge in zip(self._kinds, edges, strict=True)]

    def lower(self, arguments: Sequence[Any], options: Options) -> tuple[Any, ...]:
        values = (*arguments, *[getattr(options, name) for name in self._options])
        flat: list[Any] = []
        for (name, kind), value in zip(self._kinds, values, strict=True):
            flat += kind.lower(name, value)
        return tuple(flat)

    def lift(self, flat: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        values = [flat[start] if lift is None else lift(*flat[start:end]) for lift, start, end in self._lifts]
        count = len(self._arguments._fields)
        return self._arguments(*values[:count]), dict(zip(self._options, values[count:], strict=True))
