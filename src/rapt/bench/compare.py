"""Sets a run beside an earlier one's result file."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rapt.bench.results import FORMAT_VERSION, STORED_NAMES, Run, Status
from rapt.bench.workload import family

# Two timings of one kernel differ by up to 3%.
NOISE = 0.05
LARGEST_FILE_BYTES = 64 << 20
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


class Key(NamedTuple):
    case: str
    measure: str
    entry: str


class Figures(NamedTuple):
    """One of Rapt's entries."""

    shape: dict[str, Any]
    status: str
    cost: float | None  # microseconds or bytes
    peer_costs: dict[str, float]  # of the peers that were right on its case

    @property
    def ratio(self) -> float | None:
        return min(self.peer_costs.values()) / self.cost if self.cost and self.peer_costs else None

    def with_peers_of(self, other: "Figures") -> "Figures":
        """A stronger peer that only one run had says nothing of a change in Rapt."""
        return self._replace(
            peer_costs={name: cost for name, cost in self.peer_costs.items() if name in other.peer_costs}
        )


class Record(NamedTuple):
    card: str
    date: str
    figures: dict[Key, Figures]


class Change(NamedTuple):
    key: Key
    then: Figures
    now: Figures
    slowdown: float | None  # above 1 is worse; None where there is nothing to divide

    @property
    def is_regression(self) -> bool:
        if self.then.status == Status.OK and self.now.status != Status.OK:
            return True
        return self.slowdown is not None and self.slowdown > 1 + NOISE


def read_record(path: Path) -> Record:
    """Raises ValueError with the cause, to follow the file's name."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from error
    if len(data) > LARGEST_FILE_BYTES:
        raise ValueError(f"is over {LARGEST_FILE_BYTES >> 20} MiB, which no result file is")
    if not data.strip():
        raise ValueError("is empty")
    try:
        document = json.loads(data)  # given bytes, it follows a byte-order mark
    except UnicodeDecodeError as error:
        raise ValueError("is not text") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}") from error
    if not isinstance(document, dict) or not {"format_version", "results"} & document.keys():
        raise ValueError("is not a result file of `rapt bench --json`: it has neither format_version nor results")
    version = document.get("format_version")
    if type(version) is not int or version != FORMAT_VERSION:
        raise ValueError(f"has format_version {_shown(version)}; this release reads {FORMAT_VERSION}")
    return _record(document)


def changes(earlier: Record, run: Run) -> list[Change]:
    """For the entries that both have, at the same shape. Between cards only ratios to common peers compare."""
    current = _record(json.loads(run.to_text()))
    found = []
    for key, now in current.figures.items():
        then = earlier.figures.get(key)
        # A later release may describe a shape with more fields.
        if then is not None and all(now.shape.get(name) == value for name, value in then.shape.items()):
            worse, better = now.cost, then.cost
            if earlier.card != current.card:
                then, now = then.with_peers_of(now), now.with_peers_of(then)
                worse, better = then.ratio, now.ratio
            found.append(Change(key, then, now, worse / better if worse and better else None))
    return found


def _record(document: dict[str, Any]) -> Record:
    figures = dict(_figures(document))
    return Record(_field(document, "", "card", str), _field(document, "", "date", str), figures)


def _figures(document: dict[str, Any]) -> Iterator[tuple[Key, Figures]]:
    for at, result in _objects(document, "", "results"):
        case, measure = (_field(result, at, name, str) for name in ("case", "measure"))
        shape = _field(result, at, "shape", dict)
        ours, peer_costs = {}, {}
        for where, entry in _objects(result, at, "entries"):
            name, status = (_field(entry, where, field, str) for field in ("name", "status"))
            time_us, peak, _ = (_figure(entry, where, field) for field in ("time_us", "peak_bytes", "ratio"))
            cost = (time_us or peak) if status == Status.OK else None
            if not _field(entry, where, "is_peer", bool):
                ours[name] = status, cost
            elif cost:
                peer_costs[family(STORED_NAMES.get(name, name))] = cost
        for name, (status, cost) in ours.items():
            yield Key(case, measure, name), Figures(shape, status, cost, peer_costs)


def _objects(parent: Mapping[str, Any], where: str, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for index, item in enumerate(_field(parent, where, name, list)):
        if not isinstance(item, dict):
            raise ValueError(f"is damaged: {where}{name}[{index}] is {_shown(item)}; it must be an object")
        yield f"{where}{name}[{index}].", item


def _field(parent: Mapping[str, Any], where: str, name: str, kind: type) -> Any:
    if name not in parent:
        raise ValueError(f"is damaged: {where}{name} is missing")
    if not isinstance(parent[name], kind):
        raise ValueError(f"is damaged: {where}{name} is {_shown(parent[name])}; it must be {_KINDS[kind]}")
    return parent[name]


def _figure(parent: Mapping[str, Any], where: str, name: str) -> float | None:
    value = parent.get(name)
    if value is not None and not (type(value) in (int, float) and 0 <= value < 1e30):
        raise ValueError(f"is damaged: {where}{name} is {_shown(value)}; it must be a finite number from 0 up, or null")
    return value


def _shown(value: object) -> str:
    return _KINDS[type(value)] if isinstance(value, dict | list) else json.dumps(value)[:40]
