"""Sparse attention as one would first write it in Triton: the baseline for Rapt's kernels."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _sparse_kernel(
    q: tl.tensor,
    kv: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    listed: tl.tensor,
    scale: tl.tensor,
    ALL_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    token = tl.program_id(1)
    head, column = tl.program_id(0) * HEADS + tl.arange(0, HEADS), tl.arange(0, DIM)
    place = (token.to(tl.int64) * ALL_HEADS + head)[:, None] * DIM + column[None, :]
    queries = tl.load(q + place)
    sums, total = tl.zeros([HEADS, DIM], tl.float32), tl.zeros([HEADS], tl.float32)
    highest = total - float("inf")
    for start in tl.range(0, listed, ROWS):
        index = tl.load(indices + token * listed + start + tl.arange(0, ROWS))
        real = index >= 0
        rows = tl.load(kv + index.to(tl.int64)[:, None] * DIM + column[None, :], real[:, None], 0.0)
        scores = tl.where(real[None, :], tl.dot(queries, rows.T) * scale, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        total, highest = total * decay + tl.sum(weights, 1), new_highest
        sums = tl.dot(weights.to(queries.dtype), rows, sums * decay[:, None])
    tl.store(out + place, sums / total[:, None])


def sparse_attention(q: Tensor, kv: Tensor, indices: Tensor, heads: int, rows: int, warps: int, stages: int) -> Tensor:
    """Tensors are contiguous, `heads` and `rows` divide q's and a list's, and each list starts with a real row."""
    tokens, all_heads, dim = q.shape
    out, scale = torch.empty_like(q), dim**-0.5 * math.log2(math.e)
    _sparse_kernel[(all_heads // heads, tokens)](
        q,
        kv,
        indices,
        out,
        indices.shape[1],
        scale,
        all_heads,
        heads,
        rows,
        dim,
        num_warps=warps,
        num_stages=stages,
        enable_fp_fusion=True,
    )
    return out
