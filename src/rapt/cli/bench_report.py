"""The benchmark's results as tables."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from rapt.bench.cases import Measure, Shape
from rapt.bench.compare import NOISE, Change, Figures, Record, changes
from rapt.bench.results import Ceilings, Entry, Result, Run, Status
from rapt.bench.runner import DEFAULT_ENTRY, VARIANT_SUFFIXES
from rapt.bench.suites import SWEEPS
from rapt.bench.workload import family
from rapt.cli.output import microseconds, print_table, say

OUR_FIGURES = ("us", "MiB", "bytes a token", "rate", "of ceiling", "of best", "vs default", "error")
PEER_FIGURES = ("peer us", "peer MiB", "peer error", "ratio")
HEADER = ("case", "entry", "pipeline", *OUR_FIGURES, "best peer", *PEER_FIGURES, "other peers, us")
CHANGE_FIGURES = ("then", "now", "ratio then", "ratio now", "change")
CHANGE_HEADER = ("case", "entry", "measure", *CHANGE_FIGURES)


def print_heading(run: Run) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in run.environment["versions"].items() if version)
    say(f"{run.environment['card']}; {versions}")
    say(
        f"Ceilings: reading {run.ceilings.read_gb_per_s:,.0f} GB/s, "
        f"bf16 matrix product {run.ceilings.matmul_tflop_per_s:,.0f} TFLOP/s, "
        f"almost empty graph {run.ceilings.empty_graph_us:.1f} us"
    )
    say("The ratio is the time or memory of the best peer that is right, over Rapt's: above 1, Rapt is better.")


def print_suite(results: Sequence[Result], ceilings: Ceilings) -> None:
    """One table for each measure of a suite, then whatever went amiss in it."""
    for measure in dict.fromkeys(result.measure for result in results):
        measured = [result for result in results if result.measure is measure]
        method = " (FlashInfer on the host, the others on the device)" if measure is Measure.PLANNING else ""
        say(f"\n{measured[0].case.suite}: {measure}{method}")
        ours = [(result, entry) for result in measured for entry in _ours(result)]
        best_rate = max((_bytes_per_us(*pair) for pair in ours), default=0)
        print_table(HEADER, [_row(*pair, ceilings, best_rate) for pair in ours], OUR_FIGURES + PEER_FIGURES)
        _print_means(measured)
    print_notes(results)


def _ours(result: Result) -> list[Entry]:
    return [entry for entry in result.entries if not entry.is_peer]


def _bytes_per_us(result: Result, entry: Entry) -> float:
    return result.bytes_moved / entry.counted_us if entry.counted_us else 0


def outcome(entry: Entry) -> str:
    """The time or the memory, or what is the matter, or both."""
    figure = f"{entry.peak_bytes / 2**20:,.0f}" if entry.peak_bytes else microseconds(entry.time_us)
    return figure if entry.status is Status.OK else f"{figure} ({entry.status})".strip()


def shown_error(result: Result, entry: Entry) -> str:
    """Only for peaked scores and 8 bits: elsewhere all right contenders err alike."""
    shape = result.case.shape
    is_shown = isinstance(shape, Shape) and (shape.is_peaked or shape.eight_bit)
    return f"{entry.error:.1e}" if is_shown and entry.error is not None else ""


def _row(result: Result, entry: Entry, ceilings: Ceilings, best_rate: float) -> list[str]:
    cells = dict.fromkeys(HEADER, "")
    ours, best_peer = _ours(result), result.best_peer
    unit = "MiB" if result.measure is Measure.MEMORY else "us"
    cells["entry"] = entry.name.removeprefix(DEFAULT_ENTRY).strip()
    cells["pipeline"] = entry.pipeline or ""
    cells[unit] = outcome(entry)
    if entry.peak_bytes and isinstance(result.case.shape, Shape):
        cells["bytes a token"] = f"{entry.peak_bytes / sum(result.case.shape.q_lens):,.0f}"
    if entry.counted_us and result.has_rate:
        rate, rate_unit, share = result.rate(entry.counted_us, ceilings)
        cells["rate"], cells["of ceiling"] = f"{rate:,.0f} {rate_unit}", f"{share:.0%}"
        if result.case.suite in SWEEPS:
            cells["of best"] = f"{_bytes_per_us(result, entry) / best_rate:.1%}"
    default_name = reduce(str.removesuffix, VARIANT_SUFFIXES, entry.name)
    default = next((other for other in ours if other.name == default_name != entry.name), None)
    if default and default.counted_us and entry.counted_us:
        cells["vs default"] = f"{entry.counted_us / default.counted_us:.2f}x time"
    if ratio := result.ratio(entry):
        cells["ratio"] = f"{ratio:.3f}"
    cells["error"] = shown_error(result, entry)
    if entry is ours[0]:
        cells["case"] = result.case.label
        if best_peer:
            cells["best peer"], cells[f"peer {unit}"] = best_peer.name, outcome(best_peer)
            cells["peer error"] = shown_error(result, best_peer)
        # The notes name the peers that are missing. Here they would make each row wrap.
        present = [peer for peer in result.entries if peer.is_peer and peer.status is not Status.MISSING]
        others = [peer for peer in present if peer is not best_peer and unit == "us"]
        cells["other peers, us"] = "; ".join(f"{peer.name} {outcome(peer)}" for peer in others)
    return list(cells.values())


def _print_means(results: Sequence[Result]) -> None:
    ratios = defaultdict(list)
    for result in results:
        for entry in _ours(result):
            if ratio := result.ratio(entry):
                ratios[entry.name].append(ratio)
    for name, values in ratios.items():
        mean = statistics.geometric_mean(values)
        say(f"{name}: geometric mean {mean:.3f}, lowest {min(values):.3f}, on {len(values)} of {len(results)} cases")


def print_notes(results: Sequence[Result]) -> None:
    """Why any contender does not count, each reason once."""
    notes: dict[str, dict[str, None]] = defaultdict(dict)
    for result in results:
        for entry in result.entries:
            if entry.status is not Status.OK:
                name = family(entry.name) if entry.is_peer else entry.name
                notes[f"{name} {entry.status}: {entry.reason}"][result.case.label] = None
    case_count = len({result.case.label for result in results})
    for note, labels in notes.items():
        say(f"Note: {note} [{'every case' if len(labels) == case_count > 1 else ', '.join(labels)}]")


def print_comparison(earlier: Record, run: Run) -> None:
    """The regressions, worst first, and a count of the rest."""
    found = changes(earlier, run)
    same_card = earlier.card == run.environment["card"]
    basis = "time or memory" if same_card else "the ratio to the peers, since the card differs"
    say(f"\nAgainst the run of {earlier.date} on {earlier.card}, by {basis}:")
    regressions = sorted((c for c in found if c.is_regression), key=lambda change: -(change.slowdown or math.inf))
    if regressions:
        print_table(CHANGE_HEADER, [_change_row(change) for change in regressions], CHANGE_FIGURES)
    others = [change.slowdown for change in found if change.slowdown and not change.is_regression]
    better = sum(slowdown < 1 / (1 + NOISE) for slowdown in others)
    unmatched = sum(len(_ours(result)) for result in run.results) - len(regressions) - len(others)
    say(
        f"{len(regressions)} worse, {better} better, {len(others) - better} within {NOISE:.0%}, "
        f"{unmatched} with no figure to compare"
    )


def _change_row(change: Change) -> list[str]:
    def cost(figures: Figures) -> str:
        if figures.cost is None:
            return figures.status
        return f"{figures.cost / 2**20:,.0f} MiB" if measure == Measure.MEMORY else f"{microseconds(figures.cost)} us"

    case, measure, entry = change.key
    return [
        case,
        entry.removeprefix(DEFAULT_ENTRY).strip(),
        measure,
        *map(cost, (change.then, change.now)),
        *(f"{figures.ratio:.3f}" if figures.ratio else "" for figures in (change.then, change.now)),
        f"{change.slowdown - 1:.0%} worse" if change.slowdown else "",
    ]
