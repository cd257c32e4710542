"""Functions, rearranged for a thread with a few rows and many columns: what a row shares is done first, and once."""

from rapt.problem.functions.code import Function
from rapt.problem.functions.expression import INPUT_NODES, Node, cast, in_order, to_function, to_nodes
from rapt.problem.functions.operators import add, neg, real, sub

_KEY, _OFFSET = INPUT_NODES.key, INPUT_NODES.offset


def by_offsets(function: Function) -> tuple[Function, int]:
    """A score function whose `key` is an origin, to which the constant `offset` is added; and its early steps.

    A distance such as ALiBi's is then converted to a float once a row, and products are fused into their sums. Results
    move by a rounding error at most.
    """
    own: dict[Node, Node] = {_KEY: add(_KEY, _OFFSET)}
    for node in (nodes := to_nodes(function)):
        operands = [own[operand] for operand in node.operands]
        if node.op == "cast" and node.kind == "f32" and (distance := _distance(node.operands[0])) is not None:
            own[node] = distance
        elif operands:
            own[node] = _fused(Node(node.op, node.kind, node.detail, *operands))
        else:
            own.setdefault(node, node)
    return _early_first(own[nodes[-1]], {INPUT_NODES.score, _OFFSET})


def early_first(function: Function, column: Node) -> tuple[Function, int]:
    """The same function, and how many of its steps, now the first, do not depend on the input `column`."""
    return _early_first(to_nodes(function)[-1], {column})


def _early_first(result: Node, late: set[Node]) -> tuple[Function, int]:
    for node in (steps := in_order([result])):
        if not late.isdisjoint(node.operands):
            late.add(node)
    early = [node for node in steps if node not in late]
    return to_function(result, early), len(early)


def _key_factor(node: Node) -> int | None:
    """The factor of the key in an integer, if it is only added and subtracted."""
    factors = [_key_factor(operand) for operand in node.operands] if node.op in ("add", "sub", "cast") else []
    if not factors or node.operands[0].kind not in ("i32", node.kind):
        return 1 if node is _KEY else None if _KEY in in_order([node]) else 0
    known = [factor for factor in factors if factor is not None]
    return None if known != factors else known[0] - known[1] if node.op == "sub" else sum(known)


def _distance(node: Node) -> Node | None:
    """An integer that rises or falls with the key, or its size, as a float."""
    if node.op == "abs":
        signed = _distance(node.operands[0])
        return None if signed is None else real("abs", signed)
    factor = _key_factor(node)
    return (add if factor == 1 else sub)(cast(node, "f32"), cast(_OFFSET, "f32")) if factor in (1, -1) else None


def _fused(node: Node) -> Node:
    """Only a product that is added to the score. Elsewhere two equal ones may cancel, and must leave exactly 0."""
    if node.kind != "f32" or node.op not in ("add", "sub"):
        return node
    rest, product = node.operands[::-1] if node.op == "add" and node.operands[1].has_score else node.operands
    if product.op != "mul" or product.has_score or not rest.has_score:
        return node
    a, b = product.operands
    return Node("fma", "f32", None, neg(a) if node.op == "sub" else a, b, rest)
