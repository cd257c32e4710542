"""`explain`: which pipeline a call would take, why no other, and how much scratch it needs."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from rapt.dispatch.auxiliary import APPEND, MERGE, choose
from rapt.dispatch.catalog import select, select_backward
from rapt.dispatch.impl import Selection
from rapt.dispatch.sparse import select_sparse
from rapt.ops.attention import attention, packed_attention, paged_attention, varlen_attention
from rapt.ops.autocast import autocast, autocast_dtype
from rapt.ops.cache import append_kv, cast_new_rows
from rapt.ops.launch import check_workspace
from rapt.ops.merge import merge
from rapt.ops.plan_paged import plan_paged, sort_plan_tensors
from rapt.ops.sparse import sparse_attention
from rapt.ops.sparse_autograd import cast_sparse
from rapt.ops.sparse_launch import backward_selection
from rapt.problem.append import describe_append
from rapt.problem.call import Call
from rapt.problem.errors import UnsupportedError
from rapt.problem.hardware import Hardware, device_hardware, named_hardware, real_device
from rapt.problem.merge import describe_merge
from rapt.problem.options import Options, check_pipeline_name
from rapt.problem.paged import describe_paged
from rapt.problem.scalars import wrong_type
from rapt.problem.sparse import SparseInputs, describe_sparse
from rapt.problem.tensors import records_gradient, requires_grad
from rapt.problem.unpaged import (
    Inputs,
    attention_records_gradient,
    backward_problem,
    dense_inputs,
    describe_unpaged,
    packed_inputs,
    varlen_inputs,
)
from rapt.runtime.workspace import measure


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
            `sparse_attention`, `merge` or `append_kv`.
        target: An architecture, such as "sm80", "sm90", "gfx950" or "cpu", which stands for its flagship card. By
            default the tensors' device; for meta tensors, the current GPU if there is one, or else the CPU.
    """
    if not callable(fn) or fn not in _EXPLAINERS:
        names = ", ".join(f"rapt.{known.__name__}" for known in _EXPLAINERS)
        raise TypeError(f"fn is {getattr(fn, '__name__', fn)!r}; it must be one of the functions {names}")
    if target is not None and not isinstance(target, str):
        raise wrong_type("target", target, 'the name of an architecture, such as "sm90", or None')
    bound = inspect.signature(fn).bind(*args, **kwargs)
    bound.apply_defaults()
    return _EXPLAINERS[fn](target, **bound.arguments)


def _hardware(target: str | None, device: torch.device) -> Hardware:
    return device_hardware(real_device(device)) if target is None else named_hardware(target)


def _take_options(arguments: dict[str, Any]) -> Options:
    return Options(**{name: arguments.pop(name) for name in Options._fields if name in arguments})


def _explain_forward(call: Call, options: Options, hardware: Hardware) -> Explanation:
    selection = select(call.problem, hardware, options.pipeline)
    if options.workspace is not None:
        others = call.named_inputs() | {"out": options.out}
        check_workspace(options.workspace, selection.workspace_bytes, call.device, others)
    return Explanation(hardware.arch, selection.pipeline.name, dict(selection.rejected), selection.workspace_bytes)


def _explain_unpaged(gather: Callable[..., Inputs], target: str | None, **arguments: Any) -> Explanation:
    options = _take_options(arguments)
    inputs = gather(**arguments)
    inputs = inputs._replace(tensors=autocast(inputs.tensors))
    recorded = attention_records_gradient(inputs, options)
    call = describe_unpaged(inputs, options)
    hardware = _hardware(target, call.device)
    forward = _explain_forward(call, options, hardware)
    learned_bias = options.bias if requires_grad(options.bias) else None
    problem = backward_problem(call.problem, options.deterministic, learned_bias)
    try:
        backward = select_backward(problem, hardware, options.pipeline)
    except UnsupportedError:
        if recorded:
            raise
        return forward
    return _with_backward(forward, backward)


def _with_backward(forward: Explanation, backward: Selection) -> Explanation:
    return replace(
        forward,
        backward_workspace_bytes=backward.workspace_bytes,
        backward_pipeline=backward.pipeline.name,
        backward_rejected=dict(backward.rejected),
    )


def _explain_paged(target: str | None, q: Any, **arguments: Any) -> Explanation:
    options = _take_options(arguments)
    (q,) = autocast((q,), arguments["k_cache"])
    records_gradient((q, *arguments.values(), options.sinks, options.alibi_slopes), options.out, None)
    call = describe_paged(q, **arguments, options=options)
    return _explain_forward(call, options, _hardware(target, call.device))


def _explain_plan(target: str | None, **arguments: Any) -> Explanation:
    layer, _, _ = sort_plan_tensors(*(arguments[name] for name in ("q", "k_cache", "v_cache", "page_table", "kv_lens")))
    if layer is None:
        raise ValueError(
            "plan_paged was given no q, k_cache or v_cache; explain needs them for their shapes (meta tensors will do)"
        )
    with torch.no_grad():
        return _explain_paged(target, **arguments)


def _explain_sparse(target: str | None, v_dim: int | None, **arguments: Any) -> Explanation:
    inputs = cast_sparse(SparseInputs(*(arguments.pop(name) for name in SparseInputs._fields)))
    options = _take_options(arguments)
    records_gradient(inputs, options.out, options.workspace)
    problem = describe_sparse(inputs, v_dim, options)
    hardware = _hardware(target, inputs.q.device)
    chosen = select_sparse(problem, hardware, options.pipeline)
    if options.workspace is not None:
        others = inputs._asdict() | {"out": options.out}
        check_workspace(options.workspace, chosen.workspace_bytes, inputs.q.device, others)
    forward = Explanation(hardware.arch, chosen.pipeline.name, dict(chosen.rejected), chosen.workspace_bytes)
    return _with_backward(forward, backward_selection(problem, hardware, options))


def _explain_merge(target: str | None, pipeline: str | None, workspace: object, **arguments: Any) -> Explanation:
    check_pipeline_name(pipeline)
    call = describe_merge(**arguments)
    records_gradient(call.named_inputs().values(), arguments["out"], workspace)
    device = call.parts[0].out.device
    hardware = _hardware(target, device)
    chosen, rejected = choose(MERGE, hardware, pipeline)
    needed = measure(lambda sizing: chosen.lay_out(call, sizing))
    if workspace is not None:
        check_workspace(workspace, needed, device, call.named_inputs() | {"out": arguments["out"]})
    return Explanation(hardware.arch, chosen.name, dict(rejected), needed)


def _explain_append(target: str | None, k: Any, v: Any, pipeline: str | None, **arguments: Any) -> Explanation:
    check_pipeline_name(pipeline)
    k, v = cast_new_rows(k, v, autocast_dtype(k, arguments["k_cache"]))
    hardware = _hardware(target, describe_append(k, v, **arguments).page_table.device)
    chosen, rejected = choose(APPEND, hardware, pipeline)
    return Explanation(hardware.arch, chosen.name, dict(rejected), 0)


_EXPLAINERS: dict[Callable[..., object], Callable[..., Explanation]] = {
    attention: partial(_explain_unpaged, dense_inputs),
    varlen_attention: partial(_explain_unpaged, varlen_inputs),
    packed_attention: partial(_explain_unpaged, packed_inputs),
    paged_attention: _explain_paged,
    plan_paged: _explain_plan,
    sparse_attention: _explain_sparse,
    merge: _explain_merge,
    append_kv: _explain_append,
}
