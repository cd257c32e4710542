"""Whole-K prefetch: the portable kernel with 64-row tiles, for calls too small to fill the GPU with 128-row ones.

An SM then holds one program, and no other hides its waits. So Q stays on chip, blocks of keys are as long as memory
allows, and all of the next block is in flight while this one is multiplied.
"""

from rapt.dispatch.impl import Rule, Tiles
from rapt.dispatch.rules import HALF_PRECISION, KEYS_ALIGNED, NOT_DECODE
from rapt.kernels.common.tiling import WHOLE_K_ROWS as ROWS
from rapt.kernels.common.tiling import Tiling, most_tiles
from rapt.kernels.passes import split_kv
from rapt.kernels.portable.architectures import architecture
from rapt.kernels.portable.forward import config as portable
from rapt.problem.features import Feature
from rapt.problem.hardware import Hardware
from rapt.problem.spec import Problem

# Head dim: the keys of a block, if they fit. A longer block's scores would leave no registers for the sums.
_KEYS = {64: 128, 128: 128, 256: 64}
_FEWEST_KEYS = 16


def _default_tile(problem: Problem, hardware: Hardware) -> portable.Tile:
    """Gives up the length of a block, and never the lookahead."""
    tile = portable.tile_of(problem, ROWS, _KEYS.get(problem.dim, _FEWEST_KEYS), architecture(hardware).lookahead)
    while tile.keys > _FEWEST_KEYS and not portable.fits(problem, hardware, tile):
        tile = tile._replace(keys=tile.keys // 2)
    return tile


def _takes_dims(problem: Problem, hardware: Hardware) -> bool:
    return problem.dim in _KEYS and problem.v_dim == problem.dim


def _underfilled(problem: Problem, hardware: Hardware) -> bool:
    """A 64-row tile takes well over half the time of a 128-row one, so it gains only if all run at once."""
    return hardware.is_gpu and most_tiles(problem, Tiling(ROWS, 0, hardware.processors)) <= hardware.processors


def _splitting_does_not_fill(problem: Problem, hardware: Hardware) -> bool:
    tall = Tiling(2 * ROWS, 0, hardware.processors)
    return problem.longest_query * problem.group <= ROWS or not split_kv.splitting_pays(problem, tall)


RULES = (
    *portable.RULES,
    HALF_PRECISION,
    Rule(
        _takes_dims, "takes head dims 64, 128 and 256, equal for keys and values, not {problem.dim} and {problem.v_dim}"
    ),
    KEYS_ALIGNED,
)

PREFERENCES = (
    Rule(lambda problem, _: not problem.page_size, "would give a server's small steps a kernel of their own"),
    NOT_DECODE,
    Rule(_underfilled, "is for calls that leave half of a GPU idle with 128-row tiles"),
    Rule(_splitting_does_not_fill, "gains nothing where the keys are so many that splitting them fills the GPU"),
    Rule(
        lambda problem, hardware: not _takes_dims(problem, hardware) or _default_tile(problem, hardware).keys >= 32,
        "has too little shared memory for blocks of 32 keys",
    ),
)

FORWARD = portable.FORWARD._replace(
    name="portable.whole_k",
    features=set(portable.FEATURES) - {Feature.FP8_CACHE, Feature.FP8_QUERIES, Feature.INVARIANT, Feature.QUANTIZE},
    rules=RULES,
    preferences=PREFERENCES,
    configure=lambda problem, hardware: portable.configure_tile(problem, hardware, _default_tile(problem, hardware)),
    tiles=Tiles(
        lambda problem, hardware: portable.tiles_around(problem, hardware, _default_tile(problem, hardware), [ROWS]),
        portable.configure_tile,
    ),
)
