"""Spares a repeated forward call its validation, its decisions and Triton's launcher.

All of those follow from a call's signature. The first call with a signature runs in full and is recorded. Later ones
allocate, and repeat its launches with their own addresses. Whatever is unusual takes the full path, which also raises
every error.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _get_deterministic_algorithms,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from rapt.ops.driver import current_context
from rapt.ops.launch import overwritten
from rapt.ops.parameters import Place, Unrepeatable, kernel_call
from rapt.ops.relaunch import Relaunch
from rapt.ops.signature import GUARDS, Key, matcher, sign
from rapt.problem.audit import audit_wanted
from rapt.problem.hardware import Hardware, device_hardware, is_capturing, stand_ins
from rapt.problem.memory import extent
from rapt.runtime.recording import Recording, recording
from rapt.runtime.releases import triton_is_before

Results = tuple[Tensor, Tensor | None]

_MOST_KEYS = 1024
_MOST_UNDER_A_KEY = 8
# Under a full key few misses are recorded, or signatures that take turns would push each other out at every call.
_MISSES_AN_EVICTION = 64
# Recording adds to a call's time, so it is given up on. Not at once: a first call may also run a self-check.
_MOST_ATTEMPTS = 2
# `os.environ` takes a microsecond to find that a name is not set. The dict behind it does not.
_ENVIRONMENT = getattr(os.environ, "_data", os.environ)
_RAPT_CHECK = getattr(os.environ, "encodekey", str)("RAPT_CHECK")


class _Replay:
    """Its addresses are those of the call's tensors, then those of what it allocates, then 0."""

    def __init__(
        self, notes: Recording, tensors: list[Tensor], out: Tensor | None, workspace: Tensor | None, results: Results
    ) -> None:
        from triton import knobs

        scratch = notes.scratch if notes.scratch is not None and notes.scratch.numel() else None
        made = [tensor for tensor in (results[0] if out is None else None, results[1], scratch) if tensor is not None]
        addresses = [tensor.data_ptr() for tensor in (*tensors, *made)] + [0]
        carved = workspace if scratch is None else scratch

        def locate(tensor: Tensor) -> Place:
            address = tensor.data_ptr()
            if carved is not None and 0 <= address - carved.data_ptr() < carved.nbytes:
                return Place(addresses.index(carved.data_ptr()), address - carved.data_ptr())
            if address not in addresses:
                raise Unrepeatable("a kernel took a tensor that is not the caller's")
            return Place(addresses.index(address), 0)

        written = [[*map(id, tensors)].index(id(given)) for given in (out, workspace) if given is not None]
        # A written tensor, another, and the range of the second's address minus the first's in which they may overlap.
        self._clashes = [
            (first, second, -extent(tensor), extent(tensors[first]))
            for first in written
            for second, tensor in enumerate(tensors)
            if second != first and tensor.numel()
        ]
        # Tensors may lie within each other's span and still not overlap, but `locate` could not then tell them apart.
        if self._clash(addresses):
            raise Unrepeatable("a written tensor lies within another's span")
        self._launches = [kernel_call(launch, locate) for launch in notes.launches], len(addresses), current_context()
        self._idle: list[Relaunch] = []
        self._made = [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in made]
        self._out = len(tensors) if out is None else written[0]
        self._out_is_given, self._has_lse = out is not None, results[1] is not None

        self._device = tensors[0].device
        self._hardware = device_hardware(self._device)
        self._index, self._runtime = self._hardware.index, knobs.runtime
        self._allocate: Any = getattr(GUARDS, f"_empty_strided_{self._device.type}", None)
        self._current_device: Any = torch._C._cuda_getDevice
        self._current_stream: Any = torch._C._cuda_getCurrentRawStream

    def run(self, tensors: tuple[Tensor, ...], addresses: list[int]) -> Results | None:
        """None, with nothing done, if the call must run in full this time."""
        if (
            # Triton's profiler watches launches through these hooks. One that a program assigned is no chain of calls.
            getattr(self._runtime.launch_enter_hook, "calls", True)
            or getattr(self._runtime.launch_exit_hook, "calls", True)
            or forward_ad._current_level >= 0
            or self._current_device() != self._index
            or (stand_ins and stand_ins[-1] != self._hardware)
            or (_RAPT_CHECK in _ENVIRONMENT and audit_wanted(self._device))
            or (self._clashes and self._clash(addresses))
        ):
            return None

        made = []
        # The quick allocator would pass a function mode by, and skip deterministic mode's filling.
        quickly = self._allocate and not (_is_torch_function_mode_enabled() or _get_deterministic_algorithms())
        for shape, strides, dtype in self._made:
            tensor = self._allocate(shape, strides, dtype) if quickly else tensors[0].new_empty(shape, dtype=dtype)
            made.append(tensor)
            addresses.append(tensor.data_ptr())
        addresses.append(0)
        out = overwritten(tensors[self._out]) if self._out_is_given else made.pop(0)

        try:
            relaunch = self._idle.pop()
        except IndexError:  # none has been needed yet, or other threads are using them all
            relaunch = Relaunch(*self._launches)
        relaunch.send(addresses, self._current_stream(self._index))
        self._idle.append(relaunch)
        return out, made[0] if self._has_lse else None

    def _clash(self, addresses: list[int]) -> bool:
        for first, second, low, high in self._clashes:
            if low < addresses[second] - addresses[first] < high:
                return True
        return False


