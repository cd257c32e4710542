"""Whole-K prefetch on Hopper: a kernel of 64-row tiles that starts quickly, for calls too small to fill the GPU."""

from typing import NamedTuple

from rapt.pipelines import hopper, tiled
from rapt.pipelines.pipeline import Pipeline, Rule, Tiles
from rapt.pipelines.rules import NO_BIAS, NOT_DECODE, tma_kernel_rules
from rapt.problem.hardware import Hardware
from rapt.problem.places import whole_k_grid
from rapt.problem.spec import Operands, Problem
from rapt.problem.tiling import WHOLE_K_ROWS, Tiling, most_tiles, whole_width

_MOST_ON_AN_AXIS = 65_535  # of a grid's second and third


class Tile(NamedTuple):
    lookahead: int  # blocks of keys that are on their way while one is multiplied


class Config(NamedTuple):
    tiling: Tiling
    tuning: int  # the lookahead
    general: Tiling  # `hopper.forward`'s, which takes the smaller batches that split their keys


_TILES = [Tile(2), Tile(1), Tile(0)]
_SHORT = Tiling(WHOLE_K_ROWS, 0, 0)


def _configure_tile(problem: Problem, hardware: Hardware, tile: Tile) -> Config:
    """Long blocks are quicker. At head dim 128, only short ones leave an SM room for a second program."""
    width, is_alone = whole_width(problem), most_tiles(problem, _SHORT) <= hardware.processors
    keys = 128 if width == 64 or (width == 128 and is_alone) else 64
    tiling = Tiling(WHOLE_K_ROWS, keys, hardware.processors, chained=True)
    return Config(tiling, tile.lookahead, hopper.configure(problem, hardware).tiling)


def _launch(problem: Problem, config: Config, scratch: None, operands: Operands) -> None:
    from rapt.kernels.hopper.whole_k import kernel

    kernel.launch(problem, config.tiling, config.tuning, operands)


def _fits_a_grid(problem: Problem, hardware: Hardware) -> bool:
    return max(whole_k_grid(problem)[1:]) <= _MOST_ON_AN_AXIS


def _all_tiles_run_at_once(problem: Problem, hardware: Hardware) -> bool:
    resident = 2 if whole_width(problem) <= 128 else 1
    return most_tiles(problem, _SHORT) <= resident * hardware.processors


def _splitting_never_pays(problem: Problem, hardware: Hardware) -> bool:
    """Lengths are not known here, and one request may have all the keys."""
    worst = problem._replace(batch=1) if problem.has_device_lengths else problem
    return not tiled.splitting_pays(worst, Tiling(hopper.ROWS, 0, hardware.processors))


RULES = (
    *tma_kernel_rules(widest=256),
    NO_BIAS,
    Rule(lambda problem, _: not problem.page_size, "takes no paged cache"),
    Rule(_fits_a_grid, f"takes at most {_MOST_ON_AN_AXIS} requests, and as many tiles a head"),
)
PREFERENCES = (
    NOT_DECODE,
    Rule(_all_tiles_run_at_once, "is for calls so small that all their 64-row tiles run at once"),
    Rule(_splitting_never_pays, "cannot split keys, and these are so many that it pays"),
)

FORWARD = Pipeline(
    "hopper.whole_k",
    RULES,
    lambda problem, hardware: _configure_tile(problem, hardware, _TILES[0]),
    lambda problem, config, workspace: tiled.take_spare(problem, config.general, workspace),
    lambda *_: None,
    _launch,
    PREFERENCES,
    Tiles(lambda *_: _TILES, _configure_tile),
)
