"""RMS norm and rotary embedding. All but `norm_rope`, which works in place, can be differentiated."""

import math

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from rapt.problem.dsv4.records import NormRope
from rapt.reference.dsv4.quantise import rounded


def rotations_at(positions: Tensor, turns: Tensor) -> Tensor:
    """fp32 [..., 2, rotary / 2]: cosines, then sines."""
    angles = (positions.long()[..., None] * turns).float() * (math.tau / 2**64)
    return torch.stack((angles.cos(), angles.sin()), -2)


def rotate(x: Tensor, rotations: Tensor, sign: int = 1) -> Tensor:
    """Turns each pair of the last columns."""
    cos, sin = rotations[..., 0, :], rotations[..., 1, :] * sign
    kept, turned = x.split((x.shape[-1] - 2 * cos.shape[-1], 2 * cos.shape[-1]), -1)
    a, b = turned.float().unflatten(-1, (cos.shape[-1], 2)).unbind(-1)
    return torch.cat((kept, torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2).to(x.dtype)), -1)


def normalise(x: Tensor, gamma: Tensor | None, eps: float) -> Tensor:
    """In fp32."""
    return rms_norm(x.float(), x.shape[-1:], None if gamma is None else gamma.float(), eps)


def norm_rope(call: NormRope) -> None:
    for x, normalised, gamma, sign, rounding in call.vectors:
        result = normalise(x, gamma, call.eps) if normalised else x
        result = rotate(result, call.rotations[:, None], sign) if sign else result
        x.copy_(rounded(result.to(x.dtype), rounding, 2 * call.rotations.shape[2]))
