"""Finds the mask functions that Rapt's own options say faster: windows, and packed sequences."""

from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from rapt.ops.functions import folded
from rapt.problem.functions.code import INPUTS, Function, steps_of

Term = tuple[Any, ...]


class Pattern(NamedTuple):
    """A token sees from `left` before it to `right` after it; None is unbounded. Tensors are [batch, tokens]."""

    left: int | None = None
    right: int | None = None
    labels: tuple[Tensor, ...] = ()  # and only tokens with its own label in each of these
    positions: tuple[Tensor, ...] = ()  # what the window counts in, where that is not the index


def recognise(function: Function) -> Pattern | None:
    conditions = folded(_conditions, function.code)
    if conditions is None:
        return None
    lefts, rights = [], []
    labels: list[Tensor] = []
    positions: list[Tensor] = []
    for kind, table, number in conditions:
        size = 0 if number is None else function.integers[number]
        reach = size - 1 if kind == "after" else size
        if reach < 0 or (kind == "always" and reach != 0):
            return None
        lefts += [reach] * (kind in ("after", "near"))
        rights += [reach] * (kind in ("causal", "near"))
        if table is not None:
            (labels if kind == "labels" else positions).append(function.tensors[table])
    return Pattern(min(lefts) if lefts else None, min(rights) if rights else None, tuple(labels), tuple(positions))


@lru_cache(maxsize=64)
def _matched(code: str) -> tuple[Term, ...] | None:
    pending, found = [_as_term(code)], list[Term]()
    while pending:
        match pending.pop():
            case ("and", a, b):
                pending += a, b
            case ("true",):
                pass
            case ("le", ("key", table), ("row", same)) if table == same:
                found.append(("causal", table, None))
            case ("le", ("number", zero), ("row", table)):  # as transformers writes True
                found.append(("always", table, zero))
            case ("lt", ("sub", ("row", table), ("number", size)), ("key", same)) if table == same:
                found.append(("after", table, size))
            case ("le", ("abs", ("sub", ("row", table), ("key", same))), ("number", size)) if table == same:
                found.append(("near", table, size))
            case ("eq", ("row", int(table)), ("key", same)) if table == same:
                found.append(("labels", table, None))
            case _:
                return None
    return tuple(found)


def _conditions(code: str) -> tuple[Term, ...] | None:
    """For each: its kind, and the places of its table and its number. Dynamo would look through a cache."""
    return _matched(code)


def _as_term(code: str) -> Term:
    """The code as nested tuples, in which `table[batch, row]` is ("row", table) and the row itself is ("row", None)."""
    terms: list[Term] = []
    for op, kind, detail, places in steps_of(code):
        operands = [terms[place] for place in places]
        match op, kind, *operands:
            case "input", _:
                terms.append(([*INPUTS][int(detail)], None))
            case "number", "i32" | "i64":
                terms.append(("number", int(detail)))
            case "literal", "bool" if detail == "1":
                terms.append(("true",))
            case "cast", "i64", ("number", place):
                terms.append(("number", place))
            case "load", "i32" | "i64" | "bool", ("batch", None), ("row" | "key" as side, None):
                terms.append((side, int(detail)))
            case _:
                terms.append((op, *operands))
    return terms[-1]
