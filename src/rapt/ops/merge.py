"""`merge`: combines attention results over disjoint keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rapt.ops.launch import on_device, scratch_buffer
from rapt.pipelines.auxiliary import MERGE, choose
from rapt.problem.hardware import device_hardware
from rapt.problem.merge import Part, describe_merge
from rapt.problem.options import check_pipeline_name
from rapt.workspace import Workspace, measure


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
    counted more than once.

    Args:
        outs: Each part's output, [..., dim], with any strides; all of one shape and dtype.
        lses: Each part's fp32 log-sum-exp, [...], as return_lse gives it. Where it is -inf the part is empty, and its
            output there is ignored, NaN included. A row that is empty in every part gives 0 and -inf.
        out: Where to write the output. It may share no memory with a part.
        workspace: Scratch, as for `rapt.attention`. Only a merge of more than eight parts needs any.
        pipeline: Forces "portable" or "torch".

    Returns:
        (output, LSE), which can itself be a part of another merge.
    """
    check_pipeline_name(pipeline)
    call = describe_merge(outs, lses, out)
    first = call.parts[0].out
    chosen, _ = choose(MERGE, device_hardware(first.device), pipeline)
    needed = measure(lambda sizing: chosen.lay_out(call, sizing))
    buffer = scratch_buffer(workspace, needed, first.device, lambda: call.named_inputs() | {"out": out})
    out = first.new_empty(first.shape) if out is None else out
    lse = first.new_empty(first.shape[:-1], dtype=torch.float32)
    if out.numel():
        with on_device(first.device):
            chosen.launch(call, chosen.lay_out(call, Workspace(buffer)), Part(out, lse))
    return out, lse
