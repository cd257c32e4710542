"""What a run found, the figures derived from it, and its JSON form."""

import importlib.metadata
import json
import math
import platform
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from enum import Enum, StrEnum
from typing import Any

import torch

import rapt
from rapt.bench.cases import Case, Measure, Task

FORMAT_VERSION = 1
# Files of the first release have these names for FlashInfer's kernels.
STORED_NAMES = {"fa2": "fi-fa2", "fa3": "fi-fa3"}


class Status(StrEnum):
    OK = "ok"
    WRONG = "wrong"  # timed, but it does not count
    REFUSED = "refused"  # the contender does not take this case: on the pipeline asked for, or in this build
    MISSING = "missing"
    FAILED = "failed"


@dataclass(frozen=True)
class Ceilings:
    read_gb_per_s: float
    matmul_tflop_per_s: float
    empty_graph_us: float


@dataclass(frozen=True)
class Entry:
    """One contender on one case."""

    name: str
    is_peer: bool
    status: Status = Status.OK
    reason: str | None = None
    pipeline: str | None = None
    error: float | None = None
    time_us: float | None = None
    peak_bytes: int | None = None

    @property
    def counted_us(self) -> float | None:
        return self.time_us if self.status is Status.OK else None

    @property
    def cost(self) -> float | None:
        """The time or the memory, whichever was measured, if the contender was right."""
        return (self.time_us or self.peak_bytes) if self.status is Status.OK else None


@dataclass(frozen=True)
class Result:
    """One measure of one case."""

    case: Case
    measure: Measure
    entries: list[Entry]
    flops: int
    bytes_moved: int

    @property
    def has_rate(self) -> bool:
        return self.case.task is not Task.TILE_ASSIGNMENT and self.measure in (Measure.DEVICE, Measure.SUSTAINED)

    @property
    def best_peer(self) -> Entry | None:
        """The fastest or leanest peer that is right."""
        peers = [entry for entry in self.entries if entry.is_peer and entry.cost]
        return min(peers, key=lambda entry: entry.cost or math.inf, default=None)

    def ratio(self, entry: Entry) -> float | None:
        """The best peer's cost over this entry's: above 1, the entry is better."""
        peer = self.best_peer
        return peer.cost / entry.cost if peer and peer.cost and entry.cost else None

    def rate(self, time_us: float, ceilings: Ceilings) -> tuple[float, str, float]:
        """The rate, its unit and its share of the ceiling, for whichever of arithmetic and memory bounds the case."""
        tflop_per_s, gb_per_s = self.flops / time_us / 1e6, self.bytes_moved / time_us / 1e3
        arithmetic = tflop_per_s, "TFLOP/s", tflop_per_s / ceilings.matmul_tflop_per_s
        memory = gb_per_s, "GB/s", gb_per_s / ceilings.read_gb_per_s
        return max(arithmetic, memory, key=lambda rate: rate[2])


@dataclass
class Run:
    command: str
    environment: dict[str, Any]
    ceilings: Ceilings
    results: list[Result] = field(default_factory=list)
    is_complete: bool = False

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "command": self.command,
            **self.environment,
            "complete": self.is_complete,
            "ceilings": asdict(self.ceilings),
            "results": [_result_json(result) for result in self.results],
        }

    def to_text(self) -> str:
        """A line for each result, since indenting would give one to each request's length."""
        encode, document = json.JSONEncoder(default=str).encode, self.to_json()
        results = ",".join(f"\n  {encode(result)}" for result in document.pop("results"))
        fields = "".join(f" {encode(name)}: {encode(value)},\n" for name, value in document.items())
        return f'{{\n{fields} "results": [{results}\n ]\n}}\n'


def _result_json(result: Result) -> dict[str, Any]:
    def entry_json(entry: Entry) -> dict[str, Any]:
        error = entry.error if entry.error is not None and math.isfinite(entry.error) else None  # JSON has no NaN
        return {**asdict(entry), "error": error, "ratio": None if entry.is_peer else result.ratio(entry)}

    shape = {name: value.value if isinstance(value, Enum) else value for name, value in vars(result.case.shape).items()}
    return {
        "case": result.case.name,
        "task": result.case.task,
        "measure": result.measure,
        "shape": shape,
        "flops": result.flops,
        "bytes": result.bytes_moved,
        "best_peer": result.best_peer.name if result.best_peer else None,
        "entries": [entry_json(entry) for entry in result.entries],
    }


def describe_environment(device: torch.device) -> dict[str, Any]:
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "card": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "versions": {
            "rapt": rapt.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "hip": torch.version.hip,
            "cudnn": torch.backends.cudnn.version() if device.type == "cuda" else None,
            "triton": _installed_version("triton"),
            "flashinfer": _installed_version("flashinfer-python"),
            "flash-attn-3": _installed_version("flash-attn-3"),
            "flash-attn-4": _installed_version("flash-attn-4"),
            "flashmla": _installed_version("flash-mla"),
            "vllm": _installed_version("vllm"),
            "transformers": _installed_version("transformers"),
        },
    }


def _installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
