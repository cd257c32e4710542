"""Expressions over one score, as graphs of `Node`, and the conversions between those and code."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.problem.errors import UnsupportedError
from rapt.problem.functions.code import INPUTS, INTEGER_LIMIT, KINDS, Function, literal_value, steps_of
from rapt.problem.scalars import FP32_MAX

_RANKS = {kind: rank for rank, kind in enumerate(KINDS)}
_KIND_OF = {
    torch.bool: "bool",
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32), "i32"),
    torch.int64: "i64",
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), "f32"),
}


class Node:
    """A step whose detail is the number or the tensor itself."""

    def __init__(self, op: str, kind: str, detail: Any, *operands: "Node", is_count: bool = False) -> None:
        self.op, self.kind, self.detail, self.operands = op, kind, detail, operands
        self.is_count = is_count  # it is never negative
        self.has_score: bool = (op == "input" and detail == 0) or any(x.has_score for x in operands)


Number = bool | int | float
Operand = Node | Number


class Inputs(NamedTuple):
    score: Node
    batch: Node
    head: Node
    row: Node
    key: Node
    shift: Node
    grad: Node
    scatters: Node
    offset: Node


INPUT_NODES = Inputs(
    *(
        Node("input", kind, place, is_count=name in ("batch", "head", "row", "key"))
        for place, (name, kind) in enumerate(INPUTS.items())
    )
)


def kind_of(dtype: torch.dtype) -> str:
    if dtype not in _KIND_OF:
        raise UnsupportedError(f"{dtype} cannot be lowered; use bool, integers or floats of 16 bits or more")
    return _KIND_OF[dtype]


def literal(value: Number, kind: str) -> Node:
    """Part of the code, so another value is another kernel."""
    return Node("literal", kind, float(value) if kind == "f32" else int(value), is_count=value >= 0)


def number(value: Number, kind: str) -> Node:
    """An argument of the kernel, where it can be."""
    if kind == "bool":
        return literal(bool(value), kind)
    if kind != "f32":
        if not -(2**63) <= value < 2**63:
            raise UnsupportedError(f"{value} does not fit int64")
        return Node("number", kind, int(value)) if abs(value) < INTEGER_LIMIT else literal(value, kind)
    return Node("number", kind, float(value)) if abs(value) <= FP32_MAX else literal(value * float("inf"), kind)


def index_number(value: Any) -> Node:
    """An integer that may be a symbol, so that nothing is asked of it here. The call checks its range."""
    return Node("number", "i32", value)


def cast(x: Operand, kind: str) -> Node:
    if not isinstance(x, Node):
        return number(x, kind)
    if x.kind == kind:
        return x
    if kind == "bool":
        return Node("ne", kind, None, x, literal(0, x.kind))
    return Node("cast", kind, None, x, is_count=x.is_count and kind != "f32" and _RANKS[x.kind] < _RANKS[kind])


def common_kind(*operands: Operand, least: str = "bool") -> str:
    kinds = [least]
    for x in operands:
        if isinstance(x, Node):
            kinds.append(x.kind)
        elif not isinstance(x, bool):
            kinds.append("f32" if isinstance(x, float) else "i32" if -(2**31) <= x < 2**31 else "i64")
    return max(kinds, key=lambda kind: _RANKS[kind])


def apply(op: str, *operands: Operand, least: str = "i32", gives: str | None = None) -> Node:
    """One step, on operands that are promoted to one kind."""
    kind = common_kind(*operands, least=least)
    return Node(op, gives or kind, None, *[cast(x, kind) for x in operands])


def compare(op: str, a: Operand, b: Operand) -> Node:
    return apply(op, a, b, gives="bool")


def where(condition: Node, a: Operand, b: Operand) -> Node:
    kind = common_kind(a, b)
    return Node("where", kind, None, condition, cast(a, kind), cast(b, kind))


def load(tensor: Tensor, *indices: Node) -> Node:
    return Node("load", kind_of(tensor.dtype), tensor, *indices)


def load_broadcast(tensor: Tensor, *indices: Node) -> Node:
    """Axes that repeat take no index, so that the load is shared along them."""
    axes = zip(indices, tensor.shape, tensor.stride(), strict=True)
    return load(tensor, *[literal(0, "i32") if size == 1 or stride == 0 else index for index, size, stride in axes])


def in_order(roots: Sequence[Node]) -> list[Node]:
    """All that the roots depend on, each after its operands."""
    order: list[Node] = []
    seen: set[int] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            order.append(node)
        elif id(node) not in seen:
            seen.add(id(node))
            pending += [(node, True), *[(x, False) for x in reversed(node.operands)]]
    return order


def to_function(result: Node, effects: Sequence[Node] = ()) -> Function:
    tensors: list[Tensor] = []
    numbers: dict[bool, list[Any]] = {False: [], True: []}
    places: dict[int, int] = {}
    steps: list[str] = []

    def place_of(tensor: Tensor) -> int:
        for place, known in enumerate(tensors):
            if known is tensor:
                return place
        tensors.append(tensor)
        return len(tensors) - 1

    for node in in_order([*effects, Node("cast", result.kind, None, result) if effects else result]):
        detail = node.detail
        if node.op == "number":
            own = numbers[node.kind == "f32"]
            own.append(detail)
            detail = len(own) - 1
        elif node.op == "size":
            detail = f"{place_of(detail[0])}:{detail[1]}"
        elif node.op in ("load", "scatter"):
            detail = place_of(detail)
        places[id(node)] = len(steps)
        operands = [str(places[id(x)]) for x in node.operands]
        steps.append(" ".join([node.op, node.kind, "_" if detail is None else str(detail), *operands]))
    return Function(";".join(steps), tuple(tensors), tuple(numbers[False]), tuple(numbers[True]))


def to_nodes(function: Function, inputs: Mapping[str, Node] | None = None) -> list[Node]:
    """One for each step. `inputs` stand in for those of their names."""
    nodes: list[Node] = []
    given = INPUT_NODES._replace(**inputs or {})
    for op, kind, text, operands in steps_of(function.code):
        detail: Any = None
        if op == "number":
            detail = (function.floats if kind == "f32" else function.integers)[int(text)]
        elif op == "literal":
            detail = literal(literal_value(kind, text), kind).detail
        elif op == "size":
            place, axis = map(int, text.split(":"))
            detail = function.tensors[place], axis
        elif op == "load":
            detail = function.tensors[int(text)]
        nodes.append(given[int(text)] if op == "input" else Node(op, kind, detail, *[nodes[x] for x in operands]))
    return nodes
