"""Interval arithmetic over a mask function, which settles most cells without a look at their pairs.

What depends on the rows alone or on the keys alone is evaluated, and reduced to its least and its most over the cell.
What depends on both is bounded from those. A bound may be loose, and is never wrong.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from rapt.problem.functions.code import Function
from rapt.problem.functions.expression import INPUT_NODES, Node, cast, compare, literal, to_function, to_nodes, where
from rapt.problem.functions.operators import OPERATORS, add, bitwise, invert, neg, sub

_BITS = {"i32": 32, "i64": 64}


class Interval(NamedTuple):
    low: Node
    high: Node


def cell_state(function: Function) -> Function:
    """Gives a cell's state, where partial stands for unknown. Its rows and its keys each lie along the last axis."""
    axes: dict[Node, frozenset[Node]] = {}
    intervals: dict[Node, Interval | None] = {}  # floats have none, as they may be NaN
    for node in (nodes := to_nodes(function)):
        own = frozenset({node} & {INPUT_NODES.row, INPUT_NODES.key})
        axes[node] = own.union(*[axes[operand] for operand in node.operands])
        operands = [interval for operand in node.operands if (interval := intervals[operand]) is not None]
        if node.kind == "f32":
            intervals[node] = None
        elif len(axes[node]) < 2:
            intervals[node] = _extremes(node) if axes[node] else Interval(node, node)
        else:
            intervals[node] = _bound(node, operands) if len(operands) == len(node.operands) else _any(node.kind)
    low, high = intervals[nodes[-1]] or _any("bool")
    return to_function(add(cast(low, "i32"), high))


def _extremes(node: Node) -> Interval:
    number = cast(node, "i32") if node.kind == "bool" else node
    return Interval(*[cast(Node(op, number.kind, None, number), node.kind) for op in ("least", "most")])


def _any(kind: str) -> Interval:
    low, high = (0, 1) if kind == "bool" else (-(2 ** (_BITS[kind] - 1)), 2 ** (_BITS[kind] - 1) - 1)
    return Interval(literal(low, kind), literal(high, kind))


def _if_all(conditions: list[Node], interval: Interval) -> Interval:
    holds = reduce(_and, conditions)
    return Interval(*[where(holds, *pair) for pair in zip(interval, _any(interval.low.kind), strict=True)])


def _and(a: Node, b: Node) -> Node:
    return bitwise("and", a, b)


def _or(a: Node, b: Node) -> Node:
    return bitwise("or", a, b)


def _negated(x: Interval) -> Interval:
    return Interval(invert(x.high), invert(x.low))


def _equal(a: Interval, b: Interval) -> Interval:
    surely = _and(compare("le", a.high, b.low), compare("le", b.high, a.low))
    return Interval(surely, _and(compare("le", a.low, b.high), compare("le", b.low, a.high)))


def _absolute(x: Interval) -> Interval:
    larger = OPERATORS["maximum"]
    return Interval(larger(larger(x.low, neg(x.high)), literal(0, x.low.kind)), larger(neg(x.low), x.high))


def _chosen(condition: Interval, a: Interval, b: Interval) -> Interval:
    either = OPERATORS["minimum"](a.low, b.low), OPERATORS["maximum"](a.high, b.high)
    ends = zip(a, either, b, strict=True)
    return Interval(*[where(condition.low, x, where(condition.high, both, y)) for x, both, y in ends])


_ARITHMETIC: dict[str, Callable[..., Interval]] = {
    "add": lambda a, b: Interval(add(a.low, b.low), add(a.high, b.high)),
    "sub": lambda a, b: Interval(sub(a.low, b.high), sub(a.high, b.low)),
    "abs": _absolute,
}
_LOGIC: dict[str, Callable[..., Interval]] = {
    "lt": lambda a, b: Interval(compare("lt", a.high, b.low), compare("lt", a.low, b.high)),
    "le": lambda a, b: Interval(compare("le", a.high, b.low), compare("le", a.low, b.high)),
    "eq": _equal,
    "ne": lambda a, b: _negated(_equal(a, b)),
    "xor": lambda a, b: _negated(_equal(a, b)),
    "and": lambda a, b: Interval(*map(_and, a, b)),
    "or": lambda a, b: Interval(*map(_or, a, b)),
}


def _bound(node: Node, operands: list[Interval]) -> Interval:
    if node.op == "where":
        return _chosen(*operands)
    if node.kind == "bool" and node.op in _LOGIC:
        return _LOGIC[node.op](*operands)
    if node.op == "cast" and node.operands[0].kind != "i64":
        return Interval(*[cast(end, node.kind) for end in operands[0]])
    if node.op in _ARITHMETIC:  # unless it could wrap round
        limit = 2 ** (_BITS[node.kind] - 2)
        above = [compare("lt", literal(-limit, node.kind), x.low) for x in operands]
        below = [compare("lt", x.high, literal(limit, node.kind)) for x in operands]
        return _if_all(above + below, _ARITHMETIC[node.op](*operands))
    # Any other step is known where each of its operands has one value. Elsewhere, 1 is a safe divisor.
    are_points = [compare("eq", *x) for x in operands]
    points = [where(is_point, x.low, literal(1, x.low.kind)) for is_point, x in zip(are_points, operands, strict=True)]
    value = Node(node.op, node.kind, node.detail, *points)
    return _if_all(are_points, Interval(value, value))
