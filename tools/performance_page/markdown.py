"""Cells, tables and paragraphs as Markdown."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from functools import partial

from rapt.bench.cases import Measure
from rapt.bench.results import Entry, Result, Status
from rapt.bench.runner import DEFAULT_ENTRY
from rapt.cli.output import microseconds

Row = dict[str, str]
_TEXT_COLUMNS = (
    *("Work", "Suite", "Case", "Worst case", "Mode", "Model", "Cache", "Shape", "Measure"),
    *("Pipeline", "Best peer", "Contender", "Run"),
)

paragraph = partial(textwrap.fill, width=120, break_long_words=False, break_on_hyphens=False)


def table(rows: Sequence[Row]) -> str:
    """Leaves out the columns that are empty."""
    header = [name for name in dict.fromkeys(name for row in rows for name in row) if any(r.get(name) for r in rows)]
    rules = ["---" if name in _TEXT_COLUMNS else "---:" for name in header]
    lines = [header, rules, *([row.get(name, "") for name in header] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if rows else ""


def bullets(items: Iterable[str]) -> str:
    return "\n".join(paragraph(item, initial_indent="- ", subsequent_indent="  ") for item in items)


def blocks(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def codes(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def case_name(result: Result, entry: Entry, *, with_suite: bool) -> str:
    mode = entry.name.removeprefix(DEFAULT_ENTRY).strip()
    name = f"`{result.case.name if with_suite else result.case.label}`"
    return f"{name}, {mode}" if mode and not result.case.suite.startswith(mode) else name


def shape_parts(result: Result) -> list[str]:
    return re.split(r", (?!\d+])", result.case.shape.describe())  # but not within [rows, columns]


def cost(result: Result, entry: Entry | None) -> str:
    """Microseconds or mebibytes, or why there is no figure that counts."""
    if entry is None:
        return ""
    if entry.status is not Status.OK:
        return entry.status
    return (
        f"{(entry.peak_bytes or 0) / 2**20:,.0f}" if result.measure is Measure.MEMORY else microseconds(entry.time_us)
    )


def factor(value: float | None) -> str:
    return f"{value:.2f}" if value else ""


def quotient(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None
