"""Functions made of several: all of a call's mask functions, and a score function with ALiBi before it."""

from torch import Tensor

from rapt.problem.functions.code import Function
from rapt.problem.functions.expression import INPUT_NODES, apply, cast, load, to_function, to_nodes

_SCORE, _BATCH, _HEAD, _ROW, _KEY, _SHIFT = INPUT_NODES[:6]


def all_of(*functions: Function | None) -> Function | None:
    parts = [to_nodes(function)[-1] for function in functions if function is not None]
    while len(parts) > 1:
        parts.append(apply("and", parts.pop(), parts.pop(), least="bool"))
    return to_function(parts[0]) if parts else None


def after_alibi(slopes: Tensor | None, score_mod: Function | None) -> Function | None:
    """`slopes` are expanded to [requests, heads]."""
    if slopes is None:
        return score_mod
    distance = apply("abs", cast(apply("sub", apply("add", _ROW, _SHIFT), _KEY), "f32"))
    score = apply("sub", _SCORE, apply("mul", load(slopes, _BATCH, _HEAD), distance))
    return to_function(score if score_mod is None else to_nodes(score_mod, {"score": score})[-1])