@dataclass(slots=True)
class _Signature:
    matches: Callable[..., bool]
    replay: _Replay | None = None
    attempts: int = 0


class Replays:
    """The recorded calls of one function or plan. `kept` are tensors whose shapes and strides never change."""

    def __init__(self, kept: Sequence[Tensor] = ()) -> None:
        self._kept = tuple(kept)
        self._by_key: dict[Key, list[_Signature]] = {}
        self._misses = 0

    def replay(self, arguments: tuple[Any, ...]) -> Results | None:
        """A public call's first step, before any check or cast. None, with nothing done, unless `run` recorded it."""
        if is_dynamo_compiling() or not self._by_key:
            return None
        if _len_torch_dispatch_stack() or _is_any_autocast_enabled() or (signed := sign(arguments, self._kept)) is None:
            return None
        key, tensors, addresses = signed
        for signature in self._by_key.get(key, ()):
            if signature.replay is not None and signature.matches(*tensors):
                return signature.replay.run(tensors, addresses)
        return None

    def run(
        self, in_full: Callable[[], Results], arguments: tuple[Any, ...], out: Tensor | None, workspace: Tensor | None
    ) -> Results:
        """`in_full()`, or the same in less time, for an eager call that is cast and records no gradient.

        Args:
            in_full: Runs the call. Kernels may get only views that start where an argument or a kept tensor does.
            arguments: All else that `in_full` depends on: q first, and `out` and any `workspace` that is not kept.
        """
        q = arguments[0]
        if type(q) is not Tensor or forward_ad._current_level >= 0:
            return in_full()
        if not _knows_the_launcher(device_hardware(q.device)) or audit_wanted(q.device):
            return in_full()
        if (signed := sign(arguments, self._kept)) is None:
            return in_full()
        key, tensors, addresses = signed
        signature = next((known for known in self._by_key.get(key, ()) if known.matches(*tensors)), None)
        if signature is not None and signature.replay is not None:
            return signature.replay.run(tensors, addresses) or in_full()
        # A pipeline that cannot check itself during a capture steps aside, and that choice must not be kept.
        if (signature is not None and signature.attempts >= _MOST_ATTEMPTS) or is_capturing(q.device):
            return in_full()
        if signature is None and len(self._by_key.get(key, ())) >= _MOST_UNDER_A_KEY:
            self._misses += 1
            if self._misses % _MISSES_AN_EVICTION:
                return in_full()

        with recording() as notes:
            results = in_full()
        if notes.launches:
            signature = signature or self._add(key, tensors)
            try:
                signature.replay = _Replay(notes, [*tensors, *self._kept], out, workspace, results)
            except Unrepeatable:
                signature.attempts += 1
        return results

    def _add(self, key: Key, tensors: tuple[Tensor, ...]) -> _Signature:
        if len(self._by_key) >= _MOST_KEYS:
            self._by_key.clear()
        signature = _Signature(matcher(tensors))
        self._by_key[key] = [signature, *self._by_key.get(key, ())][:_MOST_UNDER_A_KEY]
        return signature


def _knows_the_launcher(hardware: Hardware) -> bool:
    is_here = hardware.index is not None and os.name == "posix"
    return is_here and hardware.is_nvidia and hardware.has_triton and triton_is_before(3, 10)
