"""A call's score function and masks, on a warpgroup's block of scores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.block_lists import CELL, HIDDEN, PARTIAL
from rapt.kernels.common.functions import Indices, early_steps, late_steps
from rapt.kernels.common.mask import diagonal
from rapt.kernels.common.params import FwdParams
from rapt.kernels.common.results import tile_rows
from rapt.kernels.gluon.ptx import from_here
from rapt.kernels.hopper.common.mask_bits import add_function, key_origin, load_bytes, within_octet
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
def load_packed(
    no_bits: gl.tensor, wanted: gl.tensor, args: FwdParams, scoring: Scoring, place: Place, G: gl.constexpr
) -> gl.tuple:
    """Starts to load a mask tensor's bytes for each cell of a block, if there is one."""
    OCTET: gl.constexpr = no_bits.type.layout
    cells: gl.tuple = ()
    if scoring.masks.packed is not None:
        cells = (no_bits, no_bits) if G.BLOCK_N > CELL else (no_bits,)
        if wanted:
            loaded: gl.tuple = ()
            for cell in gl.static_range(len(cells)):
                at = _indices(args, place, key_origin(place.keys, gl.to_tensor(cell * CELL)) + cell * CELL, OCTET, G)
                loaded += (load_bytes(scoring.masks.packed, at, at.row, at.key // CELL, within_octet(no_bits)),)
            cells = loaded
    return cells


@gluon.jit
def with_packed(hidden: gl.tensor, cells: gl.tuple, keys: gl.tuple, G: gl.constexpr) -> gl.tensor:
    for cell in gl.static_range(len(cells)):
        bits = from_here(cells[cell])
        hidden |= bits << 8 * cell if G.BLOCK_N >= CELL else bits >> keys[0] % CELL // 8
    return hidden


@gluon.jit
def find_hidden(
    hidden: gl.tensor, args: FwdParams, scoring: Scoring, place: Place, states: gl.tuple, G: gl.constexpr
) -> gl.tensor:
    """Adds to `hidden` the bits of a block's hidden cells, and the mask function's in its partial ones."""
    COLUMNS: gl.constexpr = min(G.BLOCK_N, CELL)
    OCTET: gl.constexpr = hidden.type.layout
    if scoring.masks.function is not None:
        at = _indices(args, place, 0, OCTET, G)
        of_rows = early_steps(scoring.masks.function, at)
        first = gl.where(states[0] == PARTIAL, 0, COLUMNS)
        end = gl.where(states[len(states) - 1] == PARTIAL, G.BLOCK_N, G.BLOCK_N - COLUMNS)
        hidden = add_function(hidden, scoring.masks.function, of_rows, at, place.keys, first, end, 1)
    OCTETS: gl.constexpr = max(G.BLOCK_N // len(states) // 8, 8)
    for cell in gl.static_range(len(states)):
        hidden |= gl.where(states[cell] == HIDDEN, (2**OCTETS - 1) << 8 * cell, 0)
    return hidden
