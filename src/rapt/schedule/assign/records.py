"""What `assign_tiles` is asked and what it returns."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class TileAssignment(NamedTuple):
    """Bucket b runs entries `work_indptr[b]` to `work_indptr[b + 1]` of the other three tensors, in that order.

    All four are int32. Entries from `work_indptr[-1]` on are -1.
    """

    work_indptr: Tensor
    tiles: Tensor  # tile t covers its request's query rows from t * tile_size
    heads: Tensor
    batches: Tensor


class LengthSource(NamedTuple):
    """One side's lengths, or the offsets whose differences they are."""

    name: str
    values: Tensor
    is_offsets: bool

    def read(self) -> list[int]:
        """Synchronises, if the tensor is on a GPU."""
        values = self.values.long()
        return (values.diff() if self.is_offsets else values).tolist()


class AssignProblem(NamedTuple):
    q: LengthSource
    kv: LengthSource
    batch: int
    max_tokens: int
    num_heads: int
    tile_size: int
    num_buckets: int
    causal: bool
    greedy: bool

    @property
    def capacity(self) -> int:
        return most_tiles(self.batch, self.max_tokens, self.num_heads, self.tile_size)


def most_tiles(batch: int, max_tokens: int, heads: int, tile_size: int, least: Callable[[int, int], int] = min) -> int:
    """A request's first row opens a tile, and so does every `tile_size`-th after. Symbols need a `least` of theirs."""
    requests = least(batch, max_tokens)
    return heads * (requests + (max_tokens - requests) // tile_size) * least(requests, 1)
