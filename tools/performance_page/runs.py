"""Reads a folder of result files, and chooses the result that is shown for each case."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from rapt.bench.cases import Case, Measure, Task
from rapt.bench.compare import read_record
from rapt.bench.results import STORED_NAMES, Ceilings, Entry, Result, Run, Status
from rapt.bench.runner import VARIANT_SUFFIXES
from rapt.bench.suites import all_cases
from rapt.bench.workload import family
from rapt.cli.output import CommandError
from rapt.problem.spec import Addressing
from tools.performance_page import vllm

T = TypeVar("T")
R = TypeVar("R", bound=Result)
TIE = 0.03  # two runs can differ by this much
_OWN_FORWARD = "rapt-forward"  # a yardstick, which does less work
_FLASH_PEERS = ("flash-attn-", "flashmla", "vllm-")


@dataclass(frozen=True)
class Shown(Result):
    """A result, and where it is from."""

    run: Run
    source: str  # the run's name, or nothing if there is only one
    lacks_flash: bool  # the case has a build of FlashAttention or FlashMLA among its peers, and no run had any


@dataclass(frozen=True)
class Runs:
    by_name: dict[str, Run]  # newest first
    engine: vllm.Timings | None

    def results(self, wanted: Callable[[Result], object] = bool) -> list[Shown]:
        """One for each case and measure, in the benchmark's order."""
        found = defaultdict(list)
        for name, run in self.by_name.items():
            for result in filter(wanted, run.results):
                found[result.case.name, result.measure].append((name, result))
        place = {name: number for number, name in enumerate(all_cases())}
        return sorted(map(self._choose, found.values()), key=lambda shown: place.get(shown.case.name, len(place)))

    def select(self, suites: Collection[str], *measures: Measure) -> list[Shown]:
        return self.results(lambda result: result.case.suite in suites and result.measure in measures)

    def _choose(self, newest_first: list[tuple[str, Result]]) -> Shown:
        """The newest, unless Rapt did worse in an older run against a peer that the newer ones lacked."""
        (name, chosen), tried = newest_first[0], set()
        for older_name, older in newest_first:
            was_right = all(entry.status is Status.OK for _, entry in ours([chosen]))
            is_new_peer = older.best_peer and family(older.best_peer.name) not in tried
            if was_right and is_new_peer and _lowest_ratio(older) < _lowest_ratio(chosen):
                name, chosen = older_name, older
            tried |= peers_present([older])
        peers = all_cases().get(chosen.case.name, chosen.case).peers
        flash = {peer for peer in peers if peer.startswith(_FLASH_PEERS)}
        source = name if len(self.by_name) > 1 else ""
        return Shown(
            **vars(chosen), run=self.by_name[name], source=source, lacks_flash=bool(flash and not flash & tried)
        )


def read_runs(folder: Path) -> Runs:
    """Leaves out a run whose every case a later one repeats."""
    paths = sorted(folder.glob("*.json"))
    runs = {path.stem: _read(path, read_run) for path in paths if path.name != vllm.FILE}
    if not runs:
        raise CommandError(f"{folder} has no result file of `rapt bench --json`")
    kept: dict[str, Run] = {}
    for name, run in sorted(runs.items(), key=lambda item: item[1].environment["date"], reverse=True):
        if not any(_case_names(run) <= _case_names(later) for later in kept.values()):
            kept[name] = run
    if len(cards := {run.environment["card"] for run in kept.values()}) > 1:
        raise CommandError(f"the runs in {folder} are of different cards: {', '.join(sorted(cards))}")
    return Runs(kept, _read(folder / vllm.FILE, vllm.read) if folder / vllm.FILE in paths else None)


def _read(path: Path, reader: Callable[[Path], T]) -> T:
    try:
        return reader(path)
    except ValueError as error:
        raise CommandError(f"{path} {error}") from error


def _case_names(run: Run) -> set[str]:
    return {result.case.name for result in run.results}


def read_run(path: Path) -> Run:
    """Raises ValueError with the cause, to follow the file's name."""
    read_record(path)
    document = json.loads(path.read_bytes())
    try:
        environment = {name: document[name] for name in ("date", "card", "versions")}
        results = list(map(_result, document["results"]))
        return Run(document["command"], environment, Ceilings(**document["ceilings"]), results, document["complete"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"is damaged: {error!r}") from error


def _result(saved: dict[str, Any]) -> Result:
    suite, _, label = saved["case"].partition("/")
    case = Case(suite, label, _shape(saved["shape"]), task=Task(saved["task"]))
    return Result(case, Measure(saved["measure"]), list(map(_entry, saved["entries"])), saved["flops"], saved["bytes"])


def _entry(saved: dict[str, Any]) -> Entry:
    entry = Entry(**{field.name: saved[field.name] for field in fields(Entry)})
    return replace(entry, name=STORED_NAMES.get(entry.name, entry.name), status=Status(entry.status))


def _shape(saved: dict[str, Any]) -> Any:
    """Of the smallest kind that has all these fields: a later release may have added some."""
    values: dict[str, Any] = {name: tuple(value) if isinstance(value, list) else value for name, value in saved.items()}
    if "dtype" in values:
        values["dtype"] = getattr(torch, values["dtype"].removeprefix("torch."))
    if "addressing" in values:
        values["addressing"] = Addressing(values["addressing"])
    kinds: dict[Any, None] = dict.fromkeys(type(case.shape) for case in all_cases().values())
    for kind in sorted(kinds, key=lambda kind: len(fields(kind))):
        if values.keys() <= {field.name for field in fields(kind)}:
            return kind(**values)
    raise ValueError(f"no kind of case has the fields {', '.join(values)}")


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def peers_present(results: Iterable[Result]) -> set[str]:
    entries = (entry for result in results for entry in result.entries)
    return {family(entry.name) for entry in entries if entry.is_peer and entry.status is not Status.MISSING}


def ours(results: Sequence[R]) -> Iterator[tuple[R, Entry]]:
    """Rapt's entries, less those that are set against another of its own and not against the peers."""
    for result in results:
        for entry in result.entries:
            if not entry.is_peer and not entry.name.endswith(VARIANT_SUFFIXES):
                yield result, entry


def ratios(results: Sequence[Result]) -> list[float]:
    return [ratio for result, entry in ours(results) if (ratio := result.ratio(entry))]


def _lowest_ratio(result: Result) -> float:
    return min(ratios([result]), default=math.inf)


def lost(results: Sequence[Shown]) -> list[tuple[float, Shown, Entry]]:
    """Where Rapt is behind by more than a tie, worst first."""
    rivalled = [result for result in results if not (result.best_peer and result.best_peer.name == _OWN_FORWARD)]
    compared = ((ratio, result, entry) for result, entry in ours(rivalled) if (ratio := result.ratio(entry)))
    return sorted((each for each in compared if each[0] < 1 - TIE), key=lambda each: each[0])


def named(result: Result, name: str) -> Entry | None:
    return next((entry for entry in result.entries if entry.name == name), None)


def counted_us(result: Result, name: str) -> float | None:
    entry = named(result, name)
    return entry.counted_us if entry else None
