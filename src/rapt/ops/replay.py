"""Spares a repeated forward call its validation, its decisions and Triton's binding of arguments.

All of those follow from a call's *signature*: its scalars, its tensors' shapes, strides, dtypes and alignments, and
which of them start at the same address. The first call with a signature runs in full and is recorded. Later ones
allocate, and repeat its launches with their own addresses. Whatever is unusual takes the full path, which also raises
every error.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from rapt.ops.launch import overwritten
from rapt.ops.relaunch import Relaunch, Unlocated, prepare_relaunch
from rapt.pipelines.releases import triton_is_before
from rapt.problem.audit import audit_wanted
from rapt.problem.hardware import Hardware, device_hardware, is_capturing
from rapt.problem.memory import VECTOR_BYTES, extent
from rapt.recording import Recording, recording

Results = tuple[Tensor, Tensor | None]

_SCALARS = frozenset({bool, int, float, str})
_MOST_SIGNATURES = 1024
# Recording adds half to a call's time, so it is given up on. Not at once: a first call may also run a self-check.
_MOST_ATTEMPTS = 2


class _Replay(NamedTuple):
    """Its addresses are those of the call's tensors, then those of what it allocates, then 0."""

    launches: list[Relaunch]
    out_shape: torch.Size | None  # None if the caller gives the output
    lse_shape: torch.Size | None
    scratch_bytes: int
    # A written tensor and another, and the range of the second's address minus the first's in which they may overlap.
    clashes: list[tuple[int, int, int, int]]
    stream: Callable[[], int | None]  # None if the call cannot be replayed now


class Replays:
    """The recorded calls of one function or plan."""

    def __init__(self) -> None:
        self._by_signature: dict[tuple[Any, ...], _Replay | int] = {}  # a number counts the attempts that failed

    def run(
        self,
        in_full: Callable[[], Results],
        arguments: tuple[Any, ...],
        out: Tensor | None,
        workspace: Tensor | None,
        kept: Sequence[Tensor] = (),
    ) -> Results:
        """`in_full()`, or the same in less time.

        Args:
            in_full: Runs the call. Kernels may get only views that start where one of the tensors below does.
            arguments: All that `in_full` depends on but `kept`: q first, and `out` and `workspace` among the rest.
            kept: Tensors whose shapes and strides never change. `workspace` may be one of these instead.
        """
        q = arguments[0]
        if type(q) is not Tensor or forward_ad._current_level >= 0:
            return in_full()
        device = q.device
        hardware = device_hardware(device)
        if hardware.index is None or audit_wanted(device) or (signed := _sign(arguments, kept, hardware)) is None:
            return in_full()
        signature, addresses = signed
        replay = self._by_signature.get(signature, 0)
        if isinstance(replay, int):
            if replay >= _MOST_ATTEMPTS:
                return in_full()
            tensors = [argument for argument in (*arguments, *kept) if isinstance(argument, Tensor)]
            return self._record(in_full, signature, replay, tensors, out, workspace, hardware)
        for written, other, low, high in replay.clashes:
            if low < addresses[other] - addresses[written] < high:
                return in_full()
        if (stream := replay.stream()) is None:
            return in_full()

        lse = scratch = None
        if out is None:
            out = q.new_empty(replay.out_shape)  # type: ignore[arg-type]
            addresses.append(out.data_ptr())
        else:
            overwritten(out)
        if replay.lse_shape is not None:
            lse = q.new_empty(replay.lse_shape, dtype=torch.float32)
            addresses.append(lse.data_ptr())
        if replay.scratch_bytes:
            scratch = q.new_empty(replay.scratch_bytes, dtype=torch.uint8)
            addresses.append(scratch.data_ptr())
        addresses.append(0)
        for launch in replay.launches:
            launch(addresses, stream)
        return out, lse

    def _record(
        self,
        in_full: Callable[[], Results],
        signature: tuple[Any, ...],
        attempts: int,
        tensors: list[Tensor],
        out: Tensor | None,
        workspace: Tensor | None,
        hardware: Hardware,
    ) -> Results:
        # A pipeline that cannot check itself during a capture steps aside, and that choice must not be kept.
        if not _knows_the_launcher(hardware) or is_capturing(tensors[0].device):
            return in_full()
        with recording() as notes:
            results = in_full()
        if notes.launches:
            if len(self._by_signature) >= _MOST_SIGNATURES:
                self._by_signature.clear()
            try:
                self._by_signature[signature] = _prepare(notes, tensors, out, workspace, results, hardware)
            except Unlocated:
                self._by_signature[signature] = attempts + 1
        return results


