"""Finds the program for a call, or traces one."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.autograd import forward_ad

from rapt.problem.hardware import Hardware, device_hardware
from rapt.runtime.compiling import compile_together
from rapt.runtime.launch import on_device
from rapt.runtime.releases import triton_is_before
from rapt.runtime.replay.program import DIRECT, Program, direct_program, launching_program
from rapt.runtime.replay.signature import Reading, Signature, form_and_numbers, read
from rapt.runtime.replay.symbols import NotYetTraceable, Untraceable
from rapt.runtime.replay.trace import Trace, active

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_MOST_SIGNATURES, _MOST_FORMS, _MOST_PROGRAMS = 512, 256, 128
# A full form traces few of its misses, or programs that take turns would push each other out at every call.
_MISSES_AN_EVICTION = 16
_MOST_RETRIES = 2  # after faults that may pass, such as a compiler's
# `os.environ` takes a microsecond to find that a name is not set. The dict behind it does not.
_ENVIRONMENT = getattr(os.environ, "_data", os.environ)
_RAPT_CHECK = getattr(os.environ, "encodekey", str)("RAPT_CHECK")
_log = logging.getLogger("rapt")


class _Form:
    """Its programs, the last one used first. A number becomes a symbol once it has been seen to vary."""

    def __init__(self, numbers: tuple[Any, ...]) -> None:
        self.first, self.varying, self.misses, self.faults = numbers, frozenset[int](), 0, 0
        self.programs: tuple[Program, ...] = ()
        self.is_traced = True

    def add(self, program: Program, varying: frozenset[int]) -> None:
        """One with more symbols takes the place of all."""
        if varying != self.varying:
            self.varying, self.programs = varying, ()
        self.put_first(program)

    def put_first(self, program: Program) -> None:
        self.programs = (program, *(other for other in self.programs if other is not program))[:_MOST_PROGRAMS]


class Replays:
    """Runs `function(arguments, options)`, or does the same in less time.

    The function must depend on nothing but `signature.read` reads. It gives a device work only through
    `runtime.launch`, allocates only with `new_empty` and `empty_like`, and returns a tuple that holds no views.
    """

    def __init__(self, function: Callable[[Arguments, Keywords], Any]) -> None:
        self._function = function
        self.forms: dict[tuple[Any, ...], _Form] = {}
        self.sized: dict[Signature, tuple[Any, ...]] = {}

    def replay(self, arguments: Arguments, options: Keywords) -> Any:
        """The results, if a program takes the call. Otherwise None, with nothing done."""
        if not self.sized or is_watched() or (reading := read(arguments, options)) is None:
            return None
        return self.send(reading)

    def send(self, reading: Reading) -> Any:
        signature, tensors, addresses = reading
        if (sized := self.sized.get(signature)) is not None:
            if (results := sized[0](sized[1], sized[2], tensors, addresses)) is not None:
                return results
        key, numbers = form_and_numbers(signature)
        form = self.forms.get(key)
        return None if form is None or (results := self._resize(form, numbers, reading)) is DIRECT else results

    def run(self, arguments: Arguments, options: Keywords) -> Any:
        if (results := self.replay(arguments, options)) is not None:
            return results
        if is_watched() or (reading := read(arguments, options)) is None:
            return self._function(arguments, options)
        hardware = device_hardware(reading[1][0].device)
        if hardware.index is None or not hardware.has_triton:
            return self._function(arguments, options)
        key, numbers = form_and_numbers(reading[0])
        form = self.forms.get(key) or _remember(self.forms, key, _Form(numbers), _MOST_FORMS)
        results = self._resize(form, numbers, reading)
        if results is None and form.is_traced:
            form.misses += 1
            if len(form.programs) < _MOST_PROGRAMS or form.misses % _MISSES_AN_EVICTION == 0:
                results = self._trace(form, arguments, options, reading, hardware)
        return self._function(arguments, options) if results is None or results is DIRECT else results

    def _resize(self, form: _Form, numbers: Arguments, reading: Reading) -> Any:
        """Runs the first program whose guards hold."""
        signature, tensors, addresses = reading
        programs = form.programs
        for program in programs:
            if (sized := program(numbers)) is not None:
                if (results := sized[0](sized[1], sized[2], tensors, addresses)) is not None:
                    if program is not programs[0]:
                        form.put_first(program)
                    if results is not DIRECT:
                        _remember(self.sized, signature, sized, _MOST_SIGNATURES)
                    return results
        return None

    def _trace(self, form: _Form, arguments: Arguments, options: Keywords, reading: Reading, hardware: Hardware) -> Any:
        numbers = form_and_numbers(reading[0])[1]
        changed = {place for place, (first, now) in enumerate(zip(form.first, numbers, strict=True)) if first != now}
        trace, device = Trace(form.varying | changed), reading[1][0].device
        try:
            trace.run(self._function, arguments, options)
            with on_device(device):
                kernels = compile_together(trace.launches, device)
                if hardware.index is None or not _knows_the_launcher(hardware):
                    form.is_traced = False
                    return None
                program = launching_program(trace, kernels, device, hardware.index)
        except NotYetTraceable:
            return None
        except Exception as error:  # not kept, since its traceback holds the caller's tensors
            is_lasting, reason = isinstance(error, Untraceable), repr(error)
        else:
            form.add(program, trace.varying)
            if (results := self._resize(form, numbers, reading)) is not None:
                return results
            is_lasting, reason = False, "it fails its own program's guards"
        # The caller's own faults are raised here, with real tensors in the traceback.
        results = self._function(arguments, options)
        _log.log(logging.DEBUG if is_lasting else logging.INFO, "a call is not replayed: %s", reason)
        form.faults += not is_lasting
        if is_lasting or form.faults > _MOST_RETRIES:
            form.add(direct_program(trace), trace.varying)
        return results


class Shortcut:
    """Finds replays by a call's leading arguments alone, for a caller who knows that the rest keep their signature."""

    def __init__(self) -> None:
        self._sized: dict[Signature, tuple[Any, ...]] = {}

    def replay(self, leading: Arguments, tensors: tuple[Tensor, ...], addresses: tuple[int, ...]) -> Any:
        """`tensors` and `addresses` are those of the rest."""
        if not self._sized or is_watched() or (reading := read(leading, {})) is None:
            return None
        sized = self._sized.get(reading[0])
        return sized and sized[0](sized[1], sized[2], reading[1] + tensors, reading[2] + addresses)

    def learn(self, replays: Replays, leading: Arguments, rest: Arguments, options: Keywords) -> Any:
        """As `replays.replay`."""
        if is_watched() or (whole := read(leading + rest, options)) is None or (results := replays.send(whole)) is None:
            return None
        if (sized := replays.sized.get(whole[0])) is not None and (reading := read(leading, {})) is not None:
            _remember(self._sized, reading[0], sized, _MOST_SIGNATURES)
        return results


def for_each_signature(make: Callable[[], Any]) -> Any:
    """For host code to return: an object that its calls of one signature share."""
    return make() if (trace := active.get()) is None else trace.define("{}()", None, make)


def is_watched() -> bool:
    """Whether something must see the host code run: the audit, a dispatch mode, forward AD or Triton's profiler."""
    if _len_torch_dispatch_stack() or forward_ad._current_level >= 0:
        return True
    if _RAPT_CHECK in _ENVIRONMENT and os.environ.get("RAPT_CHECK") not in ("", "0"):
        return True
    if (knobs := sys.modules.get("triton.knobs")) is None or (runtime := getattr(knobs, "runtime", None)) is None:
        return False
    # A hook that a program assigned is no chain of calls.
    return getattr(runtime.launch_enter_hook, "calls", True) or getattr(runtime.launch_exit_hook, "calls", True)


def _remember(known: dict[Any, Any], key: Any, value: Any, most: int) -> Any:
    if len(known) >= most:
        known.clear()
    known[key] = value
    return value


def _knows_the_launcher(hardware: Hardware) -> bool:
    return hardware.is_nvidia and os.name == "posix" and triton_is_before(3, 10)
