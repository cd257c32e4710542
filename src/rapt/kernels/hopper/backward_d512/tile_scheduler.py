"""Which rows a program takes, and the steps in which it meets the *columns* that they see: tokens for keys, or keys
for tokens. A partial tile lies at the bottom of its buffer, under zeros, as `bounded_box` brings it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rapt.kernels.common.arguments import Opaque, Reach, reveal
from rapt.kernels.common.lengths import Batch, load_sequences
from rapt.kernels.common.mask import Sequence, end_key, end_token, first_key, first_token
from rapt.kernels.common.tiles import tile_at
from rapt.kernels.hopper.backward_d512.config import TILE_ROWS

BLOCK = gl.constexpr(TILE_ROWS)


class Grid(NamedTuple):
    """A *lane* is a query head for dQ, or else one share of a KV head's group; without offsets, of one request."""

    batch: Batch
    window: Reach
    lanes: Opaque  # of all requests
    entry_lanes: Opaque
    places: Opaque  # tiles of one lane
    band: Opaque  # lanes that go out together
    shares: Opaque  # of one group
    group: Opaque


class Span(NamedTuple):
    """Tokens or keys, counted from the start of their request."""

    first: gl.tensor
    end: gl.tensor


class WorkTile(NamedTuple):
    request: gl.tensor
    sequence: Sequence
    head: gl.tensor  # of the rows
    share: gl.tensor
    rows: Span
    first_head: gl.tensor  # of the columns
    heads: gl.tensor
    columns: Span  # that any row sees. No others are read, since they may hold NaN.
    steps: gl.tensor


@gluon.jit
def seen_by(row: gl.tensor, sequence: Sequence, window: Reach, S: gl.constexpr) -> Span:
    """The columns that a row sees. The span may be empty or reversed."""
    if S.BY_KEYS:
        return Span(first_token(row, sequence, window), end_token(row, sequence, window))
    else:
        return Span(first_key(row, sequence, window), end_key(row, sequence, window))


@gluon.jit
def _lane_and_place(grid: Grid, S: gl.constexpr) -> gl.tuple:
    """Bands go out one by one, so that programs meet the same columns in L2. Each starts with the tiles that a causal
    window makes longest. Counting from the end leaves the last band whole, to level the end.
    """
    number, places = gl.num_programs(0) - 1 - gl.program_id(0), reveal(grid.places)
    first_lane = number // places // reveal(grid.band) * reveal(grid.band)
    width = gl.minimum(reveal(grid.band), reveal(grid.lanes) - first_lane)
    within = number - first_lane * places
    lane, place = first_lane + within % width, places - 1 - within // width if S.BY_KEYS else within // width
    return lane % reveal(grid.entry_lanes), lane // reveal(grid.entry_lanes) * places + place


@gluon.jit
def own_tile(grid: Grid, S: gl.constexpr) -> WorkTile:
    lane, place = _lane_and_place(grid, S)
    request, tile = tile_at(grid.batch, grid.batch.keys if S.BY_KEYS else grid.batch.queries, place, BLOCK)
    sequence, group = load_sequences(grid.batch, request), reveal(grid.group)
    rows = Span(tile * BLOCK, gl.minimum((tile + 1) * BLOCK, sequence.kv_len if S.BY_KEYS else sequence.q_len))
    if S.BY_KEYS:
        shares = reveal(grid.shares)
        head, share = lane // shares, lane % shares
        first_head, heads = lane * group // shares, (share + 1) * group // shares - share * group // shares
    else:
        head, share, first_head, heads = lane, gl.to_tensor(0), lane // group, gl.to_tensor(1)
    first, end = (
        seen_by(rows.first, sequence, grid.window, S).first,
        seen_by(rows.end - 1, sequence, grid.window, S).end,
    )
    steps = gl.where((rows.first < rows.end) & (first < end), gl.cdiv(end - first, BLOCK) * heads, 0)
    return WorkTile(request, sequence, head, share, rows, first_head, heads, Span(first, end), steps)


@gluon.jit
def step_at(tile: WorkTile, step: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """A step's columns and their head. Programs start with those that a causal window shows to them all."""
    if S.BY_KEYS:
        number, head = (tile.steps - 1 - step) // tile.heads, tile.first_head + step % tile.heads
    else:
        number, head = step, tile.first_head
    first = tile.columns.first + number * BLOCK
    return Span(first, gl.minimum(first + BLOCK, tile.columns.end)), head


@gluon.jit
def indices(span: Span, LAYOUT: gl.constexpr) -> gl.tensor:
    """The token or key that each row of a tile stands for. Those below `span.first` are its zeros."""
    return span.end - BLOCK + gl.arange(0, BLOCK, LAYOUT)
