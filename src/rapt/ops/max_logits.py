"""`return_max_logits`: an operation of its own, so that other calls pay nothing. Its third result is like the LSE."""

import math
from typing import Any

import torch
from torch import Tensor

from rapt.ops.differentiable import Differentiable
from rapt.ops.operation import as_asked
from rapt.ops.runner import Call, Results
from rapt.ops.unpaged import ATTENTION
from rapt.ops.unpaged_backward import BACKWARD
from rapt.problem.call import batch_first
from rapt.problem.layouts import LAYOUTS
from rapt.problem.options import Options
from rapt.problem.scalars import check_flag
from rapt.problem.unpaged import Inputs
from rapt.runtime.launch import before_launches


def _describe(inputs: Inputs, options: Options) -> Call:
    call = ATTENTION.describe(inputs, options)

    def operands(out: Tensor, lse: Tensor | None, maxima: Tensor) -> Any:
        before_launches(Tensor.fill_, maxima, -math.inf)
        own = call.operands(out, lse)
        return own and own._replace(max_logits=batch_first(maxima, LAYOUTS[inputs.layout].q_format))

    return call._replace(problem=call.problem._replace(has_max_logits=True), operands=operands)


def _allocate(inputs: Inputs, options: Options) -> Results:
    out, lse = ATTENTION.allocate(inputs, options)
    return out, lse, out.new_empty(out.shape[:-1], dtype=torch.float32)


assert ATTENTION.cast is not None
WITH_MAX_LOGITS = Differentiable(
    "attention_with_max_logits",
    Inputs,
    _describe,
    ATTENTION.registry,
    _allocate,
    ATTENTION.prepare,
    cast=ATTENTION.cast,
    backward=BACKWARD,
    results=3,
)


def attend_with_max_logits(inputs: tuple[Any, ...], options: Any, asked: object) -> tuple[Tensor, ...]:
    check_flag("return_max_logits", asked)
    *results, maxima = WITH_MAX_LOGITS(inputs, options)
    axis, maxima = LAYOUTS[inputs[3]].q_format.index("h"), maxima.detach()
    if maxima.is_nested:
        axis, maxima = axis - 1, maxima.values()
    others = [other for other in range(maxima.ndim) if other != axis]
    # The sum of no rows is 0, whose logarithm is the maximum of none.
    largest = maxima.amax(others) if maxima.numel() else maxima.sum(others).log()
    asked_for = as_asked(tuple(results), options)
    return *((asked_for,) if isinstance(asked_for, Tensor) else asked_for), largest
