"""Numbers that note what is computed from them, and which way each branch on them went."""

import math
import operator
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")


class Untraceable(Exception):
    """The host code did something that a program cannot repeat, so such calls run it directly."""


class NotYetTraceable(Untraceable):
    """As `Untraceable`, but for this call only."""


class Stage(IntEnum):
    """When a program knows a value."""

    SIZES = 0
    ADDRESSES = 1
    ALLOCATED = 2


class Line(NamedTuple):
    stage: Stage
    target: str | None  # None for a guard
    code: str


class Expressions:
    """Assignments and guards in the order in which they ran, each once, as Python source."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.constants: dict[str, Any] = {}
        self._symbols: dict[str, Symbol] = {}
        self._guards: set[str] = set()

    def define(self, template: str, value: Any, *operands: Any) -> "Symbol":
        code = template.format(*map(self.spell, operands))
        if code not in self._symbols:
            symbol = self._symbols[code] = Symbol(self, f"v{len(self._symbols)}", value, stage_of(operands))
            self.lines.append(Line(symbol.stage, symbol.name, code))
        return self._symbols[code]

    def guard(self, template: str, outcome: bool, *operands: Any) -> bool:
        code = template.format(*map(self.spell, operands))
        if code not in self._guards:
            if (stage := stage_of(operands)) is Stage.ALLOCATED:
                raise Untraceable("a branch depends on where the allocator put a tensor")
            self._guards.add(code)
            self.lines.append(Line(stage, None, code if outcome else f"not ({code})"))
        return outcome

    def spell(self, value: Any) -> str:
        """Source for a value. A list that holds symbols becomes a tuple."""
        if isinstance(value, Named):
            return value.spelling()
        if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
            return f"({value!r})"
        if isinstance(value, tuple | list) and any(isinstance(leaf, Named) for leaf in leaves(value)):
            items = f"({''.join(f'{self.spell(item)}, ' for item in value)})"
            return f"tuple.__new__({self.spell(type(value))}, {items})" if _is_record(value) else items
        self.constants[name := f"c{id(value):x}"] = value
        return name


class Named:
    """What a program has a variable for."""

    __slots__ = ()

    def spelling(self) -> str:
        raise NotImplementedError


def _arithmetic(sign: str, function: Callable[[Any, Any], Any], neutral: int | None = None) -> tuple[Any, Any]:
    def apply(symbol: "Symbol", left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            return NotImplemented
        if type(right) is int and right == neutral:
            return left
        if type(left) is int and left == neutral and sign in "+*":
            return right
        return symbol.source.define(f"{{}} {sign} {{}}", function(concrete(left), concrete(right)), left, right)

    return lambda symbol, other: apply(symbol, symbol, other), lambda symbol, other: apply(symbol, other, symbol)


def _comparison(sign: str, function: Callable[[Any, Any], bool]) -> Any:
    def compare(symbol: "Symbol", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        outcome = function(symbol.value, concrete(other))
        return outcome if other is symbol else symbol.source.guard(f"{{}} {sign} {{}}", outcome, symbol, other)

    return compare


def _unary(template: str, function: Callable[[Any], Any]) -> Any:
    return lambda symbol: symbol.source.define(template, function(symbol.value), symbol)


class Symbol(Named):
    """An int or a float, and passes for one in `isinstance`.

    It is no subclass, so C code can get at its value only through `pin`, which ties the program to that value.
    """

    __slots__ = ("name", "source", "stage", "value")

    def __init__(self, source: Expressions, name: str, value: Any, stage: Stage) -> None:
        self.source, self.name, self.value, self.stage = source, name, value, stage

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def spelling(self) -> str:
        return self.name

    def pin(self) -> Any:
        if self.stage is not Stage.SIZES:
            raise Untraceable("an address was used as a constant")
        self.source.guard("{} == {}", True, self, self.value)
        return self.value

    __add__, __radd__ = _arithmetic("+", operator.add, 0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __pow__, __rpow__ = _arithmetic("**", operator.pow)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __neg__, __invert__ = _unary("-{}", operator.neg), _unary("~{}", operator.invert)
    __abs__, __round__ = _unary("abs({})", abs), _unary("round({})", round)

    def __divmod__(self, divisor: int) -> tuple[int, int]:
        return self // divisor, self % divisor

    def bit_length(self) -> int:
        """Pinned, since a power of two is nearly always a kernel's constant."""
        return self.source.define("{}.bit_length()", self.value.bit_length(), self).pin()

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __hash__(self) -> int:
        return hash(self.pin())

    def __repr__(self) -> str:
        return repr(self.value)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, tuple | list):
        return function(value)
    items = [map_leaves(function, item) for item in value]
    return items if isinstance(value, list) else tuple.__new__(type(value), items) if _is_record(value) else (*items,)


def _is_record(value: object) -> bool:
    return hasattr(value, "_fields")


def stage_of(values: Any) -> Stage:
    return max((leaf.stage for leaf in leaves(values) if isinstance(leaf, Symbol)), default=Stage.SIZES)


def concrete(value: Any) -> Any:
    """The values of this run. The program is not tied to them."""
    return map_leaves(lambda leaf: leaf.value if isinstance(leaf, Symbol) else leaf, value)


def pinned(value: Any) -> Any:
    """For what a cache keeps or a kernel is compiled for."""
    return map_leaves(lambda leaf: leaf.pin() if isinstance(leaf, Symbol) else leaf, value)


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Has a program call a pure function that gives a number, or a record of them, instead of tracing through it.

    For one that has a great many branches, or that C code computes.
    """

    @wraps(function)
    def call(*arguments: Any) -> Any:
        symbol = next((leaf for leaf in leaves(arguments) if isinstance(leaf, Symbol)), None)
        result = cast(Any, function)(*concrete(arguments))
        if symbol is None:
            return result
        if not _is_record(result):
            return symbol.source.define("{}(*{})", result, function, arguments)
        whole = symbol.source.define("{}(*{})", None, function, arguments)
        return result._make(whole.source.define("{}[{}]", item, whole, place) for place, item in enumerate(result))

    return cast(Callable[P, R], call)
