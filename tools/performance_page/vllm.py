"""The file that `examples/vllm_speed.py --json` writes, and its two tables."""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

from tools.performance_page.markdown import Row, blocks, factor, paragraph, table

FILE = "vllm.json"


class Pair(NamedTuple):
    """One model and cache. Each pair of times is the baseline's, then Rapt's, in seconds."""

    names: Row
    baseline: str
    error: float
    start_up: tuple[float, float]
    loads: dict[str, tuple[float, float]]


class Timings(NamedTuple):
    date: str
    setting: str
    pairs: list[Pair]


def read(path: Path) -> Timings:
    """Raises ValueError with the cause, to follow the file's name."""
    try:
        saved = json.loads(path.read_bytes())
        compiled = "with" if saved["compile"] else "without"
        setting = f"vLLM {saved['vllm']}, {compiled} `torch.compile`"
        return Timings(str(saved["date"]), setting, list(map(_pair, saved["results"])))
    except (OSError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"is not a result file of `examples/vllm_speed.py --json`: {error!r}") from error


def _pair(saved: dict) -> Pair:
    def medians(rounds: list[list[float]]) -> tuple[float, float]:
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        return float(theirs), float(ours)

    names = {"Model": f"{saved['model']}, {saved['layers']} layers", "Cache": saved["cache"].replace("auto", "bf16")}
    loads = {name: medians(rounds) for name, rounds in saved["seconds"].items()}
    return Pair(names, saved["baseline"], float(saved["error"]), medians([saved["start_up"]]), loads)


def ratios(timings: Timings) -> str:
    rows = [
        pair.names
        | {name.capitalize(): factor(theirs / ours) for name, (theirs, ours) in pair.loads.items()}
        | {"Start-up, s": f"{pair.start_up[1] - pair.start_up[0]:+.0f}"}
        for pair in timings.pairs
    ]
    baselines = " or ".join(dict.fromkeys(f"`{pair.baseline}`" for pair in timings.pairs))
    return blocks(paragraph(f"Against the {baselines} back end of {timings.setting}:"), table(rows))


def times(timings: Timings) -> str:
    rows = [
        pair.names
        | {"Work": name, "ms": f"{ours * 1e3:,.1f}", "Best peer": pair.baseline, "Peer ms": f"{theirs * 1e3:,.1f}"}
        | {"Ratio": factor(theirs / ours)}
        for pair in timings.pairs
        for name, (theirs, ours) in ({"start-up": pair.start_up} | pair.loads).items()
    ]
    error = max(pair.error for pair in timings.pairs)
    caption = (
        f"[One run]({FILE}) of {timings.date.partition('T')[0]} in {timings.setting}. The two back ends' "
        f"log-probabilities differ by at most {error:.3f} nats, as a root mean square."
    )
    return blocks(paragraph(caption), table(rows))
