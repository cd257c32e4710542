"""A step's metadata on the device, which all layers share."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import torch
from torch import Tensor

from rapt.dsv4.block_manager import Advance, Ticket
from rapt.dsv4.frequencies import turns
from rapt.dsv4.launch import launch
from rapt.dsv4.state import pool_rows
from rapt.problem.dsv4.records import Listing, Lists, Sequences
from rapt.problem.spec import MAX_ROWS
from rapt.runtime.launch import captures

if TYPE_CHECKING:
    from rapt.dsv4.cache import Cache


class Room(NamedTuple):
    """The most that a step holds. Every shape and grid follows from this alone."""

    sequences: int
    tokens: int
    tokens_each: int
    length: int


class Step:
    """Where a batch of new tokens stands in a cache. `Cache.step` and `Cache.reserve_step` make one."""

    def __init__(self, cache: "Cache", room: Room, reserved: bool) -> None:
        self._cache, self._room, self._reserved = cache, room, reserved
        with torch.inference_mode(False):
            self._uploaded = self._integers(3 * room.sequences + 1)
            self._sequences = Sequences(*self._uploaded.split((room.sequences + 1, room.sequences, room.sequences)))
            self._listings = {kind: self._lay_out(kind) for kind in cache._geometries}
        self._ticket = Ticket(void=True)
        self._repeatable = True
        self._done: set[int] = set()
        self._captured: set[int] = set()  # the layers that a graph may run, unseen by the host

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Step cannot be copied or pickled, as it is tied to its cache; copy the cache between steps")

    @property
    def tokens(self) -> int:
        """The rows of a layer's input, padding included."""
        return self._room.tokens

    def _integers(self, *shape: int) -> Tensor:
        return self._cache._table.new_empty(shape)

    def _lay_out(self, kind: str) -> Listing:
        cache, (sequences, tokens, _, length) = self._cache, self._room
        config, shape, table = cache._config, cache._geometries[kind], cache._table
        entries = length // shape.ratio if shape.ratio else 0
        # While every token can take all that it sees, the indexer has nothing to choose.
        selects = kind == "csa" and entries > config.index_topk
        most_entries = config.index_topk if selects else entries
        listed = tokens * (min(length, shape.window) + most_entries)
        rows = pool_rows(shape, cache._books.slots, cache._books.blocks)
        if max(listed, rows + tokens) > MAX_ROWS:
            raise ValueError(
                f"a step of {tokens} tokens at lengths up to {length} lists {listed} of {rows + tokens} rows; "
                f"each number must be at most {MAX_ROWS}, so take fewer tokens at a time"
            )
        lists = Lists(
            offsets=self._integers(tokens + 1),
            indices=self._integers(listed),
            positions=self._integers(tokens),
            slots=self._integers(tokens),
            visible=self._integers(tokens),
            rotations=table.new_empty((tokens, 2, config.qk_rope_head_dim // 2), dtype=torch.float32),
            compress_plan=self._integers(min(tokens, tokens // shape.ratio + sequences) if shape.ratio else 0, 4),
            write_plan=self._integers(min(tokens, sequences * shape.state_ring), 4),
        )
        return Listing(
            self._sequences, table, turns(config, kind, table.device), shape, rows, most_entries, selects, lists
        )

    def _check_fits(self, advance: Advance) -> None:
        for what, needed, held in (
            ("sequences", len(advance.counts), self._room.sequences),
            ("new tokens of one sequence", max(advance.counts, default=0), self._room.tokens_each),
            ("tokens in one sequence", advance.longest, self._room.length),
        ):
            if needed > held:
                raise ValueError(f"new_tokens makes {needed} {what}; into was reserved for at most {held}")

    def _fill(self, advance: Advance) -> None:
        padding = [0] * (self._room.sequences - len(advance.counts))
        offsets = list(accumulate(advance.counts + padding, initial=0))
        starts = [record.length for record in advance.records]
        slots = [record.slot for record in advance.records]
        device = self._uploaded.device
        self._ticket = Ticket(void=True)
        self._uploaded.copy_(staged(offsets + starts + padding + slots + [-1] * len(padding), device), True)
        if self.tokens:
            for listing in self._listings.values():
                launch(listing)
        # A longer chunk overwrites the rows that its own first tokens read.
        spare = self._cache._books.max_drafts + 1
        self._repeatable = all(count <= spare or not start for count, start in zip(advance.counts, starts, strict=True))
        self._done = set()

    @contextmanager
    def _writing(self, layer: int) -> Iterator[None]:
        """Around a layer's writes to its rings. If one fails, old rows may be gone and the new ones count as missed."""
        self._done.add(layer)
        self._ticket.pending.add(layer)
        self._cache._books.active.add(layer)
        yield
        self._ticket.pending.discard(layer)
        if self._reserved and captures(self._uploaded.device):
            self._captured.add(layer)

    def _check_can_run(self, layer: int) -> None:
        if self._ticket.void:
            raise ValueError(
                "step is out of date, since one of its sequences has been stepped, rolled back or released after it; "
                "every layer must run before that"
            )
        if layer in self._ticket.barred:
            raise ValueError(
                f"layer {layer} did not run an earlier step of one of step's sequences, and so lacks its tokens; "
                "release that sequence and start it again"
            )
        if layer in self._done and not self._repeatable:
            raise ValueError(
                f"layer {layer} has run this step, and overwritten rows that it would need to run it again"
            )


def staged(values: list[int], device: torch.device) -> Tensor:
    """A host buffer to copy from without waiting.

    It is new each time, because a reused one could be overwritten before a busy stream has copied it. PyTorch recycles
    pinned memory only once its copy has ended.
    """
    return torch.tensor(values, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
