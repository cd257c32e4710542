"""A call's score and mask functions, on a warpgroup's block of scores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.functions import Indices, modified
from rapt.kernels.common.mask import diagonal
from rapt.kernels.common.params import FwdParams
from rapt.kernels.common.results import tile_rows
from rapt.kernels.hopper.common import mask
from rapt.kernels.hopper.common.scoring import Scoring
from rapt.kernels.hopper.common.softmax import Place


@gluon.jit
def _indices(scores: gl.tensor, args: FwdParams, place: Place, column: gl.tensor, G: gl.constexpr) -> Indices:
    LAYOUT: gl.constexpr = scores.type.layout
    tile = place.tile
    in_tile = place.first_row + gl.arange(0, scores.shape[0], gl.SliceLayout(1, LAYOUT))
    rows = tile_rows(tile.row, in_tile, tile.head, tile.sequence, G)
    key = place.block * G.BLOCK_N + column
    head = tile.head if G.GROUP == 1 else rows.head[:, None]
    return Indices(tile.request, head, rows.token[:, None], key, diagonal(0, tile.sequence, args.window))


@gluon.jit
def modify(scores: gl.tensor, args: FwdParams, scoring: Scoring, place: Place, G: gl.constexpr) -> gl.tensor:
    column = gl.arange(0, G.BLOCK_N, gl.SliceLayout(0, scores.type.layout))[None, :]
    return modified(scores, scoring.score_mod, _indices(scores, args, place, column, G))


@gluon.jit
def hide(scores: gl.tensor, args: FwdParams, scoring: Scoring, place: Place, G: gl.constexpr) -> gl.tensor:
    return mask.hide(scores, scoring.mask_mod, _indices(scores, args, place, 0, G), 1)
