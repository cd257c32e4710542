"""`merge`: combines attention results over disjoint keys."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rapt.dispatch.auxiliary import MERGE, choose
from rapt.ops.differentiation import Gradient
from rapt.ops.launch import allocate_results, on_device, overwritten, scratch_buffer
from rapt.ops.library import call_operator, check_are_tensors, define_operators, is_traced
from rapt.problem.hardware import device_hardware
from rapt.problem.merge import Part, check_part_counts, describe_merge
from rapt.problem.options import check_pipeline_name
from rapt.problem.tensors import records_gradient, refuse_gradients
from rapt.problem.tracing import fx_node, without_guards
from rapt.reference.merge import differentiate_merge
from rapt.runtime.workspace import Workspace, measure


def merge(
    outs: Sequence[Tensor],
    lses: Sequence[Tensor],
    *,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    pipeline: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Combines the results of the same queries over disjoint sets of keys into their result over all the keys.

    Sums are in fp32 and are rounded once, however many parts there are. Give sinks to one part only, or they are
    counted more than once. Both results are differentiable in every part; an empty part gets gradient 0.

    Args:
        outs: Each part's output, [..., dim], with any strides; all of one shape and dtype.
        lses: Each part's fp32 log-sum-exp, [...], as return_lse gives it. Where it is -inf, or FlashAttention-2's
            +inf, the part is empty, and its output there is ignored, NaN included. A row that is empty in every part
            gives 0 and -inf.
        out: Where to write the output. It may share no memory with a part. Like workspace, it is refused where a
            gradient is recorded.
        workspace: Scratch, as for `rapt.attention`. Only a merge of more than eight parts needs any.
        pipeline: Forces "portable" or "torch".

    Returns:
        (output, LSE), which can itself be a part of another merge.
    """
    check_pipeline_name(pipeline)
    check_part_counts(outs, lses)
    recorded = records_gradient((*outs, *lses), out, workspace)
    if is_traced(outs[0]):
        if node := fx_node(merge, outs, lses, out=out, workspace=workspace, pipeline=pipeline):
            return node[0]
        for name, parts in (("outs", outs), ("lses", lses)):
            check_are_tensors({f"{name}[{index}]": part for index, part in enumerate(parts)}, {})
        refuse_gradients({"out": out})
        return call_operator(_OPERATORS, (list(outs), list(lses), pipeline), out, workspace)
    return _Merge.apply(pipeline, *outs, *lses) if recorded else _run(outs, lses, pipeline, out, workspace)


def _run(
    outs: Sequence[Tensor], lses: Sequence[Tensor], pipeline: str | None, out: Tensor | None, workspace: Tensor | None
) -> tuple[Tensor, Tensor]:
    call = describe_merge(outs, lses, out)
    first = call.parts[0].out
    chosen, _ = choose(MERGE, device_hardware(first.device), pipeline)
    needed = measure(lambda sizing: chosen.lay_out(call, sizing))
    buffer = scratch_buffer(workspace, needed, first.device, lambda: call.named_inputs() | {"out": out})
    out = first.new_empty(first.shape) if out is None else overwritten(out)
    lse = first.new_empty(first.shape[:-1], dtype=torch.float32)
    if out.numel():
        with on_device(first.device):
            chosen.launch(call, chosen.lay_out(call, Workspace(buffer)), Part(out, lse))
    return out, lse


def _fake(
    outs: Sequence[Tensor], lses: Sequence[Tensor], pipeline: str | None, out: Tensor | None, workspace: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    with without_guards(outs[0]):
        describe_merge(outs, lses, out)
    return allocate_results(outs[0], outs[0].shape, out, return_lse=True)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    outs, lses, _ = inputs
    ctx.save_for_backward(*outs, *lses)


def _backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[list[Tensor], list[Tensor], None]:
    saved = ctx.saved_tensors
    count = len(saved) // 2
    parts = [Part(out, lse) for out, lse in zip(saved[:count], saved[count:], strict=True)]
    gradients = differentiate_merge(parts, Part(grad_out, grad_lse))
    return [part.out for part in gradients], [part.lse for part in gradients], None


class _Merge(torch.autograd.Function):
    """The operator's autograd without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, pipeline: str | None, *parts: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*parts)
        count = len(parts) // 2
        return _run(parts[:count], parts[count:], pipeline, None, None)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        of_outs, of_lses, _ = _backward(ctx, *gradients)
        return None, *of_outs, *of_lses


_OPERATORS = define_operators(
    "merge", "Tensor[] outs, Tensor[] lses, str? pipeline", _run, _fake, Gradient(_save, _backward)
)
