"""What the host knows of a cache: each sequence's slot, length and blocks. A refused request changes nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rapt.problem.arithmetic import ceil_div
from rapt.problem.scalars import integer, wrong_type


@dataclass
class Ticket:
    """Stands for one step, which is void once any of its sequences has moved on."""

    void: bool = False
    pending: set[int] = field(default_factory=set)  # the layers that are known not to have run it
    barred: set[int] = field(default_factory=set)  # those that lack earlier tokens of its sequences
    reserved: bool = False


@dataclass
class Record:
    slot: int
    length: int = 0
    reached: int = 0  # the most that it has ever been: the rings hold the rows just below this
    start: int = 0  # its length before its latest step
    gaps: dict[int, int] = field(default_factory=dict)  # for each layer that missed a step, the first token it lacks
    blocks: list[int] = field(default_factory=list)
    ticket: Ticket = field(default_factory=Ticket)

    def all_gaps(self) -> dict[int, int]:
        """Counting the layers that have yet to run its latest step."""
        gaps = dict.fromkeys(self.ticket.pending, self.start) | self.gaps
        return {layer: first for layer, first in gaps.items() if first < self.length}


class Advance(NamedTuple):
    """A step that has been checked, but not yet entered in the books."""

    sequences: list[int]
    records: list[Record]
    counts: list[int]
    grants: list[tuple[Record, int, int]]  # a column of the sequence's table, and its new block

    @property
    def longest(self) -> int:
        return max((record.length + count for record, count in zip(self.records, self.counts, strict=True)), default=0)


class Books:
    def __init__(self, slots: int, blocks: int, block_tokens: int, max_length: int, max_drafts: int) -> None:
        self.slots, self.blocks, self.block_tokens = slots, blocks, block_tokens
        self.max_length, self.max_drafts = max_length, max_drafts
        self.free_slots = list(reversed(range(slots)))
        self.free_blocks = list(reversed(range(blocks)))
        self.records: dict[int, Record] = {}
        self.added = 0
        self.active: set[int] = set()  # the layers that have run a step, or been captured with one

    def stored(self) -> dict[str, Any]:
        records = {
            sequence: {
                "slot": record.slot,
                "length": record.length,
                "reached": record.reached,
                "blocks": list(record.blocks),
                "gaps": record.all_gaps(),
            }
            for sequence, record in self.records.items()
        }
        return {"added": self.added, "records": records}

    def restore(self, stored: dict[str, Any]) -> None:
        """Into new books of the same sizes."""
        self.added = stored["added"]
        self.records = {sequence: Record(**fields) for sequence, fields in stored["records"].items()}
        slots = {record.slot for record in self.records.values()}
        blocks = {block for record in self.records.values() for block in record.blocks}
        self.free_slots = [slot for slot in self.free_slots if slot not in slots]
        self.free_blocks = [block for block in self.free_blocks if block not in blocks]

    def add(self) -> int:
        if not self.free_slots:
            raise ValueError(f"the cache holds its max_sequences={self.slots} sequences; release one first")
        self.records[self.added] = Record(self.free_slots.pop())
        self.added += 1
        return self.added - 1

    def find(self, sequence: int, name: str = "sequence") -> Record:
        record = self.records.get(sequence if type(sequence) is int else integer(name, sequence, least=0))
        if record is None:
            raise ValueError(f"{name} is {sequence}; it must come from this cache's add() and not have been released")
        return record

    def release(self, sequence: int) -> None:
        record = self.find(sequence)
        self._shorten(record, 0)
        self.free_slots.append(record.slot)
        del self.records[sequence]

    def rollback(self, sequence: int, tokens: int) -> None:
        record = self.find(sequence)
        tokens = integer("tokens", tokens, least=0)
        if tokens > (most := record.length - max(record.reached - self.max_drafts, 0)):
            raise ValueError(
                f"tokens is {tokens}; it must be at most {most}, since sequence {sequence} has {record.length} tokens "
                f"and can go back only max_drafts={self.max_drafts} from the {record.reached} that it has reached"
            )
        if tokens:
            self._shorten(record, record.length - tokens)

    def check(self, new_tokens: Mapping[int, int], drafts: int) -> Advance:
        if not isinstance(new_tokens, Mapping):
            raise wrong_type("new_tokens", new_tokens, "a dict from each sequence to its number of new tokens")
        if (drafts := integer("drafts", drafts, least=0)) > self.max_drafts:
            raise ValueError(f"drafts is {drafts}; it must be at most the cache's max_drafts={self.max_drafts}")
        records, counts, columns = [], [], []
        for sequence, count in new_tokens.items():
            record = self.find(sequence, "a key of new_tokens")
            if type(count) is not int or count < 0:
                count = integer(f"new_tokens[{sequence}]", count, least=0)
            if (end := record.length + count) > self.max_length:
                raise ValueError(
                    f"new_tokens[{sequence}] is {count}, which makes {end} tokens; "
                    f"the cache's block table holds max_length={self.max_length}"
                )
            records.append(record)
            counts.append(count)
            if end > len(record.blocks) * self.block_tokens:
                columns += [(record, column) for column in range(len(record.blocks), self.blocks_for(end))]
        if len(columns) > len(self.free_blocks):
            raise ValueError(
                f"the pool is full: new_tokens needs {len(columns)} more blocks of {self.block_tokens} tokens, and "
                f"{len(self.free_blocks)} of {self.blocks} are free; release a sequence or take fewer tokens"
            )
        grants = [(*column, block) for column, block in zip(columns, reversed(self.free_blocks), strict=False)]
        return Advance(list(new_tokens), records, counts, grants)

    def check_not_missed(self, advance: Advance, captured: set[int]) -> None:
        """Refuses a step before any layer has written it. A layer in `captured` could not refuse it in a replay."""
        for sequence, record in zip(advance.sequences, advance.records, strict=True):
            if not (record.ticket.pending or record.gaps):
                continue
            gaps, watched = record.all_gaps(), captured
            if record.ticket.reserved and record.start < record.length:
                watched = captured | (record.ticket.pending & self.active)
            if lacking := watched.intersection(gaps):
                layer = min(lacking)
                raise ValueError(
                    f"layer {layer} did not run an earlier step of sequence {sequence}, and so lacks its tokens from "
                    f"position {gaps[layer]}; roll that sequence back to there, or release it and start it again"
                )

    def enter(self, advance: Advance, layers: Iterable[int] = (), reserved: bool = False) -> Ticket:
        """`layers` are those that will report having run the step."""
        ticket = Ticket(pending=set(layers), reserved=reserved)
        for record, _, _ in advance.grants:
            record.blocks.append(self.free_blocks.pop())
        for record, count in zip(advance.records, advance.counts, strict=True):
            if record.ticket.pending or record.gaps:
                record.gaps = record.all_gaps()
                ticket.barred.update(record.gaps)
            record.start = record.length
            record.length += count
            record.reached = max(record.reached, record.length)
            record.ticket.void, record.ticket = True, ticket
        return ticket

    def blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_tokens)

    def _shorten(self, record: Record, length: int) -> None:
        """Stale rows and entries need no clearing: each is written again before any token sees it."""
        record.length, record.ticket.void = length, True
        while len(record.blocks) > self.blocks_for(length):
            self.free_blocks.append(record.blocks.pop())
