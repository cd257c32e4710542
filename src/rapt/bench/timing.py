"""Clocks, and the fair comparison of several calls on one of them. All times are microseconds."""

import statistics
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import islice
from typing import Any

import torch

Call = Callable[[], Any]

REST_SECONDS = 0.15
# A short burst hardly warms the card, so it needs less than the full rest.
REST_PER_BUSY_SECOND = 8


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def wall_us(calls: Iterable[Call]) -> float:
    """From an idle device until it has finished all the calls, which follow one another without waiting."""
    synchronize()
    start = time.perf_counter()
    for call in calls:
        call()
    synchronize()
    return (time.perf_counter() - start) * 1e6


class Series:
    """Calls that are each made once. Drawing them, and entering `setting`, is not timed."""

    def __init__(self, calls: Iterator[Call], setting: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        self._calls, self._setting = calls, setting

    def time_next(self, count: int) -> float:
        calls = list(islice(self._calls, count))
        if len(calls) < count:
            raise RuntimeError("the series has no new calls left")
        with self._setting():
            return wall_us(calls)

    def __call__(self) -> None:
        self.time_next(1)


class Clock:
    """Wall time of a call, until the device has finished it."""

    rounds = 3
    burst_us = 10_000.0  # the time that one contender gets in one round
    fewest_samples = 3
    most_samples = 20
    # A rival this far behind the fastest rival after one round cannot become the one that counts.
    out_of_the_running = 1.25

    def prepare(self, call: Call) -> Call:
        """Warms `call` up, and returns it in the form that `sample` takes."""
        call()
        synchronize()
        return call

    def sample(self, call: Call, count: int) -> list[float]:
        return [wall_us([call]) for _ in range(count)]

    def rest(self, busy_seconds: float) -> None:
        """A pause before a burst, for clocks whose readings depend on the load that went before."""

    def compare(self, prepared: Mapping[str, Call], rivals: Collection[str] = ()) -> dict[str, float]:
        """Each call's median over alternating rounds. Of `rivals` only the fastest matters, so laggards stop early."""
        counts = {name: self._samples_per_burst(call) for name, call in prepared.items()}
        times: dict[str, list[float]] = {name: [] for name in prepared}
        order, busy_seconds = list(prepared), REST_SECONDS
        for _ in range(self.rounds):
            for name in order:
                self.rest(busy_seconds)
                start = time.perf_counter()
                times[name] += self.sample(prepared[name], counts[name])
                busy_seconds = time.perf_counter() - start
            medians = {name: statistics.median(samples) for name, samples in times.items()}
            cutoff = self.out_of_the_running * min((medians[name] for name in rivals if name in medians), default=0)
            order = [name for name in order[1:] + order[:1] if name not in rivals or medians[name] <= cutoff]
        return medians

    def _samples_per_burst(self, call: Call) -> int:
        return self._samples_at(min(self.sample(call, 2)))

    def _samples_at(self, us_a_call: float) -> int:
        return max(self.fewest_samples, min(self.most_samples, int(self.burst_us / max(us_a_call, 1.0))))


class HostClock(Clock):
    """Time until an eager call returns, without waiting for the device."""

    most_samples = 200  # few enough that the launch queue never fills and blocks the host

    def sample(self, call: Call, count: int) -> list[float]:
        times = []
        for _ in range(count):
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1e6)
        synchronize()
        return times


class EagerClock(Clock):
    """Wall time a call in a loop of them: that of the host or of the device, whichever holds the other up."""

    rounds = 7
    burst_us = 100_000.0
    same_calls_below_us = 2000.0  # every series that is this quick gets the most samples, and so the same calls
    most_samples = 512
    # Hosts are noisy, so this stops only the likes of cuDNN, which builds a plan for each new shape.
    out_of_the_running = 20.0

    def sample(self, call: Call, count: int) -> list[float]:
        return [(call.time_next(count) if isinstance(call, Series) else wall_us([call] * count)) / count]

    def _samples_per_burst(self, call: Call) -> int:
        estimate = min(self.sample(call, 1)[0] for _ in range(3))  # any one of a series may compile
        if isinstance(call, Series) and estimate < self.same_calls_below_us:
            return self.most_samples
        return self._samples_at(estimate)


class GraphClock(Clock):
    """Device time of all that a call launches: a CUDA graph's replay between two events, from a cold L2."""

    burst_us = 20_000.0

    def prepare(self, call: Call) -> Call:
        super().prepare(call)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, stream=_capture_stream(torch.cuda.current_device())):
                call()
        finally:
            torch.cuda.set_stream(stream)  # a failed capture leaves its side stream current
        return _Replay(graph, call)

    def sample(self, call: Call, count: int) -> list[float]:
        sweep = _sweep_buffer(torch.cuda.current_device())
        events = [(_event(), _event()) for _ in range(count)]
        for start, end in events:
            sweep.max()  # a read: a write would leave dirty lines for the call to pay for
            start.record()
            call()
            end.record()
        synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in events]

    def rest(self, busy_seconds: float) -> None:
        """Lets the card's clocks recover, so that the order of contenders does not matter."""
        time.sleep(min(REST_SECONDS, REST_PER_BUSY_SECOND * busy_seconds))


class SustainedClock(GraphClock):
    """Device time once the card has throttled: replays back to back, of which only the later half count."""

    rounds = 2
    burst_us = 800_000.0
    most_samples = 100_000

    def sample(self, call: Call, count: int) -> list[float]:
        timed = count // 2
        start, end = _event(), _event()
        for _ in range(count - timed):
            call()
        start.record()
        for _ in range(timed):
            call()
        end.record()
        synchronize()
        return [start.elapsed_time(end) * 1e3 / timed]


class _Replay:
    def __init__(self, graph: torch.cuda.CUDAGraph, call: Call) -> None:
        self._graph = graph
        self._call = call  # owns tensors whose addresses the graph holds

    def __call__(self) -> None:
        self._graph.replay()


@cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


@contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """Autograd runs each backward step on the stream of its forward, so only a forward run here can be captured."""
    if device.type != "cuda":
        yield
        return
    synchronize()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        yield
    synchronize()


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)


@cache
def _sweep_buffer(device_index: int) -> torch.Tensor:
    # Larger than eviction needs: while the device reads it, the host gets ahead, and its delays stay out of the time.
    size = max(256 << 20, 3 * torch.cuda.get_device_properties(device_index).L2_cache_size)
    return torch.zeros(size // 4, dtype=torch.int32, device=torch.device("cuda", device_index))


def time_calls(calls: Mapping[str, Call], clock: Clock | None = None) -> dict[str, float]:
    """Median microseconds of each call; by default device time."""
    clock = clock or GraphClock()
    return clock.compare({name: clock.prepare(call) for name, call in calls.items()})
