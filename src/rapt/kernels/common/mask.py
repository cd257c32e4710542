"""Which keys a row sees. This is the kernels' and the planner's only definition of the window."""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import Reach, Table, TreeReach, entry, reveal

# In a forward pass, the `kv_len` of a request that does not fit its storage. It sees no key, and its rows get NaN.
OVERLONG = tl.constexpr(-1)


class Sequence(NamedTuple):
    """Where a request's tokens and keys lie. All four are clamped to the storage, but see OVERLONG."""

    q_start: tl.tensor
    q_len: tl.tensor
    kv_start: tl.tensor
    kv_len: tl.tensor


@triton.jit
def diagonal(token: tl.tensor, sequence: Sequence, window: Reach) -> tl.tensor:
    """The key that a token is aligned with."""
    return token + (sequence.kv_len - sequence.q_len) * reveal(window.anchor)


@triton.jit
def first_key(token: tl.tensor, sequence: Sequence, window: Reach | TreeReach) -> tl.tensor:
    if len(window) > 3:
        token = tl.minimum(token, reveal(window.first_token))
    return tl.maximum(diagonal(token, sequence, window) - reveal(window.left), 0)


@triton.jit
def end_key(token: tl.tensor, sequence: Sequence, window: Reach) -> tl.tensor:
    return tl.maximum(tl.minimum(diagonal(token, sequence, window) + reveal(window.right) + 1, sequence.kv_len), 0)


@triton.jit
def first_token(key: tl.tensor, sequence: Sequence, window: Reach) -> tl.tensor:
    """First of the tokens that see a key. The range up to `end_token` may be empty or reversed."""
    return tl.maximum(key - diagonal(0, sequence, window) - reveal(window.right), 0)


@triton.jit
def end_token(key: tl.tensor, sequence: Sequence, window: Reach) -> tl.tensor:
    aligned = tl.minimum(key - diagonal(0, sequence, window), sequence.q_len)  # keeps the sum below inside int32
    return tl.maximum(tl.minimum(aligned + reveal(window.left) + 1, sequence.q_len), 0)


@triton.jit
def without_keyless_tail(sequence: Sequence, window: Reach) -> Sequence:
    """The sequence less its last tokens that see no key. Only top-left windows have those, so no diagonal moves."""
    q_len = end_token(sequence.kv_len - 1, sequence, window)
    return Sequence(sequence.q_start, q_len, sequence.kv_start, sequence.kv_len)


@triton.jit
def token_span(row: tl.tensor, ROWS: tl.constexpr, sequence: Sequence, G: tl.constexpr) -> tl.tuple:
    """The first and the last real token among ROWS rows."""
    return row // G.GROUP, tl.minimum((row + ROWS - 1) // G.GROUP, sequence.q_len - 1)


@triton.jit
def tile_blocks(tile: tl.tensor, sequence: Sequence, window: Reach, G: tl.constexpr) -> tl.tuple:
    """The blocks that a tile visits. One that sees nothing gets a block all the same, and so writes its zeros."""
    first, last = token_span(tile * G.BLOCK_M, G.BLOCK_M, sequence, G)
    first_block = first_key(first, sequence, window) // G.BLOCK_N
    return first_block, tl.maximum((end_key(last, sequence, window) + G.BLOCK_N - 1) // G.BLOCK_N, first_block + 1)


@triton.jit
def inner_blocks(
    row: tl.tensor, ROWS: tl.constexpr, sequence: Sequence, window: Reach, tree: Table | None, G: tl.constexpr
) -> tl.tuple:
    """The blocks that ROWS rows all see whole, which need no mask. The range may be empty or reversed."""
    first, last = token_span(row, ROWS, sequence, G)
    end = end_key(first, sequence, window)
    if tree is not None:
        end = tl.minimum(end, tl.maximum(sequence.kv_len - sequence.q_len, 0))
    return (first_key(last, sequence, window) + G.BLOCK_N - 1) // G.BLOCK_N, end // G.BLOCK_N


@triton.jit
def in_window(
    token: tl.tensor, key: tl.tensor, origin: tl.tensor, sequence: Sequence, window: Reach, G: tl.constexpr
) -> tl.tensor:
    """Whether each token sees key `origin + key`. Moving the origin to the bounds leaves one comparison a score."""
    seen = key < end_key(token, sequence, window) - origin
    if G.WINDOWED:
        seen = seen & (key >= first_key(token, sequence, window) - origin)
    return seen


@triton.jit
def in_tree(token: tl.tensor, key: tl.tensor, sequence: Sequence, tree: Table, width: tl.tensor) -> tl.tensor:
    """Whether the tree mask lets each token see each key. It has no say over the keys before the new tokens."""
    column = key - (sequence.kv_len - sequence.q_len)
    stored = (column >= 0) & (column < reveal(width)) & (token < sequence.q_len)
    return (column < 0) | (tl.load(entry(tree, (sequence.q_start + token, column)), stored, 0) != 0)
