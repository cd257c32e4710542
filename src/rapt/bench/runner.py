"""Runs one case: builds its inputs, checks every contender, then times them side by side."""

import gc
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch

from rapt.bench.accuracy import SampledReference, check_tile_assignment
from rapt.bench.cases import AUTOMATIC, Case, Measure, Shape, Task
from rapt.bench.contenders import (
    ASSIGNMENT_TILE_SIZE,
    Contender,
    backward_only,
    checked_without_dropout,
    for_capture,
    forward_and_backward,
    rapt_eight_bit,
    rapt_forward,
    rapt_tile_assignment,
    rapt_training,
    rapt_without_lookahead,
)
from rapt.bench.gradient_accuracy import GradientReference
from rapt.bench.inputs import make_inputs
from rapt.bench.memory import peak_memory
from rapt.bench.peers import REFUSALS, peer_configs
from rapt.bench.peers.optional import NotInstalledError
from rapt.bench.results import Entry, Result, Status
from rapt.bench.timing import Call, Clock, EagerClock, GraphClock, HostClock, SustainedClock, synchronize
from rapt.bench.workload import Check, Draw, Workload, family
from rapt.ops import registries
from rapt.problem.errors import UnsupportedError

DEFAULT_ENTRY = "rapt"
INVARIANT_SUFFIX = " invariant"
DETERMINISTIC_SUFFIX = " deterministic"
SIXTEEN_BIT_SUFFIX = " in 16 bits"
NO_LOOKAHEAD_SUFFIX = " without lookahead"
# These entries are set against another of Rapt's own, and not against the peers.
VARIANT_SUFFIXES = INVARIANT_SUFFIX, NO_LOOKAHEAD_SUFFIX, SIXTEEN_BIT_SUFFIX
GRADIENT_TASKS = {Task.BACKWARD: backward_only, Task.FORWARD_AND_BACKWARD: forward_and_backward}

Gauge = Callable[[Call], tuple[Any, int | None]]


@dataclass(frozen=True)
class Bench:
    """Where and how cases run. The default clocks need a GPU."""

    device: torch.device = field(default_factory=lambda: torch.device("cuda"))
    pipelines: Sequence[str] = ()  # by default, each case's own
    peers: Sequence[str] = ("*",)  # names or shell wildcards
    with_invariant: bool = True
    device_clock: Clock = field(default_factory=GraphClock)
    sustained_clock: Clock = field(default_factory=SustainedClock)
    host_clock: Clock = field(default_factory=HostClock)
    eager_clock: Clock = field(default_factory=EagerClock)
    wall_clock: Clock = field(default_factory=Clock)
    memory_gauge: Gauge = peak_memory

    def has_peer(self, name: str) -> bool:
        return any(fnmatchcase(family(name), pattern) for pattern in self.peers)

    def clock(self, measure: Measure, contender: Contender) -> Clock:
        if measure is Measure.PLANNING and contender.plans_on_host:
            return self.wall_clock
        own = {Measure.SUSTAINED: self.sustained_clock, Measure.HOST: self.host_clock, Measure.EAGER: self.eager_clock}
        return own.get(measure, self.device_clock)


class _Candidate(NamedTuple):
    name: str
    is_peer: bool
    build: Callable[[Any], Contender]  # from the case's inputs


def run_case(case: Case, bench: Bench | None = None) -> list[Result]:
    """One result for each of the case's measures. A contender that cannot run is an entry with the reason."""
    bench = bench or Bench()
    candidates = list(_candidates(case, bench))
    try:
        measured = _measure_all(case, candidates, bench)
    except torch.OutOfMemoryError:
        size = case.shape.bytes_moved()
        reason = f"the case{f', with {size / 1e9:.1f} GB of tensors,' if size else ''} does not fit in free memory"
        missing = [Entry(name, is_peer, Status.MISSING, reason) for name, is_peer, _ in candidates]
        measured = [missing] * len(case.measures)
    _release_memory(bench.device)
    work = case.work()
    kept = map(_keep_best_configs, measured)
    return [Result(case, measure, entries, *work) for measure, entries in zip(case.measures, kept, strict=True)]


