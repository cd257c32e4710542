"""Between a batch of one stored length and the same tokens packed along one axis."""

import torch
from torch import Tensor

from rapt.integrations._flash.arguments import Result


def even_offsets(batch: Tensor) -> Tensor:
    """Those of a [batch, tokens, ...] tensor once its first two axes are flattened."""
    return torch.arange(batch.shape[0] + 1, device=batch.device) * batch.shape[1]


def flattens_in_place(*batches: Tensor) -> bool:
    return all(1 in x.shape[:2] or x.stride(0) == x.shape[1] * x.stride(1) for x in batches)


def shaped_like(q: Tensor, packed: Result) -> Result:
    out, lse = packed
    return out.unflatten(0, q.shape[:-2]), None if lse is None else lse.unflatten(0, q.shape[:-2])


def owners(offsets: Tensor, tokens: int) -> Tensor:
    """Each packed token's sequence, in a batch of at least one. A token outside the offsets gets the nearest."""
    token = torch.arange(tokens, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets[1:-1].contiguous(), token, right=True)
