"""The roundings of 8-bit attention, applied to fp32 numbers. `kernels.passes.quantize` gives the reasons for them.

Keys and values have the axes [requests, kv_heads, keys, dim].
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from rapt.problem.eight_bit import BLOCK_KEYS, LEAST_MAGNITUDE, ROTATED_COLUMNS, SAMPLED_KEYS, quantized_width
from rapt.problem.spec import Operands, Problem
from rapt.problem.tensors import FP8
from rapt.reference import blocks
from rapt.reference.tiling import Tile, seen_keys

# The weights of this many keys share a scale, as in the kernel's usual tile.
_WEIGHT_KEYS = 64


class Quantizer:
    """Rounds the queries, keys and values of one tile's requests."""

    def __init__(self, problem: Problem, operands: Operands, tile: Tile) -> None:
        self._problem, self._mask, self._tile = problem, operands.mask, tile
        self._first, self._end = seen_keys(problem.window, tile)
        # Evenly spaced among the keys that count, from the first to the last.
        stored = range(max(int(self._end.max()), 1) if tile.real.is_cpu else problem.kv_rows)
        places = self._counts(blocks.indices(stored, tile))[:, 0, :, 0].cumsum(1)
        ranks = blocks.indices(range(SAMPLED_KEYS), tile) * (places[:, -1:] - 1).clamp(min=0) // (SAMPLED_KEYS - 1)
        sampled = torch.searchsorted(places, ranks, right=True)
        k, v = (x.where(self._counts(sampled), 0) for x in blocks.load_keys(problem, operands, tile, sampled))
        self._k_mean, v_mean = k.mean(2, keepdim=True), v.mean(2, keepdim=True)
        ratios = v / v_mean
        self.v_mean = v_mean.where((ratios.square().mean(2, keepdim=True) < 2) & (ratios[:, :, :1] > 0.5), 0)

    def _counts(self, key: Tensor) -> Tensor:
        """[requests, 1, keys, 1]: whether a key may affect means and scales."""
        counts = (self._first <= key) & (key < self._end)
        if self._mask is not None and self._problem.has_key_mask:
            counts &= self._mask[self._tile.requests[:, None], 0, 0, key.clamp(max=self._problem.kv_rows - 1)]
        return counts[:, None, :, None]

    def queries(self, q: Tensor) -> Tensor:
        """With one more column, which holds the product with the keys' mean."""
        rotated = _rotate(q)
        offset = (q * self._k_mean[:, :, None]).sum(-1, keepdim=True)
        return torch.cat([_round_to_int8(rotated, rotated.abs().amax(-1, keepdim=True)), offset], -1)

    def keys(self, k: Tensor, block: range) -> Tensor:
        """With a column of ones."""
        rotated = _rotate((k - self._k_mean).where(self._counts(blocks.indices(block, self._tile)), 0))
        groups = rotated.unflatten(2, (-1, BLOCK_KEYS // 8, 4, 2))
        return pad(_round_to_int8(groups, groups.abs().amax((3, 5, 6), keepdim=True)).flatten(2, 5), (0, 1), value=1)

    def values(self, v: Tensor, block: range) -> Tensor:
        """Less `v_mean`."""
        centred = (v - self.v_mean).where(self._counts(blocks.indices(block, self._tile)), 0)
        groups = centred.unflatten(2, (-1, BLOCK_KEYS))
        return _round_to_fp8(groups, groups.abs().amax((3, 4), keepdim=True), 448).flatten(2, 3)


def round_weights(weights: Tensor) -> Tensor:
    groups = weights.unflatten(-1, (-1, _WEIGHT_KEYS))
    return _round_to_fp8(groups, groups.amax(-1, keepdim=True), 256).flatten(-2)


def _rotate(x: Tensor) -> Tensor:
    width = quantized_width(x.shape[-1])
    size = min(width, ROTATED_COLUMNS)
    row = torch.arange(size, device=x.device)[:, None]
    bits = (row & row.T) ^ (row & (row >> 3))
    signs = 1 - 2 * (sum([bits >> bit for bit in range(1, size.bit_length())], bits) & 1)
    return (pad(x, (0, width - x.shape[-1])).unflatten(-1, (-1, size)) @ (signs / math.sqrt(size)).to(x.dtype)).flatten(
        -2
    )


def _round_to_int8(x: Tensor, largest: Tensor) -> Tensor:
    scale = largest.clamp(min=LEAST_MAGNITUDE) / 127
    return (x / scale).round() * scale


def _round_to_fp8(x: Tensor, largest: Tensor, top: int) -> Tensor:
    scale = largest.clamp(min=LEAST_MAGNITUDE) / top
    return (x / scale).to(FP8).float() * scale
