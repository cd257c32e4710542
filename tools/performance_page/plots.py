"""The page's plots. matplotlib is imported only to draw them."""

import io
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from rapt.bench.cases import Measure
from rapt.bench.results import Result, Run
from rapt.bench.runner import DEFAULT_ENTRY
from rapt.bench.workload import family
from tools.performance_page.runs import counted_us, ratios, select, suites_of
from tools.performance_page.tables import TIE

# Distinct for colour-blind readers.
_RAPT, _BEHIND, _PEERS = "#0072b2", "#d55e00", ("#777777", "#b97a00", "#009e73", "#cc79a7", "#56b4e9")
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "rapt",  # so that the same figures give the same file
}


class Plot(NamedTuple):
    description: str
    results: Callable[[Run], list[Result]]  # with none, there is no plot
    draw: Callable[[Any, Run, list[Result]], None]


def _compared(run: Run) -> list[Result]:
    """DeepSeek-V4's baselines are so far behind that they would crowd all else together."""
    suites = [suite for suite in suites_of(run) if not suite.startswith("dsv4")]
    return [result for result in select(run, suites, Measure.DEVICE) if ratios([result])]


def _draw_ratios(figure: Any, run: Run, results: list[Result]) -> None:
    suites = list(dict.fromkeys(result.case.suite for result in results))
    figure.set_size_inches(8, 0.9 + 0.24 * len(suites))
    axes = figure.subplots()
    axes.axvspan(1 - TIE, 1 + TIE, color="#e5e5e5", linewidth=0, label="a tie")
    for place, suite in enumerate(suites):
        found = ratios([result for result in results if result.case.suite == suite])
        colours = [_BEHIND if ratio < 1 - TIE else _RAPT for ratio in found]
        axes.scatter(found, [place] * len(found), 18, colours, alpha=0.7, linewidths=0)
        mean = statistics.geometric_mean(found)
        axes.plot(mean, place, "k|", markersize=11, label=None if place else "geometric mean")
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    ticks = [tick for tick in (0.1, 0.2, 0.3, 0.5, 0.7, 0.85, 1, 1.2, 1.5, 2, 3, 5, 10) if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(suites)), suites)
    axes.set(ylim=(len(suites) - 0.5, -0.5), xlabel="Best peer's time over Rapt's, for each case")
    axes.grid(axis="y", color="#f0f0f0")
    axes.set_axisbelow(True)
    figure.legend(loc="outside upper right", ncols=2)


def _timed(suite: str) -> Callable[[Run], list[Result]]:
    return lambda run: [result for result in select(run, [suite], Measure.DEVICE) if counted_us(result, DEFAULT_ENTRY)]


def _draw_rates(figure: Any, run: Run, results: list[Result]) -> None:
    # A peer's best setting differs from case to case.
    times = [{family(e.name) if e.is_peer else e.name: e.counted_us for e in result.entries} for result in results]
    names = list(dict.fromkeys(name for case in times for name, us in case.items() if us))
    figure.set_size_inches(8, 3)
    axes, width = figure.subplots(), 0.8 / len(names)
    for number, name in enumerate(names):
        timed = {
            place: result.flops / us / 1e6 for place, result in enumerate(results) if (us := times[place].get(name))
        }
        places = [place + (number + 0.5) * width - 0.4 for place in timed]
        colour = _RAPT if name == DEFAULT_ENTRY else _PEERS[(number - 1) % len(_PEERS)]
        bars = axes.bar(places, list(timed.values()), width, color=colour, label=name)
        axes.bar_label(bars, fmt="%.0f", fontsize=7, padding=-10, color="white")  # clear of the ceiling's line
    axes.axhline(run.ceilings.matmul_tflop_per_s, color="black", linestyle="--", linewidth=1, label="matrix product")
    axes.set_xticks(range(len(results)), ["\n".join(result.case.label.rsplit("-", 1)) for result in results])
    axes.set_ylabel("TFLOP/s")
    figure.legend(loc="outside upper right", ncols=len(names) + 1)


PLOTS = {
    "ratios": Plot("Each attention case's ratio, by suite", _compared, _draw_ratios),
    "forward": Plot("TFLOP/s of the dense forward pass, for Rapt and its peers", _timed("dense"), _draw_rates),
    "backward": Plot("TFLOP/s of the backward pass, for Rapt and its peers", _timed("backward"), _draw_rates),
}


def draw_plots(run: Run) -> dict[str, bytes]:
    """Each plot's file name and contents."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    files = {}
    for name, plot in PLOTS.items():
        if results := plot.results(run):
            with rc_context(_STYLE):
                figure = Figure(layout="constrained")
                plot.draw(figure, run, results)
                figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
            files[f"{name}.svg"] = picture.getvalue()
    return files
