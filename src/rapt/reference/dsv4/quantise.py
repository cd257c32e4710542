"""Quantises rows in groups of columns, each with a power of two for its scale."""

import torch
from torch import Tensor

from rapt.problem.dsv4.formats import FP4_GROUP, FP4_MAX, FP8_GROUP, LEAST_FP4_MAGNITUDE, LEAST_MAGNITUDE
from rapt.problem.dsv4.records import Rounding
from rapt.problem.tensors import FP8


def saturated(x: Tensor, mantissa: int) -> Tensor:
    """x in fp32, with no finite value so large that rounding it to `mantissa` bits would overflow the dtype of x."""
    limit = (2 - 2.0**-mantissa) * 2.0 ** (15 if x.dtype == torch.float16 else 127)
    return torch.where(x.isinf(), x.float(), x.float().clamp(-limit, limit))


def _scaled(x: Tensor, group: int, top: float, least: float) -> tuple[Tensor, Tensor]:
    """fp32 [..., groups, group] within `top`, and the groups' scales. Neither format has infinity: it becomes NaN."""
    groups = x.unflatten(-1, (x.shape[-1] // group, group)).nan_to_num(torch.nan, torch.nan, torch.nan)
    largest = groups.abs().nan_to_num(0.0).amax(-1, keepdim=True).clamp(min=least)
    # The next power of two, by a carry out of the mantissa. In fp64 no quotient is rounded across one.
    scales = (((largest.double() / top).view(torch.int64) + (2**52 - 1)) >> 52 << 52).view(torch.float64).float()
    return groups / scales, scales


def to_fp8(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """e4m3 in the shape of x, and fp32 [..., groups]."""
    groups, scales = _scaled(saturated(x, 3), group, torch.finfo(FP8).max, LEAST_MAGNITUDE)
    return groups.flatten(-2).to(FP8), scales[..., 0]


def rounded(x: Tensor, rounding: Rounding, rotary: int) -> Tensor:
    """x, whose last `rotary` columns are rotated, in its own dtype. The gradient passes "fp8" as if it were exact."""
    if rounding is None:
        return x
    if rounding == "fp4":
        return _round_to_fp4(_hadamard(x.float()).to(x.dtype)).to(x.dtype)
    fixed = x.detach()
    values, scales = to_fp8(fixed[..., :-rotary], FP8_GROUP)
    restored = (values.float() * scales.repeat_interleave(FP8_GROUP, -1)).to(x.dtype)
    return torch.cat((restored, fixed[..., -rotary:]), -1) + (x - fixed)


def _hadamard(x: Tensor) -> Tensor:
    """The orthonormal Walsh-Hadamard transform of the last axis."""
    dim = x.shape[-1]
    for _ in range(dim.bit_length() - 1):
        even, odd = x[..., ::2], x[..., 1::2]
        x = torch.cat((even + odd, even - odd), -1)
    return x * dim**-0.5


def _round_to_fp4(x: Tensor) -> Tensor:
    groups, scales = _scaled(saturated(x, 1), FP4_GROUP, FP4_MAX, LEAST_FP4_MAGNITUDE)
    step = torch.where(groups.abs() < 2, 0.5, torch.where(groups.abs() < 4, 1.0, 2.0))  # between e2m1's values
    return ((groups / step).round() * step * scales).flatten(-2)
