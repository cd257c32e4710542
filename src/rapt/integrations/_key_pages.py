"""Packed keys as a paged cache, since only paged calls can be batch-invariant."""

import torch
from torch import Tensor


def as_key_pages(k: Tensor, v: Tensor, offsets: Tensor, longest: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views with pages of one key, their table and the lengths. A sequence longer than `longest` gets NaN."""
    table = offsets[:-1, None] + torch.arange(longest, dtype=offsets.dtype, device=offsets.device)
    return k[:, None], v[:, None], table, offsets.diff()
