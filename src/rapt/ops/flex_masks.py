"""Reads PyTorch's `BlockMask`."""

from typing import Any

import torch
from torch import Tensor

from rapt.ops.block_mask import marked
from rapt.ops.cells import cells_of_states
from rapt.ops.functions import lower
from rapt.problem.arithmetic import ceil_div
from rapt.problem.functions.code import PARTIAL, WHOLE, Cells


def flex_cells(block_mask: Any) -> Cells:
    """Its indices are top-left, whatever the call's alignment. It is read anew at each call, as it can be changed."""
    (q_len, kv_len), block = block_mask.seq_lengths, block_mask.BLOCK_SIZE
    shape = ceil_div(q_len, block[0]), ceil_div(kv_len, block[1])
    states = _states(block_mask.kv_num_blocks, block_mask.kv_indices, shape, PARTIAL)
    if block_mask.full_kv_num_blocks is not None:
        states = states.maximum(_states(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, shape, WHOLE))
    partial = lower("block_mask's mask_mod", block_mask.mask_mod, states.device, shifted=False)
    return cells_of_states(states, block, q_len, kv_len, partial)


def _states(counts: Tensor, indices: Tensor, shape: tuple[int, int], state: int) -> Tensor:
    if counts.shape[-1] < shape[0]:
        raise ValueError(f"block_mask has {counts.shape[-1]} rows of blocks; its queries need {shape[0]}")
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    states = marked(torch.where(is_listed, indices, -1), shape[1], state)
    return states[(None,) * (4 - states.ndim)][:, :, : shape[0]]
