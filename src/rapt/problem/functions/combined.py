"""A call's masks as one function and its biases as another, for kernels that have no code of their own for each."""

from torch import Tensor

from rapt.problem.functions.code import Function
from rapt.problem.functions.expression import INPUT_NODES, Node, apply, cast, literal, load, to_function, to_nodes

_SCORE, _BATCH, _HEAD, _ROW, _KEY, _SHIFT = INPUT_NODES[:6]


def _load(expanded: Tensor, *indices: Node) -> Node:
    """The batch always takes its index, which costs nothing, so that a batch of one is no kernel of its own."""
    axes = zip(indices, expanded.stride()[1:], strict=True)
    return load(expanded, _BATCH, *[literal(0, "i32") if stride == 0 else index for index, stride in axes])


def all_of(mask: Tensor | None, *functions: Function | None) -> Function | None:
    """`mask` is expanded to four axes."""
    parts = [to_nodes(function)[-1] for function in functions if function is not None]
    if mask is not None:
        parts.append(_load(mask, _HEAD, _ROW, _KEY))
    while len(parts) > 1:
        parts.append(apply("and", parts.pop(), parts.pop(), least="bool"))
    return to_function(parts[0]) if parts else None


def after_biases(bias: Tensor | None, slopes: Tensor | None, score_mod: Function | None) -> Function | None:
    """`bias` is expanded to four axes, and ALiBi's `slopes` to two."""
    score = _SCORE
    if bias is not None:
        score = apply("add", score, _load(bias, _HEAD, _ROW, _KEY))
    if slopes is not None:
        distance = apply("abs", cast(apply("sub", apply("add", _ROW, _SHIFT), _KEY), "f32"))
        score = apply("sub", score, apply("mul", _load(slopes, _HEAD), distance))
    if score is _SCORE:
        return score_mod
    return to_function(score if score_mod is None else to_nodes(score_mod, {"score": score})[-1])
