"""The steps of every call that launches kernels: describe, select, allocate, carve, launch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.dispatch.impl import Selection
from rapt.dispatch.registry import Registry
from rapt.problem.audit import audit_wanted
from rapt.problem.memory import address, check_writable
from rapt.problem.options import Options, check_pipeline_name
from rapt.problem.tensors import check_tensor, result_dtype
from rapt.runtime.launch import on_device, overwritten
from rapt.runtime.replay.replays import Arguments, Keywords, Replays
from rapt.runtime.workspace import BASE_ALIGNMENT, Workspace

Results = tuple[Any, ...]  # tensors, or None for those that were not asked for


class Call(NamedTuple):
    """A valid call, which lacks only memory for its results."""

    problem: Any
    inputs: Mapping[str, Any]  # by name, led by a tensor; a caller's workspace may overlap none
    # Takes the results, and gives what the implementation launches on, or None if there is nothing to do.
    operands: Callable[..., Any]
    audit: Callable[[], None] = lambda: None  # for RAPT_CHECK

    @property
    def lead(self) -> Tensor:
        return next(iter(self.inputs.values()))


class Runner:
    """Runs a call outside autograd and the dispatcher, as a replay where it can.

    Args:
        arguments: The NamedTuple of all that the call takes beside `Options`.
        describe: Checks the arguments and options, and makes the `Call`.
        allocate: Makes the results. It must be right on fake tensors too.
        prepare: Completes the arguments with what is random. It comes before an operator, which must be pure.
    """

    def __init__(
        self,
        arguments: Any,
        describe: Callable[[Any, Options], Call],
        registry: Registry,
        allocate: Callable[[Any, Options], Results] = lambda arguments, options: (),
        prepare: Callable[[Any, Options], Any] = lambda arguments, options: arguments,
    ) -> None:
        self.arguments, self.describe, self.registry, self.allocate = arguments, describe, registry, allocate
        self.prepare, self.replays = prepare, Replays(self._run)

    def run(self, arguments: Arguments, options: Keywords) -> Results:
        return self.replays.run(arguments, options)

    def _run(self, values: Arguments, keywords: Keywords) -> Results:
        options = Options(**keywords)
        return self._launch(self.prepare(self.arguments(*values), options), options)

    def _launch(self, arguments: Any, options: Options, check: Callable[[Call], object] = lambda call: None) -> Results:
        check_pipeline_name(options.pipeline)
        call = self.describe(arguments, options)
        selection = self.registry.select_to_run(call.problem, call.lead.device, options.pipeline)
        check(call)
        buffer = scratch_buffer(selection, call, options)
        results = self.allocate(arguments, options)
        execute(selection, call, buffer, call.operands(*results))
        return results


def execute(
    selection: Selection, call: Call, buffer: Tensor | None, operands: Any, schedule: bool = True, launch: bool = True
) -> None:
    """A plan takes the last two steps apart."""
    with on_device(device := call.lead.device):
        if audit_wanted(device):
            call.audit()
        if operands is not None:
            scratch = selection.carve(Workspace(buffer))
            if schedule:
                selection.schedule(scratch, operands)
            if launch:
                selection.launch(scratch, operands)


def scratch_buffer(selection: Selection, call: Call, options: Options) -> Tensor | None:
    if options.workspace is not None:
        return check_workspace(options.workspace, selection.workspace_bytes, call, options)
    sizing = selection.measure()
    return call.lead.new_empty(sizing.size, dtype=torch.uint8) if sizing.regions else None


def check_workspace(workspace: object, needed: int, call: Call, options: Options) -> Tensor:
    """The part of the caller's scratch that the call will use."""
    buffer = check_tensor("workspace", workspace, (torch.uint8,), call.lead.device)
    if not buffer.is_contiguous():
        raise ValueError(f"workspace has strides {list(buffer.stride())}; it must be contiguous")
    if excess := address(buffer) % BASE_ALIGNMENT:
        raise ValueError(f"workspace starts {excess} bytes past a boundary; it must be {BASE_ALIGNMENT}-byte aligned")
    if buffer.numel() < needed:
        raise ValueError(f"workspace has {buffer.numel()} bytes; this call needs {needed}")
    used = buffer.view(-1)[:needed]
    check_writable("workspace", used, {"out": options.out, **call.inputs})
    return used


def writing(*tensors: Tensor, is_empty: bool) -> Callable[[], tuple[Tensor, ...] | None]:
    """`Call.operands` for a kernel that works in place, and finds its tensors in its problem."""
    return lambda: None if is_empty else tuple(map(overwritten, tensors))


def zero(*tensors: Any) -> Tensor:
    """Clears those that are not None, and returns the first."""
    for tensor in tensors:
        if tensor is not None:
            tensor.zero_()
    return tensors[0]


def output_and_lse(q: Tensor, v_dim: int, options: Options) -> Results:
    """The results of an attention call whose queries are laid out like its output."""
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if options.return_lse else None
    if options.out is not None:
        return overwritten(options.out), lse
    return q.new_empty((*q.shape[:-1], v_dim), dtype=result_dtype(q)), lse