def _keep_best_configs(entries: list[Entry]) -> list[Entry]:
    def best_of(name: str) -> Entry:
        configs = (entry for entry in entries if entry.is_peer and family(entry.name) == name)
        return min(configs, key=lambda entry: (entry.cost or math.inf, entry.time_us or math.inf))

    return [entry for entry in entries if not entry.is_peer or entry is best_of(family(entry.name))]


def _pipelines(case: Case, bench: Bench, known: Collection[str]) -> Iterator[tuple[str, str | None]]:
    """Each of Rapt's entries, and what it forces. The name of another call's pipeline stands for its back end."""
    for pipeline in bench.pipelines or case.pipelines:
        if pipeline == AUTOMATIC:
            yield DEFAULT_ENTRY, None
        else:
            yield f"{DEFAULT_ENTRY} {pipeline}", pipeline if pipeline in known else pipeline.partition(".")[0]


def _candidates(case: Case, bench: Bench) -> Iterator[_Candidate]:
    if isinstance(case.shape, Workload):
        for name, forced in _pipelines(case, bench, case.shape.pipeline_names):
            yield _Candidate(name, False, partial(case.shape.rapt, pipeline=forced))
        yield from (_Candidate(name, True, build) for name, build in case.shape.peers().items() if bench.has_peer(name))
        return
    if case.task is Task.TILE_ASSIGNMENT:
        for policy in ("parallel", "greedy"):
            yield _Candidate(f"{DEFAULT_ENTRY} {policy}", False, partial(rapt_tile_assignment, policy=policy))
        return
    differentiate = GRADIENT_TASKS.get(case.task)
    for name, is_peer, forward in _forward_candidates(case, case.shape, bench):
        build = partial(differentiate, forward) if differentiate else forward
        if differentiate and Measure.DEVICE in case.measures:
            build = partial(for_capture, build)
        yield _Candidate(name, is_peer, partial(checked_without_dropout, build) if case.shape.dropout_p else build)


def _forward_candidates(case: Case, shape: Shape, bench: Bench) -> Iterator[_Candidate]:
    known = [pipeline.name for pipeline in (*registries.FORWARD.impls, *registries.BACKWARD.impls)]
    for name, forced in _pipelines(case, bench, known):
        if case.task in GRADIENT_TASKS:
            for deterministic in case.deterministic:
                build = partial(rapt_training, pipeline=forced, deterministic=deterministic)
                yield _Candidate(name + DETERMINISTIC_SUFFIX if deterministic else name, False, build)
        elif shape.eight_bit:
            yield _Candidate(name, False, partial(rapt_eight_bit, pipeline=forced))
            yield _Candidate(name + SIXTEEN_BIT_SUFFIX, False, partial(rapt_forward, pipeline=forced))
        else:
            yield _Candidate(name, False, partial(rapt_forward, pipeline=forced))
        if case.without_lookahead and forced and forced.endswith(".whole_k"):
            yield _Candidate(name + NO_LOOKAHEAD_SUFFIX, False, partial(rapt_without_lookahead, pipeline=forced))
        if case.with_invariant and bench.with_invariant:
            call = rapt_training if case.task in GRADIENT_TASKS else rapt_forward
            yield _Candidate(name + INVARIANT_SUFFIX, False, partial(call, pipeline=forced, invariant=True))
    for peer in filter(bench.has_peer, case.peers):
        yield from (_Candidate(name, True, build) for name, build in peer_configs(peer, shape, case.task).items())


def _inputs_and_check(case: Case, device: torch.device) -> tuple[Any, Check]:
    if isinstance(case.shape, Workload):
        drawn = case.shape.make_inputs(Draw(device))
        return drawn, case.shape.make_check(drawn)
    inputs = make_inputs(case.shape, device)
    if case.task is Task.TILE_ASSIGNMENT:
        return inputs, partial(check_tile_assignment, case.shape, ASSIGNMENT_TILE_SIZE)
    return inputs, (GradientReference(inputs) if case.task in GRADIENT_TASKS else SampledReference(inputs)).check


def _measure_all(case: Case, candidates: list[_Candidate], bench: Bench) -> list[list[Entry]]:
    try:
        inputs, check = _inputs_and_check(case, bench.device)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as exception:  # some inputs are made by kernels, and the other cases should still run
        return [[_unable(Entry(name, is_peer), exception) for name, is_peer, _ in candidates]] * len(case.measures)
    # Memory is read during the run that is checked: at the longest lengths a second one would take seconds.
    gauge: Gauge = bench.memory_gauge if Measure.MEMORY in case.measures else partial(_run_for_check, case.task)
    checked = [_build_and_check(candidate, inputs, check, gauge) for candidate in candidates]
    return [_measure(measure, checked, bench) for measure in case.measures]