def _knows_the_launcher(hardware: Hardware) -> bool:
    return hardware.is_nvidia and hardware.has_triton and triton_is_before(3, 10)


def _sign(
    arguments: tuple[Any, ...], kept: Sequence[Tensor], hardware: Hardware
) -> tuple[tuple[Any, ...], list[int]] | None:
    """The signature and the tensors' addresses. Types count, since 1 equals True and only one of them is a flag."""
    facts: list[Any] = [hardware, torch.is_grad_enabled(), *map(type, arguments)]
    addresses = []
    try:
        for argument in arguments:
            if argument is None:
                continue
            kind = type(argument)
            if kind in _SCALARS:
                facts.append(argument)
            elif kind is Tensor or kind is Parameter:
                addresses.append(address := argument.data_ptr())
                facts += (argument.shape, argument.stride(), argument.dtype, argument.device)
                facts += (address % VECTOR_BYTES if address else -1, argument.requires_grad, argument.is_neg())
            elif (kind is tuple or kind is list) and all(item is None or type(item) is int for item in argument):
                facts.append(tuple(argument))
            else:
                return None
    except RuntimeError:  # a tensor without an address or without strides
        return None
    addresses += map(Tensor.data_ptr, kept)
    facts += map(addresses.index, addresses)
    return tuple(facts), addresses


def _prepare(
    notes: Recording,
    tensors: list[Tensor],
    out: Tensor | None,
    workspace: Tensor | None,
    results: Results,
    hardware: Hardware,
) -> _Replay:
    made_out, lse = results[0] if out is None else None, results[1]
    scratch = notes.scratch if notes.scratch is not None and notes.scratch.numel() else None
    addresses = [tensor.data_ptr() for tensor in (*tensors, made_out, lse, scratch) if tensor is not None] + [0]
    carved = workspace if scratch is None else scratch

    def locate(tensor: Tensor) -> tuple[int, int] | None:
        address = tensor.data_ptr()
        if carved is not None and 0 <= address - carved.data_ptr() < carved.nbytes:
            return addresses.index(carved.data_ptr()), address - carved.data_ptr()
        return (addresses.index(address), 0) if address in addresses else None

    places = [next(i for i, t in enumerate(tensors) if t is given) for given in (out, workspace) if given is not None]
    clashes = [
        (written, other, -extent(tensor), extent(tensors[written]))
        for written in places
        for other, tensor in enumerate(tensors)
        if other != written and tensor.numel()
    ]
    # Tensors may lie within each other's span and still not overlap, but `locate` could not then tell them apart.
    if any(low < addresses[other] - addresses[written] < high for written, other, low, high in clashes):
        raise Unlocated
    return _Replay(
        [prepare_relaunch(launch, locate) for launch in notes.launches],
        None if made_out is None else made_out.shape,
        None if lse is None else lse.shape,
        0 if scratch is None else scratch.numel(),
        clashes,
        _stream_getter(hardware.index),
    )


def _stream_getter(index: int | None) -> Callable[[], int | None]:
    from triton import knobs
    from triton.runtime import driver

    current_device, current_stream = driver.active.get_current_device, driver.active.get_current_stream
    runtime = knobs.runtime

    def stream() -> int | None:
        # Triton's profiler watches launches through these hooks. One that a program assigned is no chain of calls.
        watched = getattr(runtime.launch_enter_hook, "calls", True) or getattr(runtime.launch_exit_hook, "calls", True)
        return None if watched or current_device() != index else current_stream(index)

    return stream
