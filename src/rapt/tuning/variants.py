"""Every variant of every pipeline: the product of a family's axes, less what the rules refuse."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch

from rapt.dispatch.example_inputs import run
from rapt.dispatch.impl import Impl
from rapt.problem.hardware import Hardware
from rapt.tuning.families import FAMILIES, Family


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


def problems(family: Family) -> Iterator[tuple[Point, Any]]:
    for dtype, (dim, v_dim), call, feature in product(family.dtypes, family.dims, family.calls, family.features):
        if call in feature.calls and feature.fields.get("dim", dim) == dim:
            fields = {**family.dtypes[dtype], "dim": dim, "v_dim": v_dim, **family.calls[call], **feature.fields}
            dims = str(dim) if dim == v_dim else f"{dim}/{v_dim}"
            yield Point(dtype, dims, call, feature.name), family.base._replace(**fields)


def variants(machines: Iterable[Hardware], name: str | None = None, every_tile: bool = False) -> Iterator[Variant]:
    """Of all pipelines, or of the one with this name."""
    machines = list(machines)
    for family in FAMILIES:
        pipelines = [impl for impl in family.impls if name in (None, impl.name)]
        for hardware, impl, (point, problem) in product(machines, pipelines, problems(family) if pipelines else ()):
            if impl.takes(problem, hardware):
                others = impl.tiles.choices(problem, hardware)[1:] if every_tile and impl.tiles else []
                yield from (Variant(hardware, family, impl, point, problem, tile) for tile in (None, *others))
