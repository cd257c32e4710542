"""`return_max_logits`: an operation of its own, so that other calls pay nothing. Its third result is like the LSE."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rapt.ops.differentiable import Differentiable
from rapt.ops.runner import Call, Results
from rapt.ops.unpaged import ATTENTION
from rapt.ops.unpaged_backward import BACKWARD
from rapt.ops.wrappers import is_dtensor
from rapt.problem.call import batch_first
from rapt.problem.layouts import LAYOUTS
from rapt.problem.options import Options
from rapt.problem.scalars import check_flag
from rapt.problem.tracing import fx_node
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
    return_lse = options.get("return_lse", False)
    results = WITH_MAX_LOGITS(inputs, options | {"return_lse": True} if return_lse is False else options)
    return _as_asked(results, inputs[3], return_lse)


def _as_asked(results: Results, layout: str, return_lse: bool) -> tuple[Tensor, ...]:
    if node := fx_node(_as_asked, results, layout, return_lse):
        return node[0]
    out, lse, maxima = results
    by_head = _by_head_of_shards if is_dtensor(maxima) else _by_head
    largest = by_head(maxima.detach(), lse.detach(), LAYOUTS[layout].q_format.index("h"))
    return (out, lse, largest) if return_lse else (out, largest)


def _by_head(maxima: Tensor, lse: Tensor, axis: int) -> Tensor:
    if maxima.is_nested:
        maxima, lse, axis = maxima.values(), lse.values(), axis - 1
    # A kernel's maximum drops a NaN score, and has none for an overlong request. The LSE shows both.
    maxima = maxima.masked_fill(lse.isnan(), math.nan)
    # `amax` refuses an empty axis, and a traced program cannot ask whether it has one.
    widths = [width for other in reversed(range(maxima.ndim)) for width in (0, int(other != axis))]
    return pad(maxima, widths, value=-math.inf).amax([other for other in range(maxima.ndim) if other != axis])


def _by_head_of_shards(maxima: Any, lse: Any, axis: int) -> Tensor:
    """DTensor's own padding would gather the shards, and its `amax` fails on an empty one."""
    from torch.distributed.tensor import DTensor, Partial, Shard

    placements = [Shard(0) if x.is_shard(axis) else Partial("max") if x.is_shard() else x for x in maxima.placements]
    local = _by_head(maxima.to_local(), lse.to_local(), axis)
    return DTensor.from_local(local, maxima.device_mesh, placements, shape=maxima.shape[axis : axis + 1], stride=(1,))
