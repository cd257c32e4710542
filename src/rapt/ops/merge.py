"""`merge`: combines attention results over disjoint keys."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rapt.ops import registries
from rapt.ops.differentiation import Gradient
from rapt.ops.operation import Operation
from rapt.ops.runner import Call, Results, output_and_lse
from rapt.problem.merge import Part, check_part_counts, describe_merge
from rapt.problem.options import Options
from rapt.reference.merge import differentiate_merge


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
    results = MERGE(merge_inputs(outs, lses), {"out": out, "workspace": workspace, "pipeline": pipeline})
    return results[0], results[1]


class _Parts(NamedTuple):
    outs: list[Tensor]
    lses: list[Tensor]


def merge_inputs(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Any, ...]:
    check_part_counts(outs, lses)
    return list(outs), list(lses)


def _describe(parts: _Parts, options: Options) -> Call:
    call = describe_merge(*parts, options.out)
    return Call(call, call.named_inputs(), lambda out, lse: Part(out, lse) if out.numel() else None)


def _allocate(parts: _Parts, options: Options) -> Results:
    return output_and_lse(parts.outs[0], parts.outs[0].shape[-1], options._replace(return_lse=True))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    outs, lses, _ = inputs
    ctx.save_for_backward(*outs, *lses)


def _backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[list[Tensor], list[Tensor], None]:
    saved = ctx.saved_tensors
    count = len(saved) // 2
    parts = [Part(out, lse) for out, lse in zip(saved[:count], saved[count:], strict=True)]
    gradients = differentiate_merge(parts, Part(grad_out, grad_lse))
    return [part.out for part in gradients], [part.lse for part in gradients], None


MERGE = Operation(
    "merge",
    _Parts,
    _describe,
    registries.MERGE,
    _allocate,
    options=("out", "workspace", "pipeline"),
    gradient=Gradient(_save, _backward),
)
