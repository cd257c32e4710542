"""The appendix's tables. Each takes the runs and some suites, and is empty if they have nothing for it."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from rapt.bench.cases import Measure, Shape
from rapt.bench.results import Entry, Result, Status
from rapt.bench.runner import DEFAULT_ENTRY, INVARIANT_SUFFIX, NO_LOOKAHEAD_SUFFIX, SIXTEEN_BIT_SUFFIX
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
from tools.performance_page.runs import Runs, Shown, counted_us, grouped, lost, named, ours, ratios

EIGHT_BIT = "eight-bit"
_MOST_CASES_NAMED = 3
MEASURES = {
    Measure.DEVICE: "time",
    Measure.SUSTAINED: "sustained time",
    Measure.HOST: "host time",
    Measure.EAGER: "eager wall time",
    Measure.PLANNING: "planning time",
    Measure.MEMORY: "memory",
}


def marked(ratio: float | None, results: Sequence[Shown]) -> str:
    return factor(ratio) + ("†" if ratio and any(result.lacks_flash for result in results) else "")


def sources(results: Sequence[Shown]) -> str:
    return ", ".join(sorted({result.source for result in results}))


def times(runs: Runs, *suites: str) -> str:
    return _cases(runs.select(suites, Measure.DEVICE, Measure.HOST, Measure.MEMORY))


def eager(runs: Runs, *suites: str) -> str:
    return _cases(runs.select(suites, Measure.EAGER))


def planning(runs: Runs, *suites: str) -> str:
    return _cases(runs.select(suites, Measure.PLANNING), with_shapes=False)


def _cases(results: Sequence[Shown], with_shapes: bool = True) -> str:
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
            **_figures(result, entry, best_rate),
        }
        for (result, entry), shape in zip(pairs, shapes, strict=True)
    ]
    if len(pipelines) == 1 and with_shapes:
        common += [f"on `{pipeline}`" for pipeline in pipelines if pipeline]
    caption = paragraph(f"All cases: {', '.join(common)}.") if common else ""
    return blocks(caption, table(rows), _mean(results), _left_out(results))


def _figures(result: Shown, entry: Entry, best_rate: float) -> Row:
    unit, peer, shape = "MiB" if result.measure is Measure.MEMORY else "µs", result.best_peer, result.case.shape
    row = {unit: cost(result, entry)} | dict.fromkeys(("kB a token", "Rate", "Of ceiling", "Of best"), "")
    if entry.counted_us and result.has_rate:
        rate, rate_unit, share = result.rate(entry.counted_us, result.run.ceilings)
        row |= {"Rate": f"{rate:,.{0 if rate >= 10 else 1}f} {rate_unit}", "Of ceiling": f"{share:.0%}"}
        if result.case.suite in SWEEPS:
            row["Of best"] = f"{result.bytes_moved / entry.counted_us / best_rate:.0%}"
    if result.measure is Measure.MEMORY and entry.cost and isinstance(shape, Shape):
        row["kB a token"] = f"{entry.cost / sum(shape.q_lens) / 1e3:.1f}"
    in_16_bits = named(result, entry.name + SIXTEEN_BIT_SUFFIX)
    return row | {
        "Best peer": peer.name if peer else "",
        f"Peer {unit}": cost(result, peer),
        "Ratio": marked(result.ratio(entry), [result]),
        "Error": _error(result, entry),
        "Peer's error": _error(result, peer),
        "In 16 bits, µs": cost(result, in_16_bits),
        "Its error": _error(result, in_16_bits),
        "Gain over 16 bits": factor(gain_over_16_bits(result, entry)),
        "Run": result.source,
    }


def gain_over_16_bits(result: Result, entry: Entry) -> float | None:
    return quotient(counted_us(result, entry.name + SIXTEEN_BIT_SUFFIX), entry.counted_us)


def _error(result: Result, entry: Entry | None) -> str:
    if entry is None or entry.error is None:
        return ""
    return f"{entry.error:.2%}" if result.case.suite == EIGHT_BIT else shown_error(result, entry)


def _mean(results: Sequence[Shown]) -> str:
    if len(found := ratios(results)) < 2:
        return ""
    return f"The geometric mean of the ratios is {marked(statistics.geometric_mean(found), results)}."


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


def invariance(runs: Runs, *suites: str) -> str:
    """From the newest run that timed `invariant=True` on each case."""
    name = DEFAULT_ENTRY + INVARIANT_SUFFIX
    results = runs.results(lambda result: result.case.suite in suites and named(result, name))
    texts = []
    for (suite, measure), group in grouped(results, lambda result: (result.case.suite, result.measure)).items():
        costs = [quotient(counted_us(result, name), counted_us(result, DEFAULT_ENTRY)) for result in group]
        rows = [
            {
                "Case": f"`{result.case.label}`",
                "µs": cost(result, named(result, DEFAULT_ENTRY)),
                "Invariant, µs": cost(result, named(result, name)),
                "Cost": factor(value),
                "Run": result.source,
            }
            for result, value in zip(group, costs, strict=True)
        ]
        mean = f", at a mean cost of {statistics.geometric_mean(filter(None, costs)):.2f}" if any(costs) else ""
        texts += [f"`{suite}`, {MEASURES[measure]}{mean}:", table(rows)]
    return blocks(*texts)


def whole_k(runs: Runs, *suites: str) -> str:
    rows = []
    for backend in ("hopper", "portable"):
        for result in runs.select(suites, Measure.DEVICE):
            name, tall = f"{DEFAULT_ENTRY} {backend}.whole_k", f"{DEFAULT_ENTRY} {backend}.forward"
            if entry := named(result, name):
                row = {"Case": f"`{result.case.label}`", "Pipeline": f"`{backend}.whole_k`", "µs": cost(result, entry)}
                for title, other in {"no lookahead": name + NO_LOOKAHEAD_SUFFIX, "128-row tiles": tall}.items():
                    row[f"With {title}, µs"] = cost(result, named(result, other))
                    row[f"Gain over {title}"] = factor(quotient(counted_us(result, other), entry.counted_us))
                rows.append(row | {"Run": result.source})
    # A run with --pipeline may have timed no whole-K pipeline on these cases.
    return table(rows) or times(runs, *suites)


def sustained(runs: Runs, *suites: str) -> str:
    """Each contender beside its own time on a rested card, from a case of that run with the same shape and task."""
    texts = []
    for result in runs.select(suites, Measure.SUSTAINED):
        alike = [
            other
            for other in result.run.results
            if (other.case.shape, other.case.task, other.measure)
            == (result.case.shape, result.case.task, Measure.DEVICE)
        ]
        rows = []
        for entry in result.entries:
            rested = next(filter(None, (counted_us(other, entry.name) for other in alike)), None)
            rate = result.rate(entry.counted_us, result.run.ceilings) if entry.counted_us else None
            rows.append(
                {
                    "Contender": entry.name,
                    "Rested, µs": microseconds(rested),
                    "Sustained, µs": cost(result, entry),
                    "Slowdown": factor(quotient(entry.counted_us, rested)),
                    "Rate": f"{rate[0]:,.0f} {rate[1]}" if rate else "",
                    "Ratio": "" if entry.is_peer else marked(result.ratio(entry), [result]),
                    "Run": result.source,
                }
            )
        texts += [paragraph(f"`{result.case.name}`: {', '.join(shape_parts(result))}."), table(rows)]
    return blocks(*texts)


def summary(runs: Runs) -> str:
    groups = grouped(runs.results(), lambda result: (result.case.suite, result.measure))
    rows = [
        {
            "Suite": f"`{suite}`",
            "Measure": MEASURES[measure],
            "Ratios": str(len(found)),
            "Geometric mean": marked(statistics.geometric_mean(found), results),
            "Lowest": factor(min(found)),
            "Highest": factor(max(found)),
            "Run": sources(results),
        }
        for (suite, measure), results in groups.items()
        if (found := ratios(results))
    ]
    return table(rows)


def losses(runs: Runs) -> str:
    results = runs.results()
    rows = [
        {
            "Case": case_name(result, entry, with_suite=True),
            "Measure": MEASURES[result.measure],
            "Pipeline": f"`{entry.pipeline}`" if entry.pipeline else "",
            "Best peer": result.best_peer.name,
            "Ratio": marked(ratio, [result]),
            "Run": result.source,
        }
        for ratio, result, entry in lost(results)
    ]
    return blocks(table(rows), bullets(faults(results))) or "There are none."


def faults(results: Sequence[Result]) -> list[str]:
    verbs = {Status.WRONG: "was wrong on", Status.REFUSED: "refused", Status.MISSING: "lacked memory or a library for"}
    sentences = (
        f"Rapt {verbs.get(entry.status, 'failed on')} {case_name(result, entry, with_suite=True)}."
        for result in results
        for entry in result.entries
        if not entry.is_peer and entry.status is not Status.OK
    )
    return list(dict.fromkeys(sentences))
