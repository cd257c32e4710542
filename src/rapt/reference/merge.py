"""Merges attention results over disjoint keys."""

import math
from collections.abc import Sequence

import torch

from rapt.problem.merge import Part


def _stacked_lses(parts: Sequence[Part]) -> torch.Tensor:
    """[parts, ...], with -inf wherever a part is empty. FlashAttention-2 marks such a row with +inf."""
    lses = torch.stack([part.lse for part in parts])
    return lses.masked_fill(lses == math.inf, -math.inf)


def merge(parts: Sequence[Part], result: Part) -> None:
    lses = _stacked_lses(parts)
    peak = lses.amax(0)
    weights = (lses - peak.masked_fill(peak == -math.inf, 0)).exp()
    total = weights.sum(0)
    weighted = torch.zeros_like(result.out, dtype=torch.float32)
    for part, lse, weight in zip(parts, lses, weights, strict=True):
        # An empty part's output may hold anything, and a zero weight does not hide a NaN.
        weighted += weight[..., None] * part.out.float().masked_fill((lse == -math.inf)[..., None], 0)
    result.out.copy_(weighted / total.masked_fill(total == 0, 1)[..., None])
    result.lse.copy_(peak + total.log())


def differentiate_merge(parts: Sequence[Part], incoming: Part) -> list[Part]:
    """Each part's gradients, from the result's. Every back end uses this."""
    lses = _stacked_lses(parts)
    empty = lses == -math.inf
    dead = empty.all(0)
    weights = lses.masked_fill(dead, 0).softmax(0)
    grad_out = incoming.out.float().masked_fill(dead[..., None], 0)
    # How fast the loss grows with each part's weight. Their mean stands in for the merged output, which was rounded.
    # A row with only a sink has an output of 0, and NaN in its gradient must not reach the sink.
    gains = torch.stack([(grad_out * part.out).masked_fill(part.out == 0, 0).sum(-1) for part in parts])
    gains = gains.masked_fill(empty, 0)
    grad_lses = (weights * (gains - (weights * gains).sum(0) + incoming.lse)).masked_fill(empty, 0)
    return [
        Part((weight[..., None] * grad_out).to(part.out.dtype), grad_lse)
        for part, weight, grad_lse in zip(parts, weights, grad_lses, strict=True)
    ]
