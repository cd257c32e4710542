"""The backward pass of dense, varlen and packed attention.

Its `out` option, for callers outside autograd, is a buffer or None for each gradient. Every element is written.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.ops import registries
from rapt.ops.differentiable import Backward
from rapt.ops.runner import Call, Results, zero
from rapt.problem.call import AttentionCall, batch_first, check_seed
from rapt.problem.functions.derivative import learned_sizes, learned_views
from rapt.problem.layouts import LAYOUTS, Layout, unpack
from rapt.problem.memory import VECTOR_BYTES, is_aligned, is_fake
from rapt.problem.options import Options
from rapt.problem.spec import Gradients, Operands
from rapt.problem.tensors import check_shape, check_tensor
from rapt.problem.unpaged import Inputs, backward_problem, describe_unpaged
from rapt.runtime.launch import before_launches

_OF = ("q", "k", "v", "bias", "sinks")


class BackwardInputs(NamedTuple):
    grad_out: Tensor | None  # with any strides; None stands for zeros
    grad_lse: Tensor | None
    out: Tensor
    lse: Tensor
    wanted: tuple[bool, ...]  # of q, k, v, bias, sinks and score_mod's tensors; the first three are computed regardless
    forward: Inputs


def _allocate(arguments: BackwardInputs, options: Options) -> Any:
    if options.out is not None:
        return options.out
    parameters = zip((options.bias, options.sinks), arguments.wanted[3:5], strict=True)
    return (
        *(None if tensor is None else _empty_gradient(tensor) for tensor in arguments.forward[:3]),
        *(tensor.new_empty(tensor.shape) if tensor is not None and wanted else None for tensor, wanted in parameters),
        _learned_sums(arguments, options),
    )


def _learned_sums(arguments: BackwardInputs, options: Options) -> Tensor | None:
    if not any(learned := arguments.wanted[5:]):
        return None
    return arguments.lse.new_empty(sum(learned_sizes(options.score_mod, learned)))


def _empty_gradient(tensor: Tensor) -> Tensor:
    """In the input's axis order, so that undoing a transpose needs no copy, but always with contiguous rows."""
    # A symbolic stride is a product of sizes, and asking whether it is 0 fails where those depend on data.
    if tensor.stride(-1) == 1 and not any(isinstance(stride, int) and stride <= 1 for stride in tensor.stride()[:-1]):
        return torch.empty_like(tensor)
    return tensor.new_empty(tensor.shape)


def _describe(arguments: BackwardInputs, options: Options) -> Call:
    grad_out, grad_lse, out, lse, wanted, inputs = arguments
    call = describe_unpaged(inputs, options._replace(out=None))
    _check_forward_results(call, arguments)
    layout, problem = LAYOUTS[inputs.layout], backward_problem(call.problem, options, (wanted[3], *wanted[5:]))
    lent = () if options.out is None else unpack(layout, [*options.out][: len(layout.parts)])
    if not is_fake(out):
        problem = problem._replace(
            q_aligned=problem.q_aligned and is_aligned(out),
            grads_aligned=problem.grads_aligned and all(map(is_aligned, lent)),
        )

    def operands(*gradients: Any) -> Operands | None:
        if out.numel() == 0:
            zero(*gradients)
            return None
        views = _gradient_views(layout, incoming_gradient(grad_out, out), grad_lse, gradients)
        if problem.learned:
            views = views._replace(learned=(*learned_views(zero(gradients[5]), options.score_mod, problem.learned),))
        return call.operands(out, lse, dropout_seed=inputs.dropout_seed, gradients=views)

    return Call(problem, call.named_inputs(), operands)


def _check_forward_results(call: AttentionCall, arguments: BackwardInputs) -> None:
    like_out, like_lse = (call.problem.dtype, call.out_shape), (torch.float32, call.out_shape[:-1])
    for name, tensor, (dtype, shape) in zip(arguments._fields, arguments, (like_out, like_lse) * 2, strict=False):
        if tensor is not None:
            check_shape(name, check_tensor(name, tensor, (dtype,), call.device), shape, "as in the forward call")
    check_seed(call, arguments.forward.dropout_seed)


def incoming_gradient(grad_out: Tensor | None, out: Tensor) -> Tensor:
    """A copy costs little beside the slower kernel that would otherwise read a gradient that is not aligned."""
    if grad_out is None:
        return zero(out.new_empty(out.shape))
    if is_aligned(grad_out) or grad_out.shape[-1] * grad_out.itemsize % VECTOR_BYTES:
        return grad_out
    before_launches(Tensor.copy_, copy := out.new_empty(out.shape), grad_out)
    return copy


def _gradient_views(layout: Layout, grad_out: Tensor, grad_lse: Tensor | None, gradients: Results) -> Gradients:
    (q, k, v), (bias, sinks) = unpack(layout, gradients[: len(layout.parts)]), gradients[3:5]
    return Gradients(
        out=batch_first(grad_out, layout.q_format),
        lse=None if grad_lse is None else batch_first(grad_lse, layout.q_format),
        q=batch_first(q, layout.q_format),
        k=batch_first(k, layout.kv_format),
        v=batch_first(v, layout.kv_format),
        bias=None if bias is None else bias[(None,) * (4 - bias.ndim)],
        sinks=sinks,
    )


BACKWARD = Backward(_OF, BackwardInputs, _describe, registries.BACKWARD, _allocate, backward_problem)
