"""Quantises rows in groups of columns, each with a power of two for its scale."""

import torch
from torch import Tensor

from rapt.problem.dsv4.formats import LEAST_MAGNITUDE
from rapt.problem.tensors import FP8


def _scaled(x: Tensor, group: int, top: float, least: float) -> tuple[Tensor, Tensor]:
    """fp32 [..., groups, group] within `top`, and the groups' scales. Neither format has infinity: it becomes NaN."""
    groups = x.float().unflatten(-1, (x.shape[-1] // group, group)).nan_to_num(torch.nan, torch.nan, torch.nan)
    largest = groups.abs().nan_to_num(0.0).amax(-1, keepdim=True).clamp(min=least)
    # The next power of two, by a carry out of the mantissa. In fp64 no quotient is rounded across one.
    scales = (((largest.double() / top).view(torch.int64) + (2**52 - 1)) >> 52 << 52).view(torch.float64).float()
    return groups / scales, scales


def to_fp8(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """e4m3 in the shape of x, and fp32 [..., groups]."""
    groups, scales = _scaled(x, group, torch.finfo(FP8).max, LEAST_MAGNITUDE)
    return groups.flatten(-2).to(FP8), scales[..., 0]
