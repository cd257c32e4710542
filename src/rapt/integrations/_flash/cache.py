"""A FlashAttention KV cache: writing new tokens to it, and the quickest call that reads it in place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rapt
from rapt.integrations._flash.arguments import Result, as_result
from rapt.integrations._flash.chunks import cut
from rapt.integrations._flash.packing import even_offsets, flattens_in_place, shaped_like
from rapt.integrations._flash.pages import Pages, page_size_dividing
from rapt.integrations._flash.sequences import attend_sequences
from rapt.integrations._overruns import with_overruns
from rapt.problem.memory import is_aligned
from rapt.problem.spec import MAX_ROWS, Lengths
from rapt.problem.tensors import FP8
from rapt.problem.tracing import is_traced
from rapt.reference.rows import clamped_spans

Reader = Callable[[Tensor], Result]  # takes the queries


class Cache(NamedTuple):
    k: Tensor  # [slots, keys, kv_heads, dim], or with a table [pages, page_size, kv_heads, dim]
    v: Tensor
    table: Tensor | None  # a row for each slot
    slots: Tensor | None  # each sequence's; by default its own number
    leftpad: Tensor | None  # each sequence's first key in its slot
    batch: int

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    def ends(self, starts: Tensor, new: Tensor | int | None) -> Tensor:
        """Where each sequence ends in its slot. That is past the capacity if any of its keys lie outside the cache."""
        ends = starts if new is None else starts.clamp(max=self.capacity + 1) + new  # the sum must not wrap round
        outside = None if self.leftpad is None else self.leftpad < 0
        if self.slots is not None:
            stored = len(self.k if self.table is None else self.table)
            missing = ((self.slots < 0) | (self.slots >= stored)) & (ends > 0)  # a padding sequence needs no slot
            outside = missing if outside is None else outside | missing
        return ends if outside is None else with_overruns(ends, outside)

    def append(self, k: Tensor, v: Tensor, offsets: Tensor | None, ends: Tensor) -> None:
        """`ends` says where each sequence ends in its slot, with these tokens."""
        pages, pipeline = self._pages(), None
        if self.table is None and flattens_in_place(self.k, self.v):
            pages = pages.split(page_size_dividing(pages.size))
        elif self.table is None:
            pipeline = "torch"  # the kernel would be compiled for each length of cache
        k, v, offsets = k.flatten(0, -3), v.flatten(0, -3), _paged_offsets(k, offsets)
        rapt.append_kv(k, v, *pages, ends, q_offsets=offsets, pipeline=pipeline)

    def reader(self, q: Tensor, q_offsets: Tensor | None, ends: Tensor, chunk: int, options: dict[str, Any]) -> Reader:
        """Makes the views now, so that a cache that allows none is refused before it is written. q gives its shape."""
        kv_lens = ends
        if self.leftpad is not None:
            kv_lens = with_overruns((ends - self.leftpad).clamp(min=0), ends > self.capacity)
        chunk = chunk if self.batch and q.numel() else 0
        if options["invariant"] or not self._reads_without_table(chunk):  # every step then takes one kernel
            return self._paged_reader(q, q_offsets, kv_lens, chunk, options)

        k, v, kv_offsets = self.k, self.v, None
        if k.shape[0] > self.batch:
            k, v = k[: self.batch], v[: self.batch]
        if self.leftpad is not None:
            kv_offsets = even_offsets(k)
            kv_offsets[:-1] += self.leftpad.clamp(0, self.capacity)
        lengths = Lengths(q_offsets, None, kv_offsets, kv_lens)
        return lambda queries: attend_sequences(queries, k, v, lengths, chunk, options)

    def _reads_without_table(self, chunk: int) -> bool:
        if self.table is not None or self.slots is not None or self.k.dtype == FP8:
            return False
        if self.leftpad is None and not chunk:
            return True
        return flattens_in_place(self.k, self.v) and self.batch * self.capacity <= MAX_ROWS

    def _paged_reader(
        self, q: Tensor, q_offsets: Tensor | None, kv_lens: Tensor, chunk: int, options: dict[str, Any]
    ) -> Reader:
        pages, q_offsets = self._pages(), _paged_offsets(q, q_offsets)
        if self.leftpad is not None:
            pages = pages.split(1)
        elif chunk % pages.size or (self.table is None and pages.can_split(page_size_dividing(pages.size, chunk))):
            pages = pages.split(page_size_dividing(pages.size, chunk))

        if chunk:
            tokens = q.shape[:-2].numel()
            offsets = even_offsets(q) if q_offsets is None else q_offsets
            queries = clamped_spans(offsets, None, self.batch, tokens, q.device)
            pieces = cut(queries, kv_lens, self.capacity, tokens, chunk)
            sequence, first_key, kv_lens = pieces.sequence[:-1], pieces.first_key[:-1], pieces.kv_lens[:-1]
            first_key = first_key if self.leftpad is None else first_key + self.leftpad[sequence]
            pages = pages.from_keys(sequence, first_key, chunk)
            # One token for each sequence is one for each piece, and needs no offsets.
            q_offsets = None if q_offsets is None else pieces.first_row
        elif self.leftpad is not None:
            pages = pages.from_keys(torch.arange(self.batch, device=q.device), self.leftpad, self.capacity)

        def read(queries: Tensor) -> Result:
            rows = queries.flatten(0, -3)
            # An invariant call may not fall back on another kernel for the sake of q's strides.
            if options["invariant"] and (is_traced(rows) or not is_aligned(rows)):
                rows = rows.clone(memory_format=torch.contiguous_format)
            result = rapt.paged_attention(rows, *pages, kv_lens, q_offsets=q_offsets, **options)
            return shaped_like(queries, as_result(result))

        return read

    def _pages(self) -> Pages:
        if self.table is None:
            slots = torch.arange(self.batch, device=self.k.device) if self.slots is None else self.slots
            if slots.dtype == torch.int64 and self.slots is not None:  # `split` would wrap a huge one into the cache
                slots = slots.clamp(-1, len(self.k))
            return Pages(self.k, self.v, slots[:, None])
        if self.slots is None:
            return Pages(self.k, self.v, self.table[: self.batch] if self.table.shape[0] > self.batch else self.table)
        # A slot that does not exist gets pages that do not, so that nothing is written for it.
        known = self.slots.clamp(0, len(self.table) - 1)
        return Pages(self.k, self.v, self.table[known].masked_fill((known != self.slots)[:, None], -1))


def _paged_offsets(x: Tensor, offsets: Tensor | None) -> Tensor | None:
    """A paged call without offsets knows that it has one token for each sequence, and takes a kernel for that."""
    return even_offsets(x) if offsets is None and x.shape[1] != 1 else offsets
