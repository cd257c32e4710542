"""Finding, reading and writing a request's rows by index, without reading the indices on the host."""

from typing import NamedTuple

import torch
from torch import Tensor


class Spans(NamedTuple):
    """Each request's stored rows, as int64 vectors."""

    start: Tensor
    length: Tensor
    is_cut: Tensor  # bool: it asked for rows past the end of its storage

    def of(self, requests: Tensor) -> "Spans":
        return Spans(*(field[requests] for field in self))


def clamped_spans(offsets: Tensor | None, lens: Tensor | None, batch: int, stored: int, device: torch.device) -> Spans:
    """Spans that lie within `stored` rows, whatever the metadata holds."""
    if offsets is None:
        start = torch.zeros(batch, dtype=torch.int64, device=device)
        length, is_cut = torch.full_like(start, stored), start.bool()
    else:
        edges = offsets.long().clamp(0, stored)
        start, length, is_cut = edges[:-1], edges.diff().clamp(min=0), offsets[1:] > stored
    if lens is not None:
        length, is_cut = torch.minimum(lens.long().clamp(min=0), length), lens > length
    return Spans(start, length, is_cut)


def write_rows(target: Tensor, outer: Tensor, inner: Tensor, values: Tensor, wanted: Tensor) -> None:
    """`target[outer, inner] = values` for the wanted entries of these vectors only.

    Selecting by a boolean mask would read it on the host. Instead each unwanted entry repeats a wanted one, and if
    none is wanted they all write back what `target[0, 0]` holds.
    """
    stand_in = wanted.to(torch.uint8).argmax()
    source = torch.where(wanted, torch.arange(len(wanted), device=wanted.device), stand_in)
    any_wanted = wanted.any()
    target[outer[source] * any_wanted, inner[source] * any_wanted] = torch.where(
        any_wanted, values[source], target[0, 0]
    )
