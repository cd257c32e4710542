"""Writes a trace out as two Python functions: one for a call's sizes, and one for its tensors."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch._C import _get_deterministic_algorithms, _is_torch_function_mode_enabled

from rapt.runtime.replay.frame import Frame
from rapt.runtime.replay.parameters import Slots
from rapt.runtime.replay.symbols import Line, Stage
from rapt.runtime.replay.trace import Trace

_VARIABLE = re.compile(r"\b[nv]\d+\b")
DIRECT: Any = object()  # from `replay`, in place of results: the host code itself must run
# Takes a call's numbers and gives `(replay, slots, kept)`; `replay(slots, kept, tensors, addresses)` gives the results.
# Either gives None if a guard fails, with nothing done.
Program = Callable[[tuple[Any, ...]], Any]

_SOURCE = """
def size(numbers):
    {numbers} = numbers
    {on_sizes}
    return replay, {slots}, {kept}

def replay(slots, kept, tensors, addresses):
    {kept} = kept
    {tensors} = tensors
    {addresses} = addresses
    {on_addresses}
    {work}
"""
_WORK = """
    if current_device() != index:
        with device_guard(index):
            return replay(slots, kept, tensors, addresses)
    allocate = empty if has_function_mode() or is_deterministic() else quick_empty
    {statements}
    try:
        frame = idle.pop()
    except IndexError:  # none has been needed yet, or other threads are using them all
        frame = new_frame()
    frame.send(slots, {pointers}, current_stream(index))
    idle.append(frame)
    return {results}
"""


def direct_program(trace: Trace) -> Program:
    """For the calls that come as far as this trace did."""
    return _write(trace, "return DIRECT", [], {"DIRECT": DIRECT})


def launching_program(trace: Trace, kernels: Sequence[Any], device: torch.device, index: int) -> Program:
    slots = Slots(trace)
    calls = [slots.fill(launch, kernel) for launch, kernel in zip(trace.launches, kernels, strict=True)]
    statements, results = "\n    ".join(trace.statements), trace.spell(trace.results)
    work = _WORK.format(statements=statements, pointers=_tuple(slots.addresses), results=results).strip()

    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    names: dict[str, Any] = {
        "empty": empty,
        # What compiled programs call. It would pass a function mode by, and skip deterministic mode's filling.
        "quick_empty": getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", empty),
        "has_function_mode": _is_torch_function_mode_enabled,
        "is_deterministic": _get_deterministic_algorithms,
        "index": index,
        "device_guard": torch.cuda.device,
        "current_device": torch._C._cuda_getDevice,
        "current_stream": torch._C._cuda_getCurrentRawStream,
        "idle": [],
        "new_frame": partial(Frame, calls, [layout for _, layout in slots.numbers], len(slots.addresses), index),
    }
    return _write(trace, work, [source for source, _ in slots.numbers], names)


def _write(trace: Trace, work: str, slots: list[str], names: dict[str, Any]) -> Program:
    late, needed = _live([line for line in trace.lines if line.stage is not Stage.SIZES], _VARIABLE.findall(work))
    kept = sorted(needed)
    early, _ = _live([line for line in trace.lines if line.stage is Stage.SIZES], _VARIABLE.findall(str(kept + slots)))
    source = _SOURCE.format(
        numbers=_tuple(f"n{position}" for position in range(trace.numbers)),
        tensors=_tuple(f"t{position}" for position in range(trace.tensors)),
        addresses=_tuple(f"p{position}" for position in range(trace.tensors)),
        on_sizes="\n    ".join(early),
        on_addresses="\n    ".join(late),
        slots=_tuple(slots),
        kept=_tuple(kept),
        work=work,
    )
    names |= trace.constants
    exec(compile(source, "<rapt replay>", "exec"), names)
    return names["size"]


def _live(lines: Sequence[Line], wanted: Iterable[str]) -> tuple[list[str], set[str]]:
    """The guards and the assignments that they or `wanted` need, as statements; and the variables that those read."""
    needed, statements = set(wanted), []
    for _, target, code in reversed(lines):
        if target is None or target in needed:
            needed.discard(target or "")
            needed.update(_VARIABLE.findall(code))
            statements.append(f"if not ({code}): return None" if target is None else f"{target} = {code}")
    return statements[::-1], needed


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
