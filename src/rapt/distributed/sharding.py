"""The orders in which a sequence's tokens are dealt to ranks.

In zigzag order it is cut into two chunks for each rank. A rank holds one counted from the start and the same one
counted from the end, so that under a causal mask all ranks have the same work at every step of the ring.
"""

import torch
from torch import Tensor

from rapt.distributed.ranks import Group, ranks_of
from rapt.problem.scalars import check_choice, integer, wrong_type
from rapt.problem.tensors import refuse_gradients

_ORDERS = ("zigzag", "striped", "contiguous")


def chunks_of(rank: int, size: int) -> tuple[int, int]:
    return rank, 2 * size - 1 - rank


def along(x: Tensor, dim: int, part: slice) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), part)]


def shard_sequence(x: Tensor, dim: int = 1, *, group: Group = None, order: str = "zigzag") -> Tensor:
    """This rank's part of a whole sequence. Nothing is exchanged.

    Args:
        x: Any tensor with a token axis, such as token ids, positions or labels. It is differentiable.
        dim: That axis. Its length must be a multiple of the group's size, and in zigzag order of twice that.
        group: A process group; the default one if None.
        order: "zigzag" or "striped" for `ring_attention`, or "contiguous" for `ulysses_attention`.
    """
    _, rank, size = ranks_of(group)
    check_choice("order", order, _ORDERS)
    multiple, meaning = (2 * size, "twice the number of ranks") if order == "zigzag" else (size, "the number of ranks")
    share = _count_tokens(x, dim, multiple, meaning) // size
    return torch.cat([along(x, dim, part) for part in _parts(order, share, rank, size)], dim)


def gather_sequence(x: Tensor, dim: int = 1, *, group: Group = None, order: str = "zigzag") -> Tensor:
    """The whole sequence, on every rank, from each one's part: the inverse of `shard_sequence`. It has no gradient."""
    ranks = ranks_of(group)

    def check() -> tuple[int, str]:
        check_choice("order", order, _ORDERS)
        share = _count_tokens(x, dim, 2 if order == "zigzag" else 1, "its two chunks")
        refuse_gradients({"x": x})
        return share, f"x {list(x.shape)} of {x.dtype} with dim={dim % x.ndim} in {order} order"

    share = ranks.agree(x, check)
    shape = list(x.shape)
    shape[dim] *= ranks.size
    whole = x.new_empty(shape)
    for rank, theirs in enumerate(ranks.gather(x)):
        parts = _parts(order, share, rank, ranks.size)
        for part, tokens in zip(parts, theirs.tensor_split(len(parts), dim), strict=True):
            along(whole, dim, part).copy_(tokens)
    return whole


def _parts(order: str, share: int, rank: int, size: int) -> list[slice]:
    """Where a rank's `share` tokens lie in the whole sequence."""
    if order == "striped":
        return [slice(rank, None, size)]
    chunk, chunks = (share // 2, chunks_of(rank, size)) if order == "zigzag" else (share, [rank])
    return [slice(index * chunk, (index + 1) * chunk) for index in chunks]


def _count_tokens(x: object, dim: int, multiple: int, meaning: str) -> int:
    if not isinstance(x, Tensor):
        raise wrong_type("x", x, "a torch.Tensor")
    if integer("dim", dim, least=-x.ndim) >= x.ndim:
        raise ValueError(f"dim is {dim}; it must be an axis of x, which has shape {list(x.shape)}")
    if (tokens := x.shape[dim]) % multiple:
        raise ValueError(f"x has {tokens} tokens along dim {dim}; that must be a multiple of {multiple}, {meaning}")
    return tokens
