"""The page's plots. matplotlib is imported only to draw them."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

from rapt.bench.cases import Measure
from rapt.bench.runner import DEFAULT_ENTRY
from rapt.bench.workload import family
from tools.performance_page.runs import TIE, Runs, Shown, counted_us, grouped, ratios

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
    results: Callable[[Runs], list[Shown]]  # with none, there is no plot
    draw: Callable[[Any, list[Shown]], None]


def _compared(runs: Runs) -> list[Shown]:
    """DeepSeek-V4's baselines are so far behind that they would crowd all else together."""
    timed = runs.results(lambda result: result.measure is Measure.DEVICE and not result.case.suite.startswith("dsv4"))
    return [result for result in timed if ratios([result])]


def _draw_ratios(figure: Any, results: list[Shown]) -> None:
    suites = grouped(results, lambda result: result.case.suite)
    figure.set_size_inches(8, 0.9 + 0.2 * len(suites))
    axes = figure.subplots()
    axes.axvspan(1 - TIE, 1 + TIE, color="#e5e5e5", linewidth=0, label="a tie")
    for lacks_flash, group in grouped(results, lambda result: result.lacks_flash).items():
        points = [(ratio, list(suites).index(result.case.suite)) for result in group for ratio in ratios([result])]
        colours = [_BEHIND if ratio < 1 - TIE else _RAPT for ratio, _ in points]
        fill, label = ("none", "timed without FlashAttention or FlashMLA") if lacks_flash else (colours, None)
        axes.scatter(*zip(*points, strict=True), 18, facecolors=fill, edgecolors=colours, alpha=0.7, label=label)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    ticks = [tick for tick in (0.1, 0.2, 0.3, 0.5, 0.7, 0.85, 1, 1.2, 1.5, 2, 3, 5, 10) if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(suites)), list(suites))
    axes.set(ylim=(len(suites) - 0.5, -0.5), xlabel="Best peer's time over Rapt's, for each case")
    axes.grid(axis="y", color="#f0f0f0")
    axes.set_axisbelow(True)
    figure.legend(loc="outside upper right", ncols=2)


def _timed(suite: str) -> Callable[[Runs], list[Shown]]:
    return lambda runs: [result for result in runs.select([suite], Measure.DEVICE) if counted_us(result, DEFAULT_ENTRY)]


def _draw_rates(figure: Any, results: list[Shown]) -> None:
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
        axes.bar_label(
            bars, fmt="%.0f", fontsize=7, padding=-16, color="white", rotation=90
        )  # clear of the ceiling's line
    ceiling = results[0].run.ceilings.matmul_tflop_per_s
    axes.axhline(ceiling, color="black", linestyle="--", linewidth=1, label="matrix product")
    axes.set_xticks(range(len(results)), ["\n".join(result.case.label.rsplit("-", 1)) for result in results])
    axes.set_ylabel("TFLOP/s")
    figure.legend(loc="outside upper right", ncols=len(names) + 1)


PLOTS = {
    "ratios": Plot("Each attention case's ratio, by suite", _compared, _draw_ratios),
    "forward": Plot("TFLOP/s of the dense forward pass, for Rapt and its peers", _timed("dense"), _draw_rates),
    "backward": Plot("TFLOP/s of the backward pass, for Rapt and its peers", _timed("backward"), _draw_rates),
}


def draw_plots(runs: Runs) -> dict[str, bytes]:
    """Each plot's path in the docs, and its contents."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    files = {}
    for name, plot in PLOTS.items():
        if results := plot.results(runs):
            with rc_context(_STYLE):
                figure = Figure(layout="constrained")
                plot.draw(figure, results)
                figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
            files[f"performance/{name}.svg"] = picture.getvalue()
    return files
