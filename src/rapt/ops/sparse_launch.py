"""Runs either pass of a described sparse call, outside autograd."""

import torch
from torch import Tensor

from rapt.dispatch.impl import Selection
from rapt.dispatch.sparse import select_sparse_backward, select_sparse_to_run
from rapt.ops.launch import allocate_results, on_device, scratch_buffer
from rapt.problem.audit import audit_sparse, audit_wanted
from rapt.problem.hardware import Hardware, device_hardware
from rapt.problem.options import Options
from rapt.problem.sparse import SparseGradients, SparseInputs, SparseOperands, SparseProblem
from rapt.runtime.workspace import Workspace


def run_sparse(problem: SparseProblem, inputs: SparseInputs, options: Options) -> tuple[Tensor, Tensor | None]:
    device = inputs.q.device
    selection = select_sparse_to_run(problem, device_hardware(device), options.pipeline, device)
    buffer = scratch_buffer(
        options.workspace, selection.workspace_bytes, device, lambda: inputs._asdict() | {"out": options.out}
    )
    shape = (problem.tokens, problem.heads, problem.v_dim)
    out, lse = allocate_results(inputs.q, shape, options.out, options.return_lse)
    with on_device(device):
        if audit_wanted(device):
            audit_sparse(inputs.indices, inputs.offsets, problem.rows)
        if problem.tokens:
            selection.launch(selection.carve(Workspace(buffer)), SparseOperands(inputs, out, lse))
    return out, lse


def backward_selection(problem: SparseProblem, hardware: Hardware, options: Options) -> Selection:
    deterministic = options.deterministic
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    return select_sparse_backward(problem._replace(deterministic=deterministic), hardware, options.pipeline)


def allocate_sparse_gradients(inputs: SparseInputs) -> list[Tensor]:
    """One for each differentiable input that was given."""
    return [tensor.new_empty(tensor.shape) for tensor in inputs[:4] if tensor is not None]


def run_sparse_backward(
    problem: SparseProblem,
    forward: SparseOperands,
    options: Options,
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
) -> list[Tensor]:
    """The gradients, in the order of `allocate_sparse_gradients`. `options.workspace` is this pass's scratch."""
    inputs, device = forward.inputs, forward.out.device
    selection = backward_selection(problem, device_hardware(device), options)
    buffer = scratch_buffer(options.workspace, selection.workspace_bytes, device, inputs._asdict)
    results = allocate_sparse_gradients(inputs)
    if problem.tokens == 0:
        return [tensor.zero_() for tensor in results]
    d_q, d_kv, *optional = results
    gradients = SparseGradients(
        out=torch.zeros_like(forward.out) if grad_out is None else grad_out.contiguous(),
        lse=grad_lse,
        q=d_q,
        kv=d_kv,
        extra_kv=None if inputs.extra_kv is None else optional[0],
        sinks=None if inputs.sinks is None else optional[-1],
    )
    with on_device(device):
        selection.launch(selection.carve(Workspace(buffer)), forward._replace(gradients=gradients))
    return results
