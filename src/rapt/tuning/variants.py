"""Every variant of every pipeline: the product of a family's axes, less what the rules refuse."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch

from rapt.dispatch.example_inputs import run
from rapt.dispatch.impl import Impl
from rapt.problem.hardware import Hardware
from rapt.tuning.families import EVERYTHING, FAMILIES, PLAIN, Family


class Point(NamedTuple):
    """A place on each of a family's axes."""

    dtype: str
    dims: str
    call: str
    feature: str


class Variant(NamedTuple):
    hardware: Hardware
    family: Family
    impl: Impl
    point: Point
    problem: Any
    tile: Any = None  # None for the default

    @property
    def name(self) -> str:
        tile = ["x".join(map(str, self.tile))] if self.tile else []
        return " ".join((self.hardware.arch, self.impl.name, *self.point, *tile))

    def launch(self, device: torch.device) -> Any:
        """Returns the operands."""
        operands = self.family.make_operands(self.problem, device)
        run(self.impl.select(self.problem, self.hardware, self.tile), operands)
        return operands


def _problems(family: Family) -> Iterator[tuple[Point, Any]]:
    for dtype, (dim, v_dim), call, feature in product(family.dtypes, family.dims, family.calls, family.features):
        if call in feature.calls:
            fields = {**family.dtypes[dtype], "dim": dim, "v_dim": v_dim, **family.calls[call], **feature.fields}
            dims = str(dim) if dim == v_dim else f"{dim}/{v_dim}"
            yield Point(dtype, dims, call, feature.name), family.base._replace(**fields)


def variants(machines: Iterable[Hardware], name: str | None = None, every_tile: bool = False) -> Iterator[Variant]:
    """Of all pipelines, or of the one with this name."""
    machines = list(machines)
    for family in FAMILIES:
        pipelines = [impl for impl in family.impls if name in (None, impl.name)]
        for hardware, impl, (point, problem) in product(machines, pipelines, _problems(family) if pipelines else ()):
            if impl.takes(problem, hardware):
                others = impl.tiles.choices(problem, hardware)[1:] if every_tile and impl.tiles else []
                yield from (Variant(hardware, family, impl, point, problem, tile) for tile in (None, *others))


SUPPORT_HEADER = ("pipeline", "runs on", "dtypes", "head dims", "calls", "features")


def support_rows(machines: Iterable[Hardware]) -> list[tuple[str, ...]]:
    """A row for each pipeline and each set of machines on which it takes the same."""
    machines, rows = list(machines), []
    for family in FAMILIES:
        asked = [point for point, _ in _problems(family)]
        for impl in family.impls:
            alike: dict[tuple[str, ...], list[str]] = {}
            for hardware in machines:
                if taken := [variant.point for variant in variants([hardware], impl.name)]:
                    alike.setdefault(_summary(taken, asked), []).append(hardware.arch)
            rows += [(impl.name, ", ".join(names), *summary) for summary, names in alike.items()]
    return rows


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
