"""One record for each kernel, which its launcher and its PyTorch reference both take. Metadata is contiguous.

A *plan* is int32 [rows, 4]: packed token, sequence, position, and how many of the tokens pooled with it precede the
step. A row with a negative position is unused. *Turns* are int64 [rotary / 2]: each pair's rotation a position, in
units of 2**-64 of a turn, so that a product with the position wraps around exactly as the angle does.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

# Of a finished vector, which keeps its dtype. "fp8" rounds the columns that are not rotated to e4m3. "fp4" multiplies
# all of them by a Hadamard matrix and rounds them to e2m1.
Rounding = Literal["fp8", "fp4"] | None


class Translate(NamedTuple):
    """Turns each token's selected entries into pool rows, at the head of its slice of `out`."""

    picks: Tensor  # [tokens, k]
    table: Tensor  # [batch, blocks], with any strides
    positions: Tensor
    offsets: Tensor
    batch_ids: Tensor
    skips: Tensor | None  # the rows at the tail of each slice; None if `window` gives them
    out: Tensor  # with any stride
    base: int
    capacity: int
    window: int


class WindowWrite(NamedTuple):
    """Copies each sequence's last rows, `most` at most, to its ring."""

    kv: Tensor  # [tokens, dim]
    positions: Tensor
    offsets: Tensor
    slots: Tensor
    ring: Tensor  # [slots, size, dim]
    most: int


class RowWrite(NamedTuple):
    """Quantises rows into a pool."""

    rows: Tensor  # [tokens, dim]
    kv: Tensor  # uint8 [pages, page_size, row bytes]
    slots: Tensor | None  # with any stride; None for the pool's first rows
    kv_format: str


class Gates(NamedTuple):
    """A compressor's inputs: those of this step, and the rings that keep the earlier ones."""

    kv: Tensor  # [tokens, width]
    score: Tensor  # without the bias
    bias: Tensor  # [ratio, width]
    kv_state: Tensor  # fp32 [slots, size, width]
    score_state: Tensor  # with the bias


class StateUpdate(NamedTuple):
    gates: tuple[Gates, ...]  # alike in tokens and slots
    plan: Tensor
    slots: Tensor


class Compressor(NamedTuple):
    gates: Gates  # as wide as the pool, or twice as wide if each entry also pools the group before its own
    gamma: Tensor
    pool: Tensor  # [blocks, capacity, dim], contiguous. If uint8, each row is a padded page in LAYER_FORMAT.
    scales: Tensor | None = None  # fp32 [blocks, capacity], contiguous, if the pool is e4m3
    rounding: Rounding = None


class Compress(NamedTuple):
    """Pools, normalises, rotates and stores the entry that each row of the plan completes."""

    compressors: tuple[Compressor, ...]  # alike in tokens, slots, ratio, blocks and capacity
    plan: Tensor
    slots: Tensor
    table: Tensor  # [slots, blocks]
    turns: Tensor
    eps: float
    dtype: torch.dtype  # an entry is rounded to this before it is quantised


class Vectors(NamedTuple):
    """What to do in place to each vector of `x`, in this order."""

    x: Tensor  # [tokens, heads, dim], dense along dim
    normalise: bool = False
    gamma: Tensor | None = None
    rotate: int = 0  # 1 turns the last columns by the token's angles, and -1 turns them back
    rounding: Rounding = None


class NormRope(NamedTuple):
    vectors: tuple[Vectors, ...]
    rotations: Tensor  # fp32 [tokens, 2, rotary / 2]: cosines, then sines
    eps: float


class Geometry(NamedTuple):
    """How one kind of layer keeps its state. Its pool has the window rings first, then the blocks of entries."""

    window: int
    ring: int
    ratio: int = 0  # 0 without a compressor
    pooled: int = 0  # the tokens of an entry
    state_ring: int = 0
    capacity: int = 0  # the entries of a block


class Sequences(NamedTuple):
    """A step's sequences. Padding has no tokens."""

    offsets: Tensor  # [batch + 1]
    starts: Tensor  # the position of each one's first new token
    slots: Tensor


class Lists(NamedTuple):
    """All that the layers of one kind need to know of a step. A padding token has position and slot -1."""

    offsets: Tensor  # [tokens + 1] into `indices`
    indices: Tensor  # each token's rows: entries, then the window's, in the ring or numbered after the pool if new
    positions: Tensor
    slots: Tensor  # by token
    visible: Tensor  # entries
    rotations: Tensor
    compress_plan: Tensor
    write_plan: Tensor


class Listing(NamedTuple):
    """Fills `lists`."""

    sequences: Sequences
    table: Tensor  # [slots, blocks]
    turns: Tensor
    geometry: Geometry
    pool_rows: int
    most_entries: int  # in one token's slice
    selects: bool  # leaves the entries' places to each layer's indexer
    lists: Lists


class RowList(NamedTuple):
    """Each token's rows in one pool. A number that is not below `rows` names none."""

    indices: Tensor  # [batch, tokens, k], with any strides
    lengths: Tensor | None  # [batch], likewise: the entries that count
    rows: int


class ListJoin(NamedTuple):
    """Lays each token's lists end to end, and numbers each pool's rows after those of the pool before."""

    parts: tuple[RowList, ...]
