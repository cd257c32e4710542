"""The balanced order of a sequence among ranks.

It is cut into two chunks for each rank. A rank holds one counted from the start and the same one counted from the end,
so that under a causal mask all ranks have the same work at every step of the ring.
"""

import torch
from torch import Tensor

from rapt.distributed.ranks import Group, ranks_of
from rapt.problem.scalars import integer, wrong_type
from rapt.problem.tensors import refuse_gradients


def chunks_of(rank: int, size: int) -> tuple[int, int]:
    return rank, 2 * size - 1 - rank


def shard_sequence(x: Tensor, dim: int = 1, *, group: Group = None) -> Tensor:
    """This rank's part of a whole sequence, in the order that `ring_attention` takes. Nothing is exchanged.

    Args:
        x: Any tensor with a token axis, such as token ids, positions or labels. It is differentiable.
        dim: That axis. Its length must be a multiple of twice the group's size.
        group: A process group; the default one if None.
    """
    ranks = ranks_of(group)
    chunk = _chunk_length(x, dim, 2 * ranks.size, "twice the number of ranks")
    return torch.cat([x.narrow(dim, index * chunk, chunk) for index in chunks_of(ranks.rank, ranks.size)], dim)


def gather_sequence(x: Tensor, dim: int = 1, *, group: Group = None) -> Tensor:
    """The whole sequence, on every rank, from each one's part: the inverse of `shard_sequence`. It has no gradient."""
    ranks = ranks_of(group)

    def check() -> tuple[int, str]:
        chunk = _chunk_length(x, dim, 2, "its two chunks")
        refuse_gradients({"x": x})
        return chunk, f"x {list(x.shape)} of {x.dtype} with dim={dim % x.ndim}"

    chunk = ranks.agree(x, check)
    parts = ranks.gather(x)
    early, late = ([part.narrow(dim, start, chunk) for part in parts] for start in (0, chunk))
    return torch.cat(early + late[::-1], dim)


def _chunk_length(x: object, dim: int, chunks: int, meaning: str) -> int:
    if not isinstance(x, Tensor):
        raise wrong_type("x", x, "a torch.Tensor")
    if integer("dim", dim, least=-x.ndim) >= x.ndim:
        raise ValueError(f"dim is {dim}; it must be an axis of x, which has shape {list(x.shape)}")
    if x.shape[dim] % chunks:
        raise ValueError(f"x has {x.shape[dim]} tokens along dim {dim}; that must be a multiple of {chunks}, {meaning}")
    return x.shape[dim] // chunks
