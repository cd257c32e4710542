"""What one step of the ring computes: the parts of this rank's queries and another's keys that the mask lets meet."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from rapt.distributed.sharding import chunks_of
from rapt.problem.options import WindowBounds
from rapt.problem.spec import Lengths, Window


class Block(NamedTuple):
    """One attention call, in which each row sees at least one key."""

    rows: slice
    keys: slice
    window: WindowBounds = (None, None)  # aligned top left
    diagonal: bool = False  # each of a rank's rows is in exactly one such block, which takes the sinks
    documents: Lengths | None = None  # makes it a varlen call on the batch's only entry

    def rows_of(self, x: Tensor) -> Tensor:
        return x[:, self.rows] if self.documents is None else x[0, self.rows]

    def keys_of(self, x: Tensor) -> Tensor:
        return x[:, self.keys] if self.documents is None else x[0, self.keys]


_ALL = slice(None)


def blocks(window: Window, tokens: int, rank: int, source: int, size: int) -> list[Block]:
    """`source` is the rank that the keys belong to. With a mask, each rank has `tokens` queries and as many keys."""
    own, chunk = source == rank, tokens // 2
    if window.left is None and window.right is None:
        return [Block(_ALL, _ALL, diagonal=own)]
    if window.left is None and window.right == 0:
        if own:
            return [Block(_ALL, _ALL, (None, 0), diagonal=True)]
        # An earlier rank's first chunk comes before both of ours. A later rank's two lie between ours.
        return [Block(_ALL, slice(chunk))] if source < rank else [Block(slice(chunk, None), _ALL)]
    return list(_windowed_blocks(window, chunk, chunks_of(rank, size), chunks_of(source, size)))


def _windowed_blocks(window: Window, chunk: int, own: tuple[int, int], theirs: tuple[int, int]) -> Iterator[Block]:
    for q_place, q_chunk in enumerate(own):
        for k_place, k_chunk in enumerate(theirs):
            # Row i sees keys i + low to i + high, both counted in their chunks. A reach of a chunk bounds nothing.
            ahead = (q_chunk - k_chunk) * chunk
            low = -chunk if window.left is None else max(ahead - window.left, -chunk)
            high = chunk if window.right is None else min(ahead + window.right, chunk)
            first_row, end_row = max(-high, 0), min(chunk - low, chunk)
            first_key, end_key = max(low, 0), min(chunk + high, chunk)
            if first_row < end_row:
                # Without the rows and keys that meet nothing, the window holds the diagonal, as a window must.
                shift = first_row - first_key
                yield Block(
                    slice(q_place * chunk + first_row, q_place * chunk + end_row),
                    slice(k_place * chunk + first_key, k_place * chunk + end_key),
                    (None if low == -chunk else -(low + shift), None if high == chunk else high + shift),
                    diagonal=q_chunk == k_chunk,
                )
