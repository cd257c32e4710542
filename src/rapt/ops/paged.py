"""The operation behind `paged_attention`.

A call that autograd records takes the operator, whose node refuses any backward pass that reaches it.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.ops import registries
from rapt.ops.autocast import autocast
from rapt.ops.differentiation import refused
from rapt.ops.library import define
from rapt.ops.operation import Operation
from rapt.ops.runner import Call, output_and_lse
from rapt.problem.audit import audit_paged
from rapt.problem.cache import Scale
from rapt.problem.call import AttentionCall
from rapt.problem.options import Options
from rapt.problem.paged import describe_paged
from rapt.problem.step import Step
from rapt.problem.tensors import requires_grad

NO_GRADIENT = refused(
    "a backward pass reached a paged call, which has no gradient; "
    "train with rapt.varlen_attention, or detach the call's result"
)


class PagedInputs(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    kv_lens: Tensor
    q_offsets: Tensor | None
    tree_mask: Tensor | None
    tree_positions: Tensor | None
    causal_flags: Tensor | None
    k_scale: Scale | None = None
    v_scale: Scale | None = None
    q_rope: Tensor | None = None


def paged_call(call: AttentionCall, step: Step) -> Call:
    return Call(
        call.problem,
        call.named_inputs(),
        lambda out, lse: call.operands(out, lse) if out.numel() else None,
        lambda: audit_paged(call.problem._replace(q_rows=call.out_shape[0]), step, call.inputs["k"].shape[0]),
    )


def cast_queries(inputs: Any) -> Any:
    q, q_rope = autocast((inputs.q, inputs.q_rope), inputs.k_cache)
    return inputs._replace(q=q, q_rope=q_rope)


def _describe(inputs: PagedInputs, options: Options) -> Call:
    step = Step(*inputs[3:9])
    return paged_call(describe_paged(*inputs[:3], step, options, *inputs[9:]), step)


PAGED = Operation(
    "paged_attention",
    PagedInputs,
    _describe,
    registries.FORWARD,
    lambda inputs, options: output_and_lse(inputs.q, inputs.v_cache.shape[-1], options),
    cast=cast_queries,
    gradient=NO_GRADIENT,
)


def forward_only(run: Callable[[], tuple[Tensor | None, ...]], inputs: Iterable[object]) -> tuple[Any, ...]:
    """Makes several steps, such as an append and a read, act in autograd as one paged call on `inputs`.

    The results depend on each input that requires grad, and refuse a backward pass. A cache keeps no history.
    """
    sources = [value for value in inputs if requires_grad(value)] if torch.is_grad_enabled() else []
    if not sources:
        return run()
    with torch.no_grad():
        results = run()
    return tuple(None if result is None else _DEPEND(result, sources) for result in results)


def _depend(result: Tensor, sources: list[Tensor]) -> Tensor:
    return result.clone()  # an operator may not return its argument


_DEPEND = define("depend", "(Tensor result, Tensor[] sources) -> Tensor", _depend, _depend, gradient=NO_GRADIENT)
