"""A call's score function and masks, on a warpgroup's block of scores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.block_lists import CELL, HIDDEN, PARTIAL
from rapt.kernels.common.functions import Indices, early_steps, late_steps
from rapt.kernels.common.mask import diagonal
from rapt.kernels.common.params import FwdParams
from rapt.kernels.common.results import tile_rows
from rapt.kernels.gluon.ptx import keep_loop_rolled, pinned
from rapt.kernels.hopper.common.mask import key_origin
from rapt.kernels.hopper.common.mask_bits import add_bits
from rapt.kernels.hopper.common.scoring import Scoring
from rapt.kernels.hopper.common.softmax import Place
from rapt.kernels.hopper.forward.tile_scheduler import WARPGROUP_M


@gluon.jit
def _indices(args: FwdParams, place: Place, key: gl.tensor, LAYOUT: gl.constexpr, G: gl.constexpr) -> Indices:
    tile = place.tile
    in_tile = place.first_row + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, LAYOUT))
    rows = tile_rows(tile.row, in_tile, tile.head, tile.sequence, G)
    head = tile.head if G.GROUP == 1 else rows.head[:, None]
    return Indices(tile.request, head, rows.token[:, None], key, diagonal(0, tile.sequence, args.window))


@gluon.jit
def _columns(LAYOUT: gl.constexpr, G: gl.constexpr) -> gl.tensor:
    """Bits 1 and 2 of a column come from the lane, and the others are constants."""
    return gl.arange(0, G.BLOCK_N, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def start_score_mod(args: FwdParams, scoring: Scoring, place: Place, SCORES: gl.constexpr, G: gl.constexpr) -> gl.tuple:
    column = _columns(SCORES, G)
    return early_steps(
        scoring.score_mod, _indices(args, place, key_origin(place.keys, column) + (column & 6), SCORES, G)
    )


@gluon.jit
def finish_score_mod(scores: gl.tensor, scoring: Scoring, early: gl.tuple, G: gl.constexpr) -> gl.tensor:
    SCORES: gl.constexpr = scores.type.layout
    return late_steps(scores, scoring.score_mod, early, _columns(SCORES, G) & ~6)


@gluon.jit
def find_hidden(
    hidden: gl.tensor, args: FwdParams, scoring: Scoring, place: Place, states: gl.tuple, G: gl.constexpr
) -> gl.tensor:
    """Adds to `hidden` the bits of a block whose cells have these states."""
    COLUMNS: gl.constexpr = min(G.BLOCK_N, CELL)
    OCTET: gl.constexpr = hidden.type.layout
    for column in range(0, pinned(G.BLOCK_N), COLUMNS):
        keep_loop_rolled()
        state = gl.where(column == 0, states[0], states[len(states) - 1])
        bits = hidden * 0 + gl.where(state == HIDDEN, 255, 0)
        if state == PARTIAL:
            at = _indices(args, place, key_origin(place.keys, column) + column, OCTET, G)
            bits = add_bits(bits, scoring.masks, at, COLUMNS, 1)
        hidden |= bits << (column >> 3)
    return hidden
