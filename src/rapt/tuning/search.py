"""The search for a forward pipeline's fastest tile."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rapt.bench.accuracy import SampledReference
from rapt.bench.cases import Shape
from rapt.bench.inputs import make_inputs
from rapt.bench.timing import time_calls
from rapt.dispatch.impl import Selection
from rapt.dispatch.self_check import root_cause
from rapt.dispatch.tables import Form, Key
from rapt.ops import registries
from rapt.problem.errors import UnsupportedError
from rapt.problem.hardware import Hardware, device_hardware
from rapt.problem.spec import Operands
from rapt.runtime.workspace import Workspace

# Two timings of one kernel differ by this much, so a smaller gain does not displace the default.
NOISE = 1.03


class Outcome(NamedTuple):
    time_us: float | None
    fault: str | None = None  # why it has no time
    is_wrong: bool = False


class Search(NamedTuple):
    shape: Shape
    key: Key
    outcomes: dict[Any, Outcome]  # by tile, the default first


def check_tunable(shape: Shape, hardware: Hardware, pipeline: str | None) -> None:
    """Raises ValueError for a shape that `search` cannot take. Allocates nothing."""
    for q_len, kv_len in zip(shape.q_lens, shape.kv_lens, strict=True):
        if min(q_len, kv_len) == 0 or (shape.causal and q_len > kv_len):
            raise ValueError(f"a request has {q_len} queries and {kv_len} keys; to be timed, each query must see a key")
    problem = make_inputs(shape, "meta").attention_call().problem
    chosen = registries.FORWARD.choose(problem, hardware, pipeline)
    if chosen.tiles is None:
        raise UnsupportedError(f"{chosen.name} has no tiles to tune; --pipeline can name another, such as portable")
    first, *others = (
        chosen.tiles.configure(problem, hardware, tile) for tile in chosen.tiles.choices(problem, hardware)
    )
    if others and all(config == first for config in others):
        raise UnsupportedError(
            f"{chosen.name} runs so many short sequences alike under every tile; tune on longer ones"
        )


def search(shape: Shape, device: torch.device, pipeline: str | None, on_tile: Callable[[int, int], None]) -> Search:
    """For a shape that passed `check_tunable`: checks each tile against fp64, and times those that are right."""
    hardware = device_hardware(device)
    inputs = make_inputs(shape, device)
    call, reference = inputs.attention_call(), SampledReference(inputs)
    problem, chosen = call.problem, registries.FORWARD.choose(call.problem, hardware, pipeline)
    assert chosen.tiles is not None
    tiles = chosen.tiles.choices(problem, hardware)
    out = inputs.q.new_empty(call.out_shape)
    outcomes, launches = {}, {}
    for number, tile in enumerate(tiles, start=1):
        on_tile(number, len(tiles))
        selection = chosen.select(problem, hardware, tile)
        out.fill_(torch.nan)
        try:
            launch = _launched(selection, call.operands(out, None))
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Triton's errors have no common base
            outcomes[tile] = Outcome(None, root_cause(error))
            continue
        fault = reference.check(out).fault if out.isfinite().all() else "some of the output is not finite"
        outcomes[tile] = Outcome(None, fault, is_wrong=fault is not None)
        if fault is None:
            launches[tile] = launch
    times = time_calls({str(tile): launch for tile, launch in launches.items()}) if launches else {}
    outcomes |= {tile: Outcome(times[str(tile)]) for tile in launches}
    return Search(shape, (chosen.name, Form.of(problem)), outcomes)


def _launched(selection: Selection, operands: Operands) -> Callable[[], None]:
    """Runs the call once, and returns what to time. A paged step is planned once for all layers: not timed."""
    buffer = torch.full((selection.workspace_bytes,), 0xFF, dtype=torch.uint8, device=operands.q.device)
    scratch = selection.carve(Workspace(buffer))

    def attend() -> None:
        selection.launch(scratch, operands)

    def plan_and_attend() -> None:
        selection.schedule(scratch, operands)
        attend()

    plan_and_attend()
    return plan_and_attend if operands.page_table is None else attend


def winners(searches: Sequence[Search]) -> dict[Key, Any]:
    """For each pipeline and form, the tile that is right on all its shapes and has the least geometric mean time."""
    best = {}
    for key in dict.fromkeys(found.key for found in searches):
        alike = [found.outcomes for found in searches if found.key == key]
        means = {}
        for rank, tile in enumerate(alike[0]):
            times = [time for outcomes in alike if (time := outcomes[tile].time_us) is not None]
            if len(times) == len(alike):
                means[tile] = statistics.geometric_mean(times) * (NOISE if rank else 1)
        if means:
            best[key] = min(means, key=means.__getitem__)
    return best


def lookahead_gain(found: Search) -> float | None:
    """The time of the default tile without lookahead, over its time with it."""
    default = next(iter(found.outcomes))
    if not getattr(default, "lookahead", 0) or default._replace(lookahead=0) not in found.outcomes:
        return None
    ahead, behind = (found.outcomes[tile].time_us for tile in (default, default._replace(lookahead=0)))
    return behind / ahead if ahead and behind else None
