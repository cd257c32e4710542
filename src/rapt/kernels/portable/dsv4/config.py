"""The tile of the kernel that translates the indexer's picks. The others in this folder need no config."""

from torch import Tensor

from rapt.dispatch.impl import Impl
from rapt.kernels.portable.architectures import COMPILES
from rapt.problem.arithmetic import ceil_div, next_power_of_2
from rapt.problem.dsv4.records import ListJoin, Translate

# About as many programs as an H100 holds at once. With 512, calls of 48 to 128 tokens lose a tenth to 64-slot tiles.
TRANSLATE_PROGRAMS = 2048
SMALL_TILE, LARGEST_TILE = 64, 1024


def translate_tile(tokens: int, topk: int) -> int:
    """The picks that one program translates. A token's are split only as far as it takes to fill the GPU."""
    tiles = min(ceil_div(topk, SMALL_TILE), ceil_div(TRANSLATE_PROGRAMS, max(tokens, 1)))
    return min(LARGEST_TILE, next_power_of_2(ceil_div(topk, max(tiles, 1))))


def _launch(call: Translate, tile: int, *_: object) -> None:
    from rapt.kernels.portable.dsv4.translate import translate

    translate(call, tile)


TRANSLATE = Impl(
    "portable.csa_translate_pack", _launch, rules=COMPILES, configure=lambda call, _: translate_tile(*call.picks.shape)
)


def _launch_join(call: ListJoin, config: None, scratch: None, results: tuple[Tensor, Tensor]) -> None:
    from rapt.kernels.portable.dsv4.join import join_lists

    join_lists(call, *results)


JOIN_LISTS = Impl("portable.join_lists", _launch_join, rules=COMPILES)
