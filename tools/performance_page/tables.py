"""The page's tables. Each takes the run and some suites, and is empty if the run has nothing for it."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from rapt.bench.cases import Measure, Shape
from rapt.bench.results import Entry, Result, Run, Status
from rapt.bench.runner import DEFAULT_ENTRY, INVARIANT_SUFFIX, NO_LOOKAHEAD_SUFFIX
from rapt.bench.suites import SWEEPS
from rapt.bench.workload import family
from rapt.cli.bench_report import shown_error
from rapt.cli.output import microseconds
from tools.performance_page.markdown import (
    Row,
    blocks,
    bullets,
    case_name,
    codes,
    cost,
    factor,
    paragraph,
    quotient,
    shape_parts,
    table,
)
from tools.performance_page.runs import counted_us, named, ours, ratios, select, suites_of

TIE = 0.03  # two runs can differ by this much
_MOST_CASES_NAMED = 3
_MEASURES = {
    Measure.DEVICE: "time",
    Measure.SUSTAINED: "sustained time",
    Measure.HOST: "host time",
    Measure.EAGER: "eager wall time",
    Measure.PLANNING: "planning time",
    Measure.MEMORY: "memory",
}


def times(run: Run, *suites: str) -> str:
    return _cases(run, select(run, suites, Measure.DEVICE, Measure.HOST, Measure.MEMORY))


def eager(run: Run, *suites: str) -> str:
    return _cases(run, select(run, suites, Measure.EAGER))


def planning(run: Run, *suites: str) -> str:
    return _cases(run, select(run, suites, Measure.PLANNING), with_shapes=False)


def _cases(run: Run, results: Sequence[Result], with_shapes: bool = True) -> str:
    """What all the cases have in common is said once, above the table."""
    pairs = list(ours(results))
    if not pairs:
        return ""
    with_suite = len({result.case.suite for result in results}) > 1
    shapes = [shape_parts(result) if with_shapes else [] for result, _ in pairs]
    common = [part for part in shapes[0] if all(part in shape for shape in shapes)]
    pipelines = {entry.pipeline for _, entry in pairs}
    best_rate = max(quotient(result.bytes_moved, entry.counted_us) or 0 for result, entry in pairs)
    rows = [
        {
            "Case": case_name(result, entry, with_suite=with_suite),
            "Shape": ", ".join(part for part in shape if part not in common),
            "Pipeline": f"`{entry.pipeline}`" if entry.pipeline and len(pipelines) > 1 and with_shapes else "",
            **_figures(run, result, entry, best_rate),
        }
        for (result, entry), shape in zip(pairs, shapes, strict=True)
    ]
    if len(pipelines) == 1 and with_shapes:
        common += [f"on `{pipeline}`" for pipeline in pipelines if pipeline]
    caption = paragraph(f"All cases: {', '.join(common)}.") if common else ""
    return blocks(caption, table(rows), _means(results), _left_out(results))


def _figures(run: Run, result: Result, entry: Entry, best_rate: float) -> Row:
    unit, peer, shape = "MiB" if result.measure is Measure.MEMORY else "µs", result.best_peer, result.case.shape
    row = {unit: cost(result, entry)} | dict.fromkeys(("kB a token", "Rate", "Of ceiling", "Of best"), "")
    if entry.counted_us and result.has_rate:
        rate, rate_unit, share = result.rate(entry.counted_us, run.ceilings)
        row |= {"Rate": f"{rate:,.{0 if rate >= 10 else 1}f} {rate_unit}", "Of ceiling": f"{share:.0%}"}
        if result.case.suite in SWEEPS:
            row["Of best"] = f"{result.bytes_moved / entry.counted_us / best_rate:.0%}"
    if result.measure is Measure.MEMORY and entry.cost and isinstance(shape, Shape):
        row["kB a token"] = f"{entry.cost / sum(shape.q_lens) / 1e3:.1f}"
    return row | {
        "Best peer": peer.name if peer else "",
        f"Peer {unit}": cost(result, peer),
        "Ratio": factor(result.ratio(entry)),
        "Error": shown_error(result, entry),
        "Peer's error": shown_error(result, peer) if peer else "",
        "Invariant": factor(_invariant_cost(result, entry)),
    }


def _invariant_cost(result: Result, entry: Entry) -> float | None:
    return quotient(counted_us(result, entry.name + INVARIANT_SUFFIX), entry.counted_us)


def _means(results: Sequence[Result]) -> str:
    sentences = []
    if len(found := ratios(results)) > 1:
        sentences.append(f"The geometric mean of the ratios is {statistics.geometric_mean(found):.2f}.")
    if len(costs := [value for pair in ours(results) if (value := _invariant_cost(*pair))]) > 1:
        sentences.append(f"That of the invariant column is {statistics.geometric_mean(costs):.2f}.")
    return paragraph(" ".join(sentences))


def _left_out(results: Sequence[Result]) -> str:
    """The peers that do not count. Their messages stay in the result file."""
    notes, absent = [], defaultdict(list)
    for result in results:
        for peer in (entry for entry in result.entries if entry.is_peer and entry.status is not Status.OK):
            if peer.status is Status.WRONG and peer.time_us and result.measure is not Measure.PLANNING:
                error = f"its error of {peer.error:.1%} is over the tolerance" if peer.error else "its result is wrong"
                notes.append(
                    f"`{peer.name}` takes {microseconds(peer.time_us)} µs on `{result.case.name}`, but {error}."
                )
            else:
                absent[family(peer.name), peer.status].append(result.case.name)
    for (name, status), cases in absent.items():
        verb = {Status.WRONG: "was wrong", Status.MISSING: "was not installed or did not fit"}.get(
            status, "did not run"
        )
        where = codes(cases) if len(cases) <= _MOST_CASES_NAMED else f"{len(cases)} of these cases"
        notes.append(f"`{name}` {verb} on {where}.")
    return bullets(notes)


def whole_k(run: Run, *suites: str) -> str:
    rows = []
    for backend in ("hopper", "portable"):
        for result in select(run, suites, Measure.DEVICE):
            name, tall = f"{DEFAULT_ENTRY} {backend}.whole_k", f"{DEFAULT_ENTRY} {backend}.forward"
            if entry := named(result, name):
                row = {"Case": f"`{result.case.label}`", "Pipeline": f"`{backend}.whole_k`", "µs": cost(result, entry)}
                for title, other in {"no lookahead": name + NO_LOOKAHEAD_SUFFIX, "128-row tiles": tall}.items():
                    row[f"With {title}, µs"] = cost(result, named(result, other))
                    row[f"Gain over {title}"] = factor(quotient(counted_us(result, other), entry.counted_us))
                rows.append(row)
    # A run with --pipeline may have timed no whole-K pipeline on these cases.
    return table(rows) or times(run, *suites)


def sustained(run: Run, *suites: str) -> str:
    """Each contender beside its own time on a rested card, from any case with the same shape and task."""
    texts = []
    for result in select(run, suites, Measure.SUSTAINED):
        alike = [
            other
            for other in select(run, suites_of(run), Measure.DEVICE)
            if (other.case.shape, other.case.task) == (result.case.shape, result.case.task)
        ]
        rows = []
        for entry in result.entries:
            rested = next(filter(None, (counted_us(other, entry.name) for other in alike)), None)
            rate = result.rate(entry.counted_us, run.ceilings) if entry.counted_us else None
            rows.append(
                {
                    "Contender": entry.name,
                    "Rested, µs": microseconds(rested),
                    "Sustained, µs": cost(result, entry),
                    "Slowdown": factor(quotient(entry.counted_us, rested)),
                    "Rate": f"{rate[0]:,.0f} {rate[1]}" if rate else "",
                    "Ratio": "" if entry.is_peer else factor(result.ratio(entry)),
                }
            )
        texts += [paragraph(f"`{result.case.name}`: {', '.join(shape_parts(result))}."), table(rows)]
    return blocks(*texts)


def summary(run: Run) -> str:
    groups = defaultdict(list)
    for result in run.results:
        groups[result.case.suite, result.measure].append(result)
    rows = [
        {
            "Suite": f"`{suite}`",
            "Measure": _MEASURES[measure],
            "Ratios": str(len(found)),
            "Geometric mean": factor(statistics.geometric_mean(found)),
            "Lowest": factor(min(found)),
            "Highest": factor(max(found)),
        }
        for (suite, measure), results in groups.items()
        if (found := ratios(results))
    ]
    return table(rows)


def losses(run: Run) -> str:
    compared = [(ratio, result, entry) for result, entry in ours(run.results) if (ratio := result.ratio(entry))]
    lost = sorted((each for each in compared if each[0] < 1 - TIE), key=lambda each: each[0])
    rows = [
        {
            "Case": case_name(result, entry, with_suite=True),
            "Measure": _MEASURES[result.measure],
            "Pipeline": f"`{entry.pipeline}`" if entry.pipeline else "",
            "Best peer": result.best_peer.name if result.best_peer else "",
            "Ratio": factor(ratio),
        }
        for ratio, result, entry in lost
    ]
    verbs = {Status.WRONG: "was wrong on", Status.REFUSED: "refused", Status.MISSING: "lacked memory or a library for"}
    faults = dict.fromkeys(
        f"Rapt {verbs.get(entry.status, 'failed on')} {case_name(result, entry, with_suite=True)}."
        for result in run.results
        for entry in result.entries
        if not entry.is_peer and entry.status is not Status.OK
    )
    count = f"Of {len(compared)} comparisons, Rapt is over {TIE:.0%} behind in {len(lost)}."
    return blocks(count, table(rows), bullets(faults))
