"""Reads a result file back into the benchmark's own records, and picks results out of it."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from rapt.bench.cases import Case, Measure, Task
from rapt.bench.compare import read_record
from rapt.bench.results import STORED_NAMES, Ceilings, Entry, Result, Run, Status
from rapt.bench.runner import INVARIANT_SUFFIX, NO_LOOKAHEAD_SUFFIX
from rapt.bench.suites import all_cases
from rapt.problem.spec import Addressing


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


def select(run: Run, suites: Collection[str], *measures: Measure) -> list[Result]:
    return [result for result in run.results if result.case.suite in suites and result.measure in measures]


def suites_of(run: Run) -> list[str]:
    return list(dict.fromkeys(result.case.suite for result in run.results))


def ours(results: Sequence[Result]) -> Iterator[tuple[Result, Entry]]:
    """Rapt's entries, less those that are set against another of its own and not against the peers."""
    for result in results:
        for entry in result.entries:
            if not entry.is_peer and not entry.name.endswith((INVARIANT_SUFFIX, NO_LOOKAHEAD_SUFFIX)):
                yield result, entry


def ratios(results: Sequence[Result]) -> list[float]:
    return [ratio for result, entry in ours(results) if (ratio := result.ratio(entry))]


def named(result: Result, name: str) -> Entry | None:
    return next((entry for entry in result.entries if entry.name == name), None)


def counted_us(result: Result, name: str) -> float | None:
    entry = named(result, name)
    return entry.counted_us if entry else None
