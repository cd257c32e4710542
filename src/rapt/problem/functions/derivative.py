"""Reverse-mode differentiation of a score function, into another function."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from rapt.problem.functions.code import Function
from rapt.problem.functions.expression import INPUT_NODES, Node, cast, to_function, to_nodes, where
from rapt.problem.functions.operators import add, bitwise, constant, mul, neg, real, reciprocal, sign, sub

# By op: from the result's gradient, the result and the operands, to each operand's gradient.
_RULES: dict[str, Callable[..., tuple[Node | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, neg(g)),
    "mul": lambda g, y, a, b: (mul(g, b), mul(g, a)),
    "div": lambda g, y, a, b: (mul(g, reciprocal(b)), neg(mul(g, mul(y, reciprocal(b))))),
    "where": lambda g, y, condition, a, b: (None, where(condition, g, constant(0)), where(condition, constant(0), g)),
    "abs": lambda g, y, x: (mul(g, sign(x)),),
    "exp": lambda g, y, x: (mul(g, y),),
    "exp2": lambda g, y, x: (mul(g, mul(y, constant(math.log(2)))),),
    "log": lambda g, y, x: (mul(g, reciprocal(x)),),
    "log2": lambda g, y, x: (mul(g, reciprocal(mul(x, constant(math.log(2))))),),
    "sqrt": lambda g, y, x: (mul(g, reciprocal(add(y, y))),),
    "sin": lambda g, y, x: (mul(g, real("cos", x)),),
    "cos": lambda g, y, x: (neg(mul(g, real("sin", x))),),
    "tanh": lambda g, y, x: (mul(g, sub(constant(1), mul(y, y))),),
    "erf": lambda g, y, x: (mul(g, mul(real("exp", neg(mul(x, x))), constant(2 / math.sqrt(math.pi)))),),
}


def derivative(function: Function, sums: Sequence[Tensor | None] = ()) -> Function:
    """Gives the score's gradient from the input `grad`, and adds each captured tensor's to its fp32 `sums`, if any.

    Where `grad` is 0, as for a hidden score, so are all of these, whatever the function holds there.
    """
    nodes, grad = to_nodes(function), INPUT_NODES.grad
    targets = {id(tensor): own for tensor, own in zip(function.tensors, sums, strict=False) if own is not None}
    gradients = {id(nodes[-1]): grad}
    counts, scatters = cast(grad, "bool"), []
    for node in reversed(nodes):
        if (own := gradients.get(id(node))) is None:
            continue
        if node.op == "load" and id(node.detail) in targets:
            share = where(bitwise("and", counts, INPUT_NODES.scatters), own, constant(0))
            scatters.append(Node("scatter", "f32", targets[id(node.detail)], share, *node.operands))
        elif node.op in _RULES:
            for operand, part in zip(node.operands, _RULES[node.op](own, node, *node.operands), strict=True):
                if part is not None:
                    gradients[id(operand)] = add(gradients[id(operand)], part) if id(operand) in gradients else part
    of_score = gradients.get(id(INPUT_NODES.score), constant(0))
    return to_function(of_score if of_score is grad else where(counts, of_score, constant(0)), scatters)


def learned_sizes(function: Function, learned: Sequence[bool]) -> list[int]:
    """The gradients of the learned tensors lie one after another in a flat tensor. The others have size 0."""
    return [tensor.numel() if is_learned else 0 for tensor, is_learned in zip(function.tensors, learned, strict=True)]


def learned_views(flat: Tensor, function: Function, learned: Sequence[bool]) -> list[Tensor | None]:
    views: list[Tensor | None] = []
    start = 0
    for tensor, is_learned, size in zip(function.tensors, learned, learned_sizes(function, learned), strict=True):
        views.append(flat[start : start + size].view(tuple(tensor.shape)) if is_learned else None)
        start += size
    return views
