"""Draws each worker's load. matplotlib is optional."""

import io
import statistics
import textwrap
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from rapt.cli.output import CommandError, write_file
from rapt.kernels.passes.host_planner import Item

MOST_BOXES_A_BAR = 200
# By (is_stream, is_split); the colours stay distinct for colour-blind readers.
STYLES = {
    (False, False): ("bound by arithmetic", "#0072b2"),
    (False, True): ("bound by arithmetic, split keys", "#56b4e9"),
    (True, False): ("bound by memory", "#d55e00"),
    (True, True): ("bound by memory, split keys", "#e69f00"),
}


def check_plot_file(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise CommandError("--plot needs matplotlib: pip install 'rapt-attention[plot]'") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise CommandError(f"--plot is {path}; it must end in a picture format such as .png, .svg or .pdf")


def _segments(items: list[Item]) -> list[tuple[tuple[bool, bool], int]]:
    """Each box's style and height. Items too thin to tell apart are joined, or a large batch would take gigabytes."""
    style_of = attrgetter("is_stream", "is_split")
    if len(items) <= MOST_BOXES_A_BAR:
        return [(style_of(item), item.cost) for item in items]
    return [(style, sum(item.cost for item in alike)) for style, alike in groupby(items, style_of)]


def draw_loads(workers: list[list[Item]], title: str, path: Path) -> None:
    """One bar a worker, with its items stacked in the order in which it runs them."""
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure

    boxes: dict[tuple[bool, bool], list[list[tuple[float, int]]]] = {}
    loads = []
    for worker, items in enumerate(workers):
        left, right, bottom = worker - 0.45, worker + 0.45, 0
        for style, cost in _segments(items):
            top = bottom + cost
            corners = [(left, bottom), (right, bottom), (right, top), (left, top)]
            boxes.setdefault(style, []).append(corners)
            bottom = top
        loads.append(bottom)

    figure = Figure(figsize=(12, 5), layout="constrained")
    axes = figure.subplots()
    for style in sorted(boxes):
        label, color = STYLES[style]
        axes.add_collection(
            PolyCollection(boxes[style], facecolor=color, edgecolor="white", linewidth=0.3, label=label)
        )
    axes.axhline(statistics.fmean(loads), color="black", linestyle="--", linewidth=1, label="mean")
    axes.set(xlim=(-1, len(workers)), ylim=(0, 1.05 * max(*loads, 1)), xlabel="worker", ylabel="planned cost")
    axes.set_title("\n".join(textwrap.fill(line, 130) for line in title.splitlines()), fontsize="medium")
    figure.legend(loc="outside lower center", ncols=len(boxes) + 1, frameon=False)
    picture = io.BytesIO()
    try:
        figure.savefig(picture, format=path.suffix[1:].lower(), dpi=150)
    except (OSError, RuntimeError) as error:  # a format that needs another program, as .pgf needs LaTeX
        raise CommandError(f"cannot write {path}: {error}") from error
    write_file(path, picture.getvalue())
