"""A differentiable all-to-all, which takes tensors from one way of sharing them among the ranks to another."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.distributed.ranks import Ranks
from rapt.distributed.sharding import along


class Cut(NamedTuple):
    """The slices of one axis that go to each rank, or come from it. Together they cover the axis."""

    dim: int
    length: int
    slices: Sequence[Sequence[slice]]

    def count(self, rank: int) -> int:
        return sum(len(range(self.length)[part]) for part in self.slices[rank])

    @property
    def overlaps(self) -> bool:
        return sum(map(self.count, range(len(self.slices)))) > self.length

    def pieces(self, x: Tensor) -> list[Tensor]:
        return [along(x, self.dim, part) for parts in self.slices for part in parts]

    def sizes(self, x: Tensor) -> list[int]:
        """Elements for each rank."""
        return [x.numel() // self.length * self.count(rank) for rank in range(len(self.slices))]


class Route(NamedTuple):
    """One tensor's way through an all-to-all. Slices that overlap are copied when sent, and summed when received."""

    sent: Cut
    received: Cut

    def reversed(self) -> "Route":
        return Route(self.received, self.sent)

    def shape_after(self, x: Tensor, rank: int) -> list[int]:
        shape = list(x.shape)
        shape[self.sent.dim] = self.sent.count(rank)
        shape[self.received.dim] = self.received.length
        return shape


def exchange(ranks: Ranks, tensors: Sequence[Tensor], routes: Sequence[Route]) -> Sequence[Tensor]:
    return tensors if ranks.size == 1 else _Exchange.apply(ranks, routes, *tensors)


class _Exchange(torch.autograd.Function):
    """One node for all tensors, and zeros for absent gradients, so that every rank sends the same in the same order."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, routes: Sequence[Route], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.ranks, ctx.routes = ranks, routes
        return tuple(_move(ranks, x, route) for x, route in zip(tensors, routes, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return None, None, *exchange(ctx.ranks, gradients, [route.reversed() for route in ctx.routes])


def _move(ranks: Ranks, x: Tensor, route: Route) -> Tensor:
    shape, sums = route.shape_after(x, ranks.rank), route.received.overlaps
    if x.numel() == 0:
        return x.new_empty(shape)
    result = x.new_zeros(shape, dtype=torch.float32) if sums else x.new_empty(shape)
    sent, sent_pairs = _message(x, route.sent, x.dtype)
    received, received_pairs = _message(result, route.received, x.dtype)
    for piece, slot in sent_pairs:
        slot.copy_(piece)
    ranks.all_to_all(sent, route.sent.sizes(x), received, route.received.sizes(result))
    for piece, slot in received_pairs:
        (piece.add_ if sums else piece.copy_)(slot)
    return result.to(x.dtype)


def _message(x: Tensor, cut: Cut, dtype: torch.dtype) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """A flat buffer for x's pieces, and each piece with its slot there. If they lie in order, x is the buffer."""
    pieces = cut.pieces(x)
    sizes = [piece.numel() for piece in pieces]
    starts = accumulate(sizes, initial=x.storage_offset())
    in_order = all(p.is_contiguous() and p.storage_offset() == at for p, at in zip(pieces, starts, strict=False))
    if in_order and x.is_contiguous():
        return x.view(-1), []
    buffer = x.new_empty(sum(sizes), dtype=dtype)
    return buffer, [(piece, slot.view(piece.shape)) for piece, slot in zip(pieces, buffer.split(sizes), strict=True)]
