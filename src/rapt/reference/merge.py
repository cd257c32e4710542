"""Merges attention results over disjoint keys."""

import math
from collections.abc import Sequence

import torch

from rapt.problem.merge import Part


def merge(parts: Sequence[Part], result: Part) -> None:
    lses = torch.stack([part.lse for part in parts])
    peak = lses.amax(0)
    weights = (lses - peak.masked_fill(peak == -math.inf, 0)).exp()
    total = weights.sum(0)
    weighted = torch.zeros_like(result.out, dtype=torch.float32)
    for part, weight in zip(parts, weights, strict=True):
        # An empty part's output may hold anything, and a zero weight does not hide a NaN.
        weighted += weight[..., None] * part.out.float().masked_fill((part.lse == -math.inf)[..., None], 0)
    result.out.copy_(weighted / total.masked_fill(total == 0, 1)[..., None])
    result.lse.copy_(peak + total.log())
