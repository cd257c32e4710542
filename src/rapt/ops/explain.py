"""`explain`: which pipeline a call would take, why no other, and how much scratch it needs."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rapt.ops.attention import attention, packed_attention, paged_attention, varlen_attention
from rapt.ops.cache import APPEND, WRITE, append_kv, write_kv
from rapt.ops.differentiable import Differentiable
from rapt.ops.functions import with_lowered
from rapt.ops.max_logits import WITH_MAX_LOGITS
from rapt.ops.merge import MERGE, merge, merge_inputs
from rapt.ops.operation import Operation
from rapt.ops.paged import PAGED
from rapt.ops.plan_paged import plan_paged, sort_plan_tensors
from rapt.ops.runner import check_workspace
from rapt.ops.sparse import SPARSE, sparse_attention
from rapt.ops.unpaged import ATTENTION, dense_inputs, packed_inputs, varlen_inputs
from rapt.problem.errors import UnsupportedError
from rapt.problem.hardware import device_hardware, named_hardware, real_device
from rapt.problem.options import Options, check_pipeline_name
from rapt.problem.scalars import check_flag, wrong_type
from rapt.problem.step import Step, take_causal_flags


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `rapt.explain` found. It prints as a table."""

    target: str
    pipeline: str
    rejected: dict[str, str]  # every other pipeline's name, and why it was not taken
    workspace_bytes: int
    backward_workspace_bytes: int = 0
    backward_pipeline: str | None = None  # None if the call has no backward pass, or no pipeline could run it
    backward_rejected: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        rows = [
            ("target", self.target),
            ("pipeline", self.pipeline),
            ("workspace", f"{self.workspace_bytes} bytes"),
            ("backward pipeline", self.backward_pipeline or "none"),
            ("backward workspace", f"{self.backward_workspace_bytes} bytes"),
            *((f"not {name}", reason) for name, reason in (self.rejected | self.backward_rejected).items()),
        ]
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:<{width}}  {value}" for label, value in rows)


def explain(fn: Callable[..., object], *args: Any, target: str | None = None, **kwargs: Any) -> Explanation:
    """Says how `fn(*args, **kwargs)` would run. It runs and allocates nothing, so the tensors may be meta tensors.

    Arguments that the call would refuse raise the same error here. The backward pass is reported whether or not q, k
    and v require grad, and includes the bias's gradient only if the bias does. Under autocast the inputs are cast, as
    the call would cast them.

    Args:
        fn: `rapt.attention`, `varlen_attention`, `packed_attention`, `paged_attention`, `plan_paged`,
            `sparse_attention`, `merge`, `append_kv` or `write_kv`.
        target: An architecture, such as "sm80", "sm90", "gfx950" or "cpu", which stands for its flagship card. By
            default the tensors' device; for meta tensors, the current GPU if there is one, or else the CPU.
    """
    if not callable(fn) or fn not in _CALLS:
        names = ", ".join(f"rapt.{known.__name__}" for known in _CALLS)
        raise TypeError(f"fn is {getattr(fn, '__name__', fn)!r}; it must be one of the functions {names}")
    if target is not None and not isinstance(target, str):
        raise wrong_type("target", target, 'the name of an architecture, such as "sm90", or None')
    bound = inspect.signature(fn).bind(*args, **kwargs)
    bound.apply_defaults()
    operation, gather = _CALLS[fn]
    own = dict(bound.arguments)
    given = {name: own.pop(name) for name in Options._fields if name in own}
    given |= {name: own.pop(name, None) for name in (operation.diversion.keywords if operation.diversion else ())}
    if (asked := own.pop("return_max_logits", False)) is not False:
        check_flag("return_max_logits", asked)
        operation = WITH_MAX_LOGITS
    if operation is PAGED:
        own["causal_flags"] = take_causal_flags(given)
    arguments = operation.arguments(*gather(**own))
    if operation.diversion and (other := operation.diversion.reroute(arguments, given)):
        operation, arguments, given = other[0], other[0].arguments(*other[1]), dict(other[2])
    options = Options(**with_lowered(given, arguments[0]))
    # A plan computes nothing from its tensors, so they may require grad.
    with torch.set_grad_enabled(torch.is_grad_enabled() and fn is not plan_paged):
        return _explain(operation, operation.autocast(arguments), options, target)


def _explain(operation: Operation, arguments: Any, options: Options, target: str | None) -> Explanation:
    check_pipeline_name(forced := options.pipeline)
    recorded = operation.records_gradient(arguments, options)
    call = operation.describe(arguments, options)
    hardware = device_hardware(real_device(call.lead.device)) if target is None else named_hardware(target)
    selection = operation.registry.select(call.problem, hardware, forced)
    if options.workspace is not None:
        check_workspace(options.workspace, selection.workspace_bytes, call, options)
    rejected = operation.registry.rejected(call.problem, hardware, forced, selection.impl)
    forward = Explanation(hardware.arch, selection.impl.name, rejected, selection.workspace_bytes)
    if not isinstance(operation, Differentiable):
        return forward
    registry = operation.backward.registry
    try:
        problem = operation.backward_problem(call.problem, options)
        backward = registry.select(problem, hardware, forced)
    except UnsupportedError:
        if recorded:
            raise
        return forward
    return replace(
        forward,
        backward_workspace_bytes=backward.workspace_bytes,
        backward_pipeline=backward.impl.name,
        backward_rejected=registry.rejected(problem, hardware, forced, backward.impl),
    )


def _plan_inputs(
    q: Any, k_cache: Any, v_cache: Any, page_table: Any, kv_lens: Any, q_rope: Any, **rest: Any
) -> tuple[Any, ...]:
    layer, *metadata = sort_plan_tensors(q, k_cache, v_cache, page_table, kv_lens)
    if layer is None:
        raise ValueError(
            "plan_paged was given no q, k_cache or v_cache; explain needs them for their shapes (meta tensors will do)"
        )
    return *layer, *Step(*metadata, **rest), None, None, q_rope


# Each call's operation, and what turns its own arguments into that one's.
_CALLS: dict[Callable[..., object], tuple[Operation, Callable[..., tuple[Any, ...]]]] = {
    attention: (ATTENTION, dense_inputs),
    varlen_attention: (ATTENTION, varlen_inputs),
    packed_attention: (ATTENTION, packed_inputs),
    paged_attention: (PAGED, PAGED.arguments),
    plan_paged: (PAGED, _plan_inputs),
    sparse_attention: (SPARSE, SPARSE.arguments),
    merge: (MERGE, merge_inputs),
    append_kv: (APPEND, APPEND.arguments),
    write_kv: (WRITE, WRITE.arguments),
}
