"""Whole-K prefetch on Hopper: a kernel of 64-row tiles that starts quickly, for small calls and short sequences."""

from typing import NamedTuple

from rapt.pipelines import hopper, tiled
from rapt.pipelines.pipeline import Pipeline, Rule, Tiles
from rapt.pipelines.rules import NO_BIAS, NOT_DECODE, tma_kernel_rules
from rapt.problem.hardware import Hardware
from rapt.problem.places import whole_k_grid
from rapt.problem.spec import Addressing, Operands, Problem
from rapt.problem.tiling import WHOLE_K_ROWS, Tiling, ceil_div, most_tiles, whole_width

_MOST_ON_AN_AXIS = 65_535  # of a grid's second and third
# Where `hopper.forward` draws level on an H100, in keys at head dim 128: of each tile, however many there are; and of
# all a processor's tiles. With lengths on the device, it has a planner and a merge to pay for.
_LEVEL_KEYS_OF_A_TILE = 128
_LEVEL_KEYS, _LEVEL_KEYS_WITH_LENGTHS = 1_500, 12_000


class Tile(NamedTuple):
    lookahead: int  # blocks of keys that are on their way while one is multiplied


class Tuning(NamedTuple):
    lookahead: int
    crowded: bool  # tiles wait for room on an SM, so each takes less of it


class Config(NamedTuple):
    tiling: Tiling
    tuning: Tuning
    general: Tiling  # `hopper.forward`'s, which may take a smaller call in the same workspace


_TILES = [Tile(2), Tile(1), Tile(0)]
_SHORT = Tiling(WHOLE_K_ROWS, 0, 0)


def _evened(problem: Problem) -> Problem:
    """The dense call of the same size. Of a packed call's lengths, the host knows only the mean."""
    batch = max(problem.batch, 1)
    return problem._replace(
        addressing=Addressing.DENSE,
        q_rows=ceil_div(problem.tokens, batch),
        kv_rows=ceil_div(problem.kv_rows * problem.kv_entries, batch),
    )


def _all_tiles_run_at_once(even: Problem, hardware: Hardware) -> bool:
    resident = 2 if whole_width(even) <= 128 else 1
    return most_tiles(even, _SHORT) <= resident * hardware.processors


def _is_crowded(problem: Problem, hardware: Hardware) -> bool:
    """Not if the tiles are few and long, since the call then lasts as long as one of them."""
    even = _evened(problem)
    is_long = tiled.keys_of_a_tile(even, _SHORT) >= 2 * most_tiles(even, _SHORT)
    return not _all_tiles_run_at_once(even, hardware) and not is_long


def _configure_tile(problem: Problem, hardware: Hardware, tile: Tile) -> Config:
    """Long blocks are quicker for one program. Short ones make room for others, whose work hides its start-up."""
    width, is_alone = whole_width(problem), most_tiles(problem, _SHORT) <= hardware.processors
    if _is_crowded(problem, hardware):
        keys, tuning = 64 if width == 64 else 32, Tuning(min(tile.lookahead, 1), crowded=True)
    else:
        keys, tuning = 128 if width == 64 or (width == 128 and is_alone) else 64, Tuning(tile.lookahead, crowded=False)
    tiling = Tiling(WHOLE_K_ROWS, keys, hardware.processors, chained=True)
    return Config(tiling, tuning, hopper.configure(problem, hardware).tiling)


def _launch(problem: Problem, config: Config, scratch: None, operands: Operands) -> None:
    from rapt.kernels.hopper.whole_k import kernel

    kernel.launch(problem, config.tiling, *config.tuning, operands)


def _fits_a_grid(problem: Problem, hardware: Hardware) -> bool:
    return max(whole_k_grid(problem)[1:]) <= _MOST_ON_AN_AXIS


def _mean_keys(even: Problem) -> int:
    """That a tile would read without a window, scaled to head dim 128."""
    hidden = min(even.q_rows, even.kv_rows) // 2 if even.band.right == 0 else 0
    return (even.kv_rows - hidden) * whole_width(even) // 128


def _is_light(problem: Problem, hardware: Hardware) -> bool:
    even = _evened(problem)
    if _all_tiles_run_at_once(even, hardware) or _mean_keys(even) <= _LEVEL_KEYS_OF_A_TILE:
        return True
    level = _LEVEL_KEYS_WITH_LENGTHS if problem.has_device_lengths else _LEVEL_KEYS
    return most_tiles(even, _SHORT) * _mean_keys(even) <= level * hardware.processors


def _neediest(problem: Problem) -> Problem:
    """The one request that would gain most from split keys, among those that are likely in this storage."""
    if problem.addressing is Addressing.DENSE:
        return problem._replace(batch=1) if problem.has_device_lengths else problem
    # One token on all the keys that the other queries do not need for themselves.
    keys = problem.kv_rows if problem.padded_kv else max(problem.kv_rows - problem.q_rows, 0)
    return problem._replace(batch=1, q_rows=1, kv_rows=keys)


def _splitting_never_pays(problem: Problem, hardware: Hardware) -> bool:
    tiling = Tiling(hopper.ROWS, 0, hardware.processors)
    return not any(tiled.splitting_pays(case, tiling) for case in (_evened(problem), _neediest(problem)))


RULES = (
    *tma_kernel_rules(widest=256),
    NO_BIAS,
    Rule(lambda problem, _: not problem.page_size, "takes no paged cache"),
    Rule(_fits_a_grid, f"takes at most {_MOST_ON_AN_AXIS} batch entries, and as many tiles a head in each"),
)
PREFERENCES = (
    NOT_DECODE,
    Rule(_is_light, "is for small calls and short sequences, where a quick start outweighs taller tiles"),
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
