"""Whole-K prefetch on Hopper: a kernel of 64-row tiles that starts quickly, for calls too small to fill the GPU."""

from typing import NamedTuple

from rapt.pipelines import hopper, portable_whole_k, tiled
from rapt.pipelines.pipeline import Pipeline, Rule, Tiles
from rapt.problem.hardware import Hardware
from rapt.problem.spec import Addressing, Operands, Problem
from rapt.problem.tiling import Tiling, most_tiles, tiles_per_head, whole_width

_MOST_ON_AN_AXIS = 65_535  # of a grid's second and third


class Tile(NamedTuple):
    keys: int
    lookahead: int  # blocks of keys that are on their way while one is multiplied


class Config(NamedTuple):
    tiling: Tiling
    tuning: tuple[int, ...]


# By padded head dim.
_TILES = {64: Tile(128, 2), 128: Tile(64, 2), 256: Tile(64, 2)}


def _choices(problem: Problem, hardware: Hardware) -> list[Tile]:
    default = _TILES[whole_width(problem)]
    other = [default._replace(keys=192 - default.keys)] if whole_width(problem) <= 128 else []
    return [default, *(default._replace(lookahead=fewer) for fewer in range(default.lookahead)), *other]


def _configure_tile(problem: Problem, hardware: Hardware, tile: Tile) -> Config:
    tile = Tile(*hopper.EXPERIMENT.get("lean", tile))
    return Config(
        Tiling(portable_whole_k.ROWS, tile.keys, hardware.processors, chained=hopper.EXPERIMENT.get("chained", True)),
        (tile.lookahead, hopper.EXPERIMENT.get("warm", 1), hopper.EXPERIMENT.get("regs")),
    )


def _launch(problem: Problem, config: Config, scratch: None, operands: Operands) -> None:
    from rapt.kernels.hopper import whole_k

    whole_k.launch(problem, *config, operands)


def _fits_a_grid(problem: Problem, hardware: Hardware) -> bool:
    return max(problem.batch, tiles_per_head(problem, Tiling(portable_whole_k.ROWS, 0, 0))) <= _MOST_ON_AN_AXIS


def _all_tiles_run_at_once(problem: Problem, hardware: Hardware) -> bool:
    resident = 2 if whole_width(problem) <= 128 else 1
    return most_tiles(problem, Tiling(portable_whole_k.ROWS, 0, 0)) <= resident * hardware.processors


RULES = (
    *hopper.SHARED_RULES,
    hopper.dims_up_to(256),
    hopper.NO_BIAS,
    Rule(
        lambda problem, _: problem.addressing is Addressing.DENSE and not (problem.ragged_q or problem.ragged_kv),
        "takes only dense calls without lengths; the planner fills the GPU for the others",
    ),
    Rule(_fits_a_grid, f"takes at most {_MOST_ON_AN_AXIS} requests, and as many tiles a head"),
)
PREFERENCES = (
    portable_whole_k.NOT_DECODE,
    Rule(_all_tiles_run_at_once, "is for calls so small that all their 64-row tiles run at once"),
    Rule(
        lambda problem, hardware: not tiled.splitting_pays(problem, Tiling(128, 0, hardware.processors)),
        "cannot split keys, and these are so many that it pays",
    ),
)

FORWARD = Pipeline(
    "hopper.whole_k",
    RULES,
    lambda problem, hardware: _configure_tile(problem, hardware, _choices(problem, hardware)[0]),
    lambda *_: None,
    lambda *_: None,
    _launch,
    PREFERENCES,
    Tiles(_choices, _configure_tile),
)
