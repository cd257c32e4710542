"""The pipelines of the DeepSeek-V4 kernels: a portable kernel and a PyTorch routine for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rapt.problem.arithmetic import ceil_div, next_power_of_2
from rapt.problem.dsv4.records import Compress, Listing, NormRope, StateUpdate, Translate, WindowWrite
from rapt.reference.dsv4.compress import compress
from rapt.reference.dsv4.lists import build_lists
from rapt.reference.dsv4.rings import update_states, write_window
from rapt.reference.dsv4.rotary import norm_rope
from rapt.reference.dsv4.translate import translate

# About as many programs as an H100 holds at once. With 512, calls of 48 to 128 tokens lose a tenth to 64-slot tiles.
TRANSLATE_PROGRAMS = 2048
SMALL_TILE, LARGEST_TILE = 64, 1024


class KernelPipeline(NamedTuple):
    name: str
    launch: Callable[[Any], None]


Pipelines = tuple[KernelPipeline, ...]


def translate_tile(tokens: int, topk: int) -> int:
    """The picks that one program translates. A token's are split only as far as it takes to fill the GPU."""
    tiles = min(ceil_div(topk, SMALL_TILE), ceil_div(TRANSLATE_PROGRAMS, tokens))
    return min(LARGEST_TILE, next_power_of_2(ceil_div(topk, tiles)))


def _portable_translate(call: Translate) -> None:
    from rapt.kernels.portable.dsv4.translate import translate

    translate(call, translate_tile(*call.picks.shape))


def _portable_write_window(call: WindowWrite) -> None:
    from rapt.kernels.portable.dsv4.rings import write_window

    write_window(call)


def _portable_update_states(call: StateUpdate) -> None:
    from rapt.kernels.portable.dsv4.rings import update_states

    update_states(call)


def _portable_build_lists(call: Listing) -> None:
    from rapt.kernels.portable.dsv4.lists import build_lists

    build_lists(call)


def _portable_norm_rope(call: NormRope) -> None:
    from rapt.kernels.portable.dsv4.rotary import norm_rope

    norm_rope(call)


def _portable_compress(call: Compress) -> None:
    from rapt.kernels.portable.dsv4.compress import compress

    compress(call)


def _both(name: str, portable: Callable[[Any], None], reference: Callable[[Any], None]) -> Pipelines:
    return KernelPipeline(f"portable.{name}", portable), KernelPipeline(f"torch.{name}", reference)


TRANSLATE = _both("csa_translate_pack", _portable_translate, translate)
WRITE_WINDOW = _both("swa_write", _portable_write_window, write_window)
UPDATE_STATES = _both("update_compressor_states", _portable_update_states, update_states)
BUILD_LISTS = _both("build_lists", _portable_build_lists, build_lists)
NORM_ROPE = _both("norm_rope", _portable_norm_rope, norm_rope)
COMPRESS = _both("compress", _portable_compress, compress)
