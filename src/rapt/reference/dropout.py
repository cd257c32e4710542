"""The kernels' dropout generator in tensor operations, so that every back end drops the same elements.

PyTorch has little arithmetic on uint32. Sums and products of int32 have the same bits, so only shifts need care.
"""

import torch
from torch import Tensor

from rapt.problem.spec import Problem, dropout_threshold
from rapt.reference.blocks import indices, split_heads
from rapt.reference.tiling import Tile


def dropout_factors(problem: Problem, seed: Tensor, tile: Tile, block: range) -> Tensor:
    """What each weight is multiplied by, [requests, kv_heads, group, rows, keys]: 0, or 1 / (1 - p) if it is kept."""
    request = tile.requests[:, None, None, None]
    head = indices(range(problem.heads), tile)[:, None, None]
    token = indices(tile.rows, tile)[:, None]
    rows = _absorb(_absorb(_absorb(seed[0], request) ^ seed[1], head), token)
    columns = _absorb(_absorb(seed[2], request) ^ seed[3], indices(block, tile))
    kept = _shift_right((rows | 1) * (columns | 1), 2) >= dropout_threshold(problem.dropout_p)
    return split_heads(problem, kept.float().mul_(1 / (1 - problem.dropout_p)))


def _absorb(state: Tensor, counter: Tensor) -> Tensor:
    return _mix(state + counter.to(torch.int32) * _signed(0x9E3779B9))


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift_right(bits, 16)) * _signed(0x7FEB352D)
    bits = (bits ^ _shift_right(bits, 15)) * _signed(0x846CA68B)
    return bits ^ _shift_right(bits, 16)


def _shift_right(bits: Tensor, places: int) -> Tensor:
    """Shifts zeros in, where int32 would repeat its sign."""
    return (bits >> places) & (2 ** (32 - places) - 1)


def _signed(word: int) -> int:
    return word - 2**32 if word >= 2**31 else word
