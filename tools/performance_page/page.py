"""Fills in the two templates, in which a line `@name argument ...` stands for a table, a plot or a paragraph."""

import re
from functools import partial
from pathlib import Path

from rapt.bench.results import Run
from rapt.bench.suites import all_cases
from tools.performance_page import overview, tables, vllm
from tools.performance_page.markdown import blocks, bullets, codes, paragraph
from tools.performance_page.plots import PLOTS
from tools.performance_page.runs import Runs, grouped, peers_present

DOCS = Path(__file__).parents[2] / "docs"
PAGE, APPENDIX = "performance.md", "performance/appendix.md"
# The pages say so if a run is older than this. Move it when a change to the kernels could move the figures.
KERNELS_CHANGED = "2027-01-02T09:46:00+00:00"

_DIRECTIVE = re.compile(r"^@(\w+)(.*)$", re.MULTILINE)
_GENERAL = tables.times, tables.eager, tables.planning, tables.sustained  # between them, they show every measure
_OF_SUITES = {table.__name__: table for table in (*_GENERAL, tables.whole_k, tables.invariance)}
_PRODUCTS = {name.lower(): name for name in ("Rapt", "Python", "CUDA", "HIP", "cuDNN", "Triton", "FlashInfer", "vLLM")}


def render(runs: Runs) -> dict[str, str]:
    """Each page's path in the docs, and its text."""
    return {path: _fill(runs, Path(path)) for path in (PAGE, APPENDIX)}


def _fill(runs: Runs, path: Path) -> str:
    template = Path(__file__).with_name(path.name).read_text(encoding="utf-8")
    placed = {suite for kind, rest in _DIRECTIVE.findall(template) if kind in _OF_SUITES for suite in rest.split()}
    sections = _OF_SUITES | {
        "work": overview.work,
        "eight_bit": overview.eight_bit,
        "vllm_ratios": lambda runs: runs.engine and vllm.ratios(runs.engine),
        "vllm_times": lambda runs: runs.engine and vllm.times(runs.engine),
    }
    others = {
        "plot": partial(_plot, folder="performance/" if str(path) == PAGE else ""),
        "other_suites": partial(_other_suites, placed=placed),
        "origin": _origin,
        "caveats": _caveats,
        "runs": _runs,
        "not_run": _not_run,
        "summary": tables.summary,
        "losses": tables.losses,
        "worst_losses": overview.worst_losses,
    }

    def expand(directive: re.Match[str]) -> str:
        kind, arguments = directive[1], directive[2].split()
        if kind in sections:
            return sections[kind](runs, *arguments) or "Not measured yet."
        return others[kind](runs, *arguments)

    return re.sub(r"\n{3,}", "\n\n", _DIRECTIVE.sub(expand, template))


def _plot(runs: Runs, name: str, *, folder: str) -> str:
    return f"![{PLOTS[name].description}]({folder}{name}.svg)" if PLOTS[name].results(runs) else ""


def _other_suites(runs: Runs, *, placed: set[str]) -> str:
    suites = dict.fromkeys(result.case.suite for result in runs.results() if result.case.suite not in placed)
    return blocks(*(blocks(f"## `{suite}`", *(table(runs, suite) for table in _GENERAL)) for suite in suites))


def _day(run: Run) -> str:
    return run.environment["date"].partition("T")[0]


def _origin(runs: Runs) -> str:
    newest, *older = runs.by_name.values()
    which = f"{len(older) + 1} runs" if older else "one run"
    return paragraph(
        f"The figures are from [{which}]({APPENDIX}#runs) of [`rapt bench`](command-line.md#rapt-bench) on an "
        f"{newest.environment['card']}{', the last' if older else ','} on {_day(newest)}. The [appendix]({APPENDIX}) "
        "has every case and the ablations."
    )


def _caveats(runs: Runs) -> str:
    dates = [run.environment["date"] for run in runs.by_name.values()] + ([runs.engine.date] if runs.engine else [])
    old, sentences = [date < KERNELS_CHANGED for date in dates], []
    if any(old):
        sentences.append(f"**{'All' if all(old) else 'Some'} of these figures predate today's kernels.**")
    if any(result.lacks_flash for result in runs.results()):
        sentences.append(
            "A ratio marked †, or a hollow dot, may overstate Rapt's lead: it was measured without FlashAttention-3, "
            "FlashAttention-4 and FlashMLA."
        )
    return paragraph(" ".join(sentences))


def _runs(runs: Runs) -> str:
    rule = (
        "Each row is from the newest run that has its case, unless Rapt did worse in an older one against a peer that "
        "the newer ones lacked. No ratio mixes two runs. A row of the main page leaves out the cases marked † if they "
        "would raise its mean."
    )
    described = (_describe(name, run) for name, run in runs.by_name.items())
    return blocks(paragraph(rule) if len(runs.by_name) > 1 else "", *described)


def _describe(name: str, run: Run) -> str:
    versions = {name: version for name, version in run.environment["versions"].items() if version}
    if (cudnn := versions.get("cudnn", 0)) >= 90000:
        versions["cudnn"] = f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}"
    cases = [all_cases().get(result.case.name, result.case) for result in run.results]
    absent = sorted({peer for case in cases for peer in case.peers} - peers_present(run.results))
    facts = (
        f"{run.environment['card']}, {_day(run)}" + ("" if run.is_complete else ". The run stopped early."),
        ", ".join(f"{_PRODUCTS.get(name, name)} {version}" for name, version in versions.items()),
        f"Ceilings: {run.ceilings.read_gb_per_s:,.0f} GB/s for reading, {run.ceilings.matmul_tflop_per_s:,.0f} TFLOP/s "
        f"for a matrix product, {run.ceilings.empty_graph_us:.1f} µs for an almost empty graph",
        f"It lacked these peers: {codes(absent)}" if absent else "",
        f"`{run.command}`",
    )
    return blocks(f"[{name}]({name}.json):", bullets(filter(None, facts)))


def _not_run(runs: Runs) -> str:
    done = grouped(runs.results(), lambda result: result.case.suite)
    names = [
        case.name if case.suite in done else case.suite
        for case in all_cases().values()
        if all(result.case.name != case.name for result in done.get(case.suite, ()))
    ]
    return paragraph(f"No run has these suites and cases: {codes(names)}.") if names else ""
