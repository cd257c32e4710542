"""`explain`: which pipeline a call would take, why no other, and how much scratch it needs."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from rapt.ops.attention import attention, paged_attention, varlen_attention
from rapt.ops.cache import append_kv
from rapt.ops.launch import check_workspace
from rapt.ops.merge import merge
from rapt.ops.plan_paged import plan_paged, sort_plan_tensors
from rapt.pipelines.auxiliary import APPEND, MERGE, choose
from rapt.pipelines.catalog import select
from rapt.problem.append import describe_append
from rapt.problem.call import Call
from rapt.problem.dense import describe_dense
from rapt.problem.hardware import Hardware, device_hardware, named_hardware
from rapt.problem.merge import describe_merge
from rapt.problem.options import Options, check_pipeline_name
from rapt.problem.paged import describe_paged
from rapt.problem.scalars import wrong_type
from rapt.problem.varlen import describe_varlen
from rapt.workspace import measure


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `rapt.explain` found. It prints as a table."""

    target: str
    pipeline: str
    rejected: dict[str, str]  # every other pipeline's name, and why it was not taken
    workspace_bytes: int
    backward_workspace_bytes: int = 0

    def __repr__(self) -> str:
        rows = [
            ("target", self.target),
            ("pipeline", self.pipeline),
            ("workspace", f"{self.workspace_bytes} bytes"),
            ("backward workspace", f"{self.backward_workspace_bytes} bytes"),
            *((f"not {name}", reason) for name, reason in self.rejected.items()),
        ]
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:<{width}}  {value}" for label, value in rows)


def explain(fn: Callable[..., object], *args: Any, target: str | None = None, **kwargs: Any) -> Explanation:
    """Says how `fn(*args, **kwargs)` would run. It runs and allocates nothing, so the tensors may be meta tensors.

    Arguments that the call would refuse raise the same error here.

    Args:
        fn: `rapt.attention`, `varlen_attention`, `paged_attention`, `plan_paged`, `merge` or `append_kv`.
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
    if target is not None:
        return named_hardware(target)
    if device.type == "meta":
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return device_hardware(device)


def _explain_attention(describe: Callable[..., Call], target: str | None, **arguments: Any) -> Explanation:
    options = Options(**{name: arguments.pop(name) for name in Options._fields if name in arguments})
    call = describe(**arguments, options=options)
    hardware = _hardware(target, call.device)
    selection = select(call.problem, hardware, options.pipeline)
    if options.workspace is not None:
        others = call.named_inputs() | {"out": options.out}
        check_workspace(options.workspace, selection.workspace_bytes, call.device, others)
    return Explanation(hardware.arch, selection.pipeline.name, dict(selection.rejected), selection.workspace_bytes)


def _explain_plan(target: str | None, **arguments: Any) -> Explanation:
    layer, _, _ = sort_plan_tensors(*(arguments[name] for name in ("q", "k_cache", "v_cache", "page_table", "kv_lens")))
    if layer is None:
        raise ValueError(
            "plan_paged was given no q, k_cache or v_cache; explain needs them for their shapes (meta tensors will do)"
        )
    with torch.no_grad():
        return _explain_attention(describe_paged, target, **arguments)


def _explain_merge(target: str | None, pipeline: str | None, workspace: object, **arguments: Any) -> Explanation:
    check_pipeline_name(pipeline)
    call = describe_merge(**arguments)
    device = call.parts[0].out.device
    hardware = _hardware(target, device)
    chosen, rejected = choose(MERGE, hardware, pipeline)
    needed = measure(lambda sizing: chosen.lay_out(call, sizing))
    if workspace is not None:
        check_workspace(workspace, needed, device, call.named_inputs() | {"out": arguments["out"]})
    return Explanation(hardware.arch, chosen.name, dict(rejected), needed)


def _explain_append(target: str | None, pipeline: str | None, **arguments: Any) -> Explanation:
    check_pipeline_name(pipeline)
    hardware = _hardware(target, describe_append(**arguments).page_table.device)
    chosen, rejected = choose(APPEND, hardware, pipeline)
    return Explanation(hardware.arch, chosen.name, dict(rejected), 0)


_EXPLAINERS: dict[Callable[..., object], Callable[..., Explanation]] = {
    attention: partial(_explain_attention, describe_dense),
    varlen_attention: partial(_explain_attention, describe_varlen),
    paged_attention: partial(_explain_attention, describe_paged),
    plan_paged: _explain_plan,
    merge: _explain_merge,
    append_kv: _explain_append,
}
