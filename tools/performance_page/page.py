"""Fills in the template. `$name` stands for a fact of the run, and a line `@table suite ...` for a table or a plot."""

import re
from collections import defaultdict
from pathlib import Path
from string import Template

from rapt.bench.cases import Measure
from rapt.bench.results import Run, Status
from rapt.bench.suites import all_cases
from rapt.bench.workload import family
from tools.performance_page import tables
from tools.performance_page.markdown import blocks, codes, paragraph
from tools.performance_page.plots import PLOTS
from tools.performance_page.runs import suites_of

_DOCS = Path(__file__).parents[2] / "docs"
PAGE, RESULTS = _DOCS / "performance.md", _DOCS / "performance" / "h100.json"
TEMPLATE = Path(__file__).with_name("template.md")

_OF_SUITES = {table.__name__: table for table in (tables.times, tables.planning, tables.whole_k, tables.sustained)}
_GENERAL = tables.times, tables.eager, tables.planning, tables.sustained  # between them, they show every measure
_DIRECTIVE = re.compile(r"^@(\w+)(.*)$", re.MULTILINE)
_EAGER_LEAD = "Wall time a call in a loop of eager calls, until the GPU has finished the last:"
_PRODUCTS = {name.lower(): name for name in ("Rapt", "Python", "CUDA", "HIP", "cuDNN", "Triton", "FlashInfer")}


def render(run: Run, results_link: Path) -> str:
    """`results_link` leads from the page to the result file, beside which the plots lie."""
    template = Template(TEMPLATE.read_text(encoding="utf-8"))
    placed = {
        suite for kind, rest in _DIRECTIVE.findall(template.template) if kind in _OF_SUITES for suite in rest.split()
    }

    def expand(directive: re.Match[str]) -> str:
        kind, names = directive[1], directive[2].split()
        if kind == "plot":
            plot, link = PLOTS[names[0]], results_link.with_name(f"{names[0]}.svg")
            return f"![{plot.description}]({link.as_posix()})" if plot.results(run) else ""
        if kind == "other_suites":
            others = [suite for suite in suites_of(run) if suite not in placed]
            return blocks(*(blocks(f"## `{suite}`", *(t(run, suite) for t in _GENERAL)) for suite in others))
        if kind == "eager":
            return blocks(_EAGER_LEAD, text) if (text := tables.eager(run, *names)) else ""
        if kind in _OF_SUITES:
            return _OF_SUITES[kind](run, *names) or f"This run has no figures for {codes(names)}."
        return {"summary": tables.summary, "losses": tables.losses, "not_run": _not_run, "absent_peers": _absent_peers}[
            kind
        ](run)

    text = _DIRECTIVE.sub(expand, template.substitute(_facts(run), results=results_link.as_posix()))
    return re.sub(r"\n{3,}", "\n\n", text)


def _facts(run: Run) -> dict[str, str]:
    versions = {name: version for name, version in run.environment["versions"].items() if version}
    if (cudnn := versions.get("cudnn", 0)) >= 90000:
        versions["cudnn"] = f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}"
    return {
        "card": run.environment["card"],
        "date": run.environment["date"].partition("T")[0],
        "versions": ", ".join(f"{_PRODUCTS.get(name, name)} {version}" for name, version in versions.items()),
        "command": run.command,
        "read": f"{run.ceilings.read_gb_per_s:,.0f}",
        "matmul": f"{run.ceilings.matmul_tflop_per_s:,.0f}",
        "empty": f"{run.ceilings.empty_graph_us:.1f}",
        "tie": f"{tables.TIE:.0%}",
        "untimed": "a whole model's inference" if _has_eager_times(run) else "a whole model",
    }


def _has_eager_times(run: Run) -> bool:
    """A run without any may predate them, and its page speaks of the benchmark as it then was."""
    return any(result.measure is Measure.EAGER for result in run.results)


def _absent_peers(run: Run) -> str:
    """The peers that the run's cases have today, and that the run had for none of them."""
    cases = [all_cases()[result.case.name] for result in run.results if result.case.name in all_cases()]
    entries = (entry for result in run.results for entry in result.entries)
    present = {family(entry.name) for entry in entries if entry.is_peer and entry.status is not Status.MISSING}
    absent = sorted({peer for case in cases for peer in case.peers} - present)
    text = (
        f"**This run lacked these peers: {codes(absent)}.** No ratio on this page is against them, so where one of "
        "them is the fastest, the ratio here overstates Rapt's lead. The [README](../README.md#speed) has the figures "
        "against FlashAttention-3, FlashAttention-4 and FlashMLA."
    )
    return paragraph(text) if absent else ""


def _not_run(run: Run) -> str:
    done, absent = {result.case.name for result in run.results}, defaultdict(list)
    for case in all_cases().values():
        if case.name not in done and (case.measures != (Measure.EAGER,) or _has_eager_times(run)):
            absent[case.suite].append(case.name)
    names = [name for suite, cases in absent.items() for name in (cases if suite in suites_of(run) else [suite])]
    stopped = "" if run.is_complete else "The run stopped early. "
    return paragraph(stopped + (f"The run lacks these suites and cases: {codes(names)}." if names else ""))
