"""What every public call does between describing and launching: memory for results and scratch, and the device."""

import contextlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rapt.dispatch.catalog import select_to_run
from rapt.dispatch.impl import Selection
from rapt.ops.driver import ensure_context
from rapt.ops.start_up import claim_first, compile_ahead
from rapt.problem.audit import audit_attention, audit_wanted
from rapt.problem.call import Call
from rapt.problem.hardware import device_hardware, is_capturing
from rapt.problem.memory import address, check_writable
from rapt.problem.options import Options
from rapt.problem.spec import Operands
from rapt.problem.tensors import check_tensor
from rapt.runtime.recording import note_scratch
from rapt.runtime.workspace import BASE_ALIGNMENT, Workspace

_STAY = contextlib.nullcontext()


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    if device.type != "cuda":
        return _STAY
    if device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    if torch.version.hip is None and os.name == "posix":
        ensure_context(device.index)  # a new thread has none, and Triton encodes TMA descriptors before it makes one
    return _STAY


def captures(device: torch.device) -> bool:
    """Whether work for the device, which need not be the current one, goes into a CUDA graph."""
    with on_device(device):
        return is_capturing(device)


def check_workspace(workspace: object, needed: int, device: torch.device, others: Mapping[str, object]) -> Tensor:
    """The part of the caller's scratch that the call will use."""
    buffer = check_tensor("workspace", workspace, (torch.uint8,), device)
    if not buffer.is_contiguous():
        raise ValueError(f"workspace has strides {list(buffer.stride())}; it must be contiguous")
    if excess := address(buffer) % BASE_ALIGNMENT:
        raise ValueError(f"workspace starts {excess} bytes past a boundary; it must be {BASE_ALIGNMENT}-byte aligned")
    if buffer.numel() < needed:
        raise ValueError(f"workspace has {buffer.numel()} bytes; this call needs {needed}")
    used = buffer.view(-1)[:needed]
    check_writable("workspace", used, others)
    return used


def scratch_buffer(
    workspace: Tensor | None, needed: int, device: torch.device, others: Callable[[], Mapping[str, object]]
) -> Tensor:
    """`others` lists the call's tensors, which a caller's workspace may not overlap."""
    if workspace is None:
        return note_scratch(torch.empty(needed, dtype=torch.uint8, device=device))
    return check_workspace(workspace, needed, device, others())


def overwritten(tensor: Tensor) -> Tensor:
    """Tells autograd, which cannot see a kernel's writes, so that it notices if it had saved the old contents."""
    torch.autograd.graph.increment_version(tensor)
    return tensor


def allocate_results(
    q: Tensor, shape: tuple[int, ...], out: Tensor | None, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    lse = q.new_empty(shape[:-1], dtype=torch.float32) if return_lse else None
    return (q.new_empty(shape) if out is None else overwritten(out)), lse


def draw_seed(dropout_p: float, device: torch.device) -> Tensor | None:
    """Drawn on the device, so that each replay of a graph gets a new one."""
    if dropout_p == 0:
        return None
    return torch.randint(-(2**31), 2**31 - 1, (4,), dtype=torch.int32, device=device)


def run_attention(call: Call, options: Options, dropout_seed: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    device, hardware = call.device, device_hardware(call.device)
    selection = select_to_run(call.problem, hardware, options.pipeline, device)
    buffer = scratch_buffer(
        options.workspace, selection.workspace_bytes, device, lambda: call.named_inputs() | {"out": options.out}
    )
    out, lse = allocate_results(call.inputs["q"], call.out_shape, options.out, options.return_lse)
    operands = call.operands(out, lse, dropout_seed=dropout_seed)
    with on_device(device):
        if audit_wanted(device):
            audit_attention(call.problem, call.lengths, operands.page_table, operands.k.shape[0])
        if out.numel():
            scratch = selection.carve(Workspace(buffer))
            work = partial(_schedule_and_launch, selection, scratch, operands)
            if claim_first(selection, scratch is not None, hardware):
                compile_ahead(work, partial(on_device, device))
            work()
    return out, lse


def _schedule_and_launch(selection: Selection, scratch: Any, operands: Operands) -> None:
    selection.schedule(scratch, operands.lengths)
    selection.launch(scratch, operands)
