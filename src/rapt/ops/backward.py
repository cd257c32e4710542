"""The launcher of every backward pass."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rapt.dispatch.catalog import select_backward_to_run
from rapt.ops.launch import on_device, scratch_buffer
from rapt.problem.call import Call, batch_first, check_seed
from rapt.problem.hardware import device_hardware
from rapt.problem.layouts import LAYOUTS, unpack
from rapt.problem.memory import VECTOR_BYTES, is_aligned
from rapt.problem.options import Options
from rapt.problem.spec import Gradients
from rapt.problem.tensors import check_shape, check_tensor
from rapt.problem.unpaged import Inputs, backward_problem, describe_unpaged, requires_grad
from rapt.runtime.workspace import Workspace


class InputGradients(NamedTuple):
    """Each has the shape and dtype of the caller's own tensor."""

    tensors: tuple[Tensor, ...]  # one for each of `Inputs.tensors`
    bias: Tensor | None = None
    sinks: Tensor | None = None

    def listed(self) -> list[Tensor]:
        return [tensor for tensor in (*self.tensors, self.bias, self.sinks) if tensor is not None]


def allocate_gradients(inputs: Inputs, options: Options, of_bias: bool, of_sinks: bool) -> InputGradients:
    bias, sinks = options.bias, options.sinks
    return InputGradients(
        tuple(_empty_gradient(tensor) for tensor in inputs.tensors),
        bias.new_empty(bias.shape) if of_bias and bias is not None else None,
        sinks.new_empty(sinks.shape) if of_sinks and sinks is not None else None,
    )


def _empty_gradient(tensor: Tensor) -> Tensor:
    """In the input's axis order, so that undoing a transpose needs no copy, but always with contiguous rows."""
    # A symbolic stride is a product of sizes, and asking whether it is 0 fails where those depend on data.
    if tensor.stride(-1) == 1 and not any(isinstance(stride, int) and stride == 0 for stride in tensor.stride()):
        return torch.empty_like(tensor)
    return tensor.new_empty(tensor.shape)


def run_backward(
    inputs: Inputs,
    options: Options,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor | None,
    grad_lse: Tensor | None = None,
    *,
    dropout_seed: Tensor | None = None,
    gradients: InputGradients | None = None,
    workspace: Tensor | None = None,
) -> InputGradients:
    """Runs the backward pass of `attention`, `varlen_attention` or `packed_attention`, outside autograd.

    For example, after `out, lse = rapt.attention(q, k, v, kv_lens=lens, causal=True, return_lse=True)`:

        inputs = Inputs("bshd", (q, k, v), Lengths(kv_lens=lens))
        dq, dk, dv = run_backward(inputs, Options(causal=True), out, lse, grad_out).tensors

    Args:
        inputs: The forward call's layout ("thd" for `varlen_attention`), tensors and lengths.
        options: Its keyword options, without out and workspace.
        out: Its output.
        lse: Its log-sum-exp.
        grad_out: The gradient of out, with any strides. None stands for zeros.
        grad_lse: Likewise for lse.
        dropout_seed: With dropout, the forward call's seed, as `rapt.ops.launch.draw_seed` drew it.
        gradients: Where to write, with any contents; every element is written. The bias and the sinks get a gradient
            if they have a buffer here. By default all are allocated, those two only if they require grad.
        workspace: Scratch with any contents: contiguous uint8, 16-byte aligned, of at least the
            `backward_workspace_bytes` that `rapt.explain` reports. By default it is allocated.

    Returns:
        `gradients`, filled.
    """
    with torch.no_grad():
        call = describe_unpaged(inputs, options)
        device = call.device
        _check_forward_results(call, out, lse, grad_out, grad_lse, dropout_seed)
        if gradients is None:
            gradients = allocate_gradients(inputs, options, requires_grad(options.bias), requires_grad(options.sinks))

        problem = backward_problem(call.problem, options.deterministic, gradients.bias)
        if grad_out is not None and (problem.has_bias or problem.has_mask):
            # Kernels skip rows with no key in their window. Skipping these too would stall their pipelined loads.
            grad_out = grad_out.masked_fill(_keyless_rows(inputs, options, out, lse)[..., None], 0)
        views = _gradient_views(inputs.layout, _incoming(grad_out, out), grad_lse, gradients)
        problem = problem._replace(
            q_aligned=problem.q_aligned and is_aligned(out),
            grads_aligned=problem.grads_aligned and all(map(is_aligned, (views.out, views.q, views.k, views.v))),
        )
        selection = select_backward_to_run(problem, device_hardware(device), options.pipeline, device)
        buffer = scratch_buffer(workspace, selection.workspace_bytes, device, call.named_inputs)
        if out.numel() == 0:
            for tensor in gradients.listed():
                tensor.zero_()
            return gradients
        with on_device(device):
            scratch = selection.carve(Workspace(buffer))
            selection.schedule(scratch, call.lengths)
            selection.launch(scratch, call.operands(out, lse, dropout_seed=dropout_seed, gradients=views))
    return gradients


def _check_forward_results(
    call: Call, out: Tensor, lse: Tensor, grad_out: Tensor | None, grad_lse: Tensor | None, seed: Tensor | None
) -> None:
    like_out, like_lse = (call.problem.dtype, call.out_shape), (torch.float32, call.out_shape[:-1])
    for name, tensor, (dtype, shape) in (
        ("out", out, like_out),
        ("lse", lse, like_lse),
        ("grad_out", grad_out, like_out),
        ("grad_lse", grad_lse, like_lse),
    ):
        if tensor is not None:
            check_shape(name, check_tensor(name, tensor, (dtype,), call.device), shape, "as in the forward call")
    check_seed(call, seed)


def _keyless_rows(inputs: Inputs, options: Options, out: Tensor, lse: Tensor) -> Tensor:
    """Such a row has zero weights, which would not stop NaN in its gradient from reaching every key's."""
    if options.sinks is None:
        return lse == -math.inf
    heads = LAYOUTS[inputs.layout].q_format.index("h")
    return (lse.movedim(heads, -1) <= options.sinks.float()).movedim(-1, heads) & ~out.any(-1)


def _incoming(grad_out: Tensor | None, out: Tensor) -> Tensor:
    """A copy costs little beside the slower kernel that would otherwise read a gradient that is not aligned."""
    if grad_out is None:
        return out.new_zeros(out.shape)
    if is_aligned(grad_out) or grad_out.shape[-1] * grad_out.itemsize % VECTOR_BYTES:
        return grad_out
    return grad_out.clone(memory_format=torch.contiguous_format)


def _gradient_views(name: str, grad_out: Tensor, grad_lse: Tensor | None, gradients: InputGradients) -> Gradients:
    layout, bias = LAYOUTS[name], gradients.bias
    q, k, v = unpack(layout, gradients.tensors)
    return Gradients(
        out=batch_first(grad_out, layout.q_format),
        lse=None if grad_lse is None else batch_first(grad_lse, layout.q_format),
        q=batch_first(q, layout.q_format),
        k=batch_first(k, layout.kv_format),
        v=batch_first(v, layout.kv_format),
        bias=None if bias is None else bias[(None,) * (4 - bias.ndim)],
        sinks=gradients.sinks,
    )
