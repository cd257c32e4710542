"""Reads and writes rows in DeepSeek's FP8 formats."""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.problem.dsv4.formats import ROPE_DIM, RowFormat
from rapt.problem.tensors import FP8


class _Fields(NamedTuple):
    """Views of a pool, each uint8 [pages, page_size, bytes]."""

    values: Tensor
    scales: Tensor
    rope: Tensor


def _fields(pool: Tensor, form: RowFormat) -> _Fields:
    pages, page_size, _ = pool.shape

    def field(offset: int, stride: int, size: int) -> Tensor:
        return pool.as_strided((pages, page_size, size), (pool.stride(0), stride, 1), pool.storage_offset() + offset)

    return _Fields(
        field(0, form.row_stride, form.fp8_dim),
        field(form.scales_offset(page_size), form.scale_stride, form.groups * form.scale_bytes),
        field(form.rope_offset, form.row_stride, ROPE_DIM * torch.bfloat16.itemsize),
    )


def read_rows(pool: Tensor, form: RowFormat, index: Tensor) -> Tensor:
    """fp32 [*index.shape, dim]. Every index is a row of the pool."""
    page, row = index // pool.shape[1], index % pool.shape[1]
    values, scales, rope = (field[page, row].contiguous() for field in _fields(pool, form))
    scales = (scales if form.scale_bytes == 4 else scales.int() << 23).view(torch.float32)
    scaled = values.view(FP8).float().unflatten(-1, (form.groups, form.group)) * scales[..., None]
    return torch.cat((scaled.flatten(-2), rope.view(torch.bfloat16).float()), -1)
