"""What the pipelines take, in the words of `rapt pipelines` and of the docs."""

import re
from collections.abc import Iterable
from itertools import product

from rapt.problem.hardware import Hardware
from rapt.tuning.families import EVERYTHING, FAMILIES, PLAIN
from rapt.tuning.variants import Point, problems, variants

SUPPORT_HEADER = ("pipeline", "runs on", "dtypes", "head dims", "calls", "features")
CONDITIONS_HEADER = ("hopper pipelines", "conditions")


def support_rows(machines: Iterable[Hardware]) -> list[tuple[str, ...]]:
    """A row for each pipeline and each set of machines on which it takes the same."""
    machines, rows = list(machines), []
    for family in FAMILIES:
        asked = [point for point, _ in problems(family)]
        for impl in family.impls:
            alike: dict[tuple[str, ...], list[str]] = {}
            for hardware in machines:
                if taken := [variant.point for variant in variants([hardware], impl.name)]:
                    alike.setdefault(_summary(taken, asked), []).append(hardware.arch)
            rows += [(impl.name, _listed(names, machines), *summary) for summary, names in alike.items()]
    return rows


def _listed(names: list[str], machines: list[Hardware]) -> str:
    gpus = [hardware.arch for hardware in machines if hardware.is_gpu]
    return "all GPU targets" if names == gpus and len(gpus) > 1 else ", ".join(names)


def _summary(taken: list[Point], asked: list[Point]) -> tuple[str, ...]:
    dtypes, dims, calls, features = (dict.fromkeys(axis) for axis in zip(*taken, strict=True))
    wanted = (point.feature for point in asked if point.call in calls)
    lacking = dict.fromkeys(feature for feature in wanted if feature not in (*features, PLAIN, EVERYTHING))
    # Those that it takes in other dtypes, or with some feature, and not in a plain call.
    plain = {(point.dtype, point.dims) for point in taken if point.feature == PLAIN}
    gaps = "".join(f"; not {own} in {dtype}" for dtype, own in product(dtypes, dims) if (dtype, own) not in plain)
    kinds = f"all but {', '.join(lacking)}" if lacking else "all"
    if not plain:
        gaps, kinds = "", f"only with {' or '.join(features)}"
    return (
        ", ".join(dtypes),
        ("any" if all(point.dims in dims for point in asked) else ", ".join(dims)) + gaps,
        "all" if all(point.call in calls for point in asked) else ", ".join(calls),
        kinds,
    )


def hopper_conditions() -> list[tuple[str, str]]:
    """The reason of each Hopper rule once, beside the pipelines that have it."""
    impls = [impl for family in FAMILIES for impl in family.impls if impl.backend == "hopper"]
    owners: dict[str, list[str]] = {}
    for impl in impls:
        for rule in impl.rules:
            reason = re.sub(r", (not \{|which is not).*", "", rule.reason)  # that part is about a refused call
            owners.setdefault(reason, []).append(impl.name.removeprefix("hopper."))
    rows: dict[str, list[str]] = {}
    for reason, names in sorted(owners.items(), key=lambda item: -len(item[1])):
        rows.setdefault("all" if len(names) == len(impls) else ", ".join(names), []).append(reason)
    return [(names, " ".join(f"{r[0].upper()}{r[1:]}." for r in reasons)) for names, reasons in rows.items()]