def _run_for_check(task: Task, call: Call) -> tuple[Any, None]:
    """The second run gets the first one's spoilt memory, and not the reference's, which may hold the right answer."""
    if task not in (Task.TRANSLATION, Task.RING_WRITE):  # these work in place
        _spoil(call())
    return call(), None


def _spoil(result: Any) -> None:
    for part in result if isinstance(result, tuple | list) else (result,):
        if isinstance(part, torch.Tensor):
            part.fill_(torch.nan if part.is_floating_point() else -1)


def _build_and_check(candidate: _Candidate, inputs: Any, check: Check, gauge: Gauge) -> tuple[Entry, Contender | None]:
    entry = Entry(candidate.name, candidate.is_peer)
    try:
        with _refusals_as_unsupported(candidate.name):
            contender = candidate.build(inputs)
            returned, peak_bytes = gauge(contender.run)
        result = contender.unpack(returned)
        error, fault = check(result)
    except Exception as exception:  # whatever a library raises, the other contenders still run
        _require_working_gpu(candidate.name)
        return _unable(entry, exception), None
    # The allocator hands this memory to the next contender, which must not inherit a right answer.
    _spoil(result)
    status = Status.WRONG if fault else Status.OK
    entry = replace(entry, status=status, reason=fault, pipeline=contender.pipeline, error=error, peak_bytes=peak_bytes)
    return entry, contender


def _require_working_gpu(suspect: str) -> None:
    """After a fault such as an illegal address, nothing more runs in this process."""
    try:
        synchronize()
    except torch.AcceleratorError as error:
        error.add_note(suspect)
        raise


@contextmanager
def _refusals_as_unsupported(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as exception:
        # By exact type: PyTorch's errors for lack of memory and for a fault of the GPU derive from RuntimeError.
        if type(exception) not in REFUSALS.get(family(name), ()):
            raise
        raise UnsupportedError(next(iter(str(exception).strip().splitlines()), repr(exception))) from exception


def _measure(measure: Measure, checked: list[tuple[Entry, Contender | None]], bench: Bench) -> list[Entry]:
    if measure is Measure.MEMORY:
        return [entry for entry, _ in checked]
    entries: list[Entry] = []
    prepared: dict[Clock, dict[str, Call]] = {}
    for entry, contender in checked:
        if contender is not None:
            call = contender.replan if measure is Measure.PLANNING else contender.timed or contender.run
            if call is None:
                continue  # it has no planning step
            clock = bench.clock(measure, contender)
            try:
                ready = clock.prepare(call)
            except Exception as exception:
                entry = _unable(entry, exception)
            else:
                prepared.setdefault(clock, {})[entry.name] = ready
        entries.append(entry)
    rivals = [entry.name for entry in entries if entry.is_peer and entry.status is Status.OK]
    times = {name: time for clock, calls in prepared.items() for name, time in clock.compare(calls, rivals).items()}
    return [replace(entry, time_us=times.get(entry.name)) for entry in entries]


def _unable(entry: Entry, exception: Exception) -> Entry:
    message = next(iter(str(exception).strip().splitlines()), "")
    if isinstance(exception, UnsupportedError):
        return replace(entry, status=Status.REFUSED, reason=" ".join(str(exception).split()))
    if isinstance(exception, ImportError if entry.is_peer else NotInstalledError):
        return replace(entry, status=Status.MISSING, reason=message)
    if entry.is_peer and isinstance(exception, torch.OutOfMemoryError):
        return replace(entry, status=Status.MISSING, reason="it does not fit in free memory")
    # A compiler puts the cause on its last line, under a quotation of the source.
    last_line = next(reversed(str(exception).strip().splitlines()), "").strip()
    detail = message if last_line == message else f"{message} ... {last_line}"
    return replace(entry, status=Status.FAILED, reason=f"{type(exception).__name__}: {detail}")


def _release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        synchronize()
        torch.cuda.empty_cache()
