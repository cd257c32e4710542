"""Reads and writes rows in DeepSeek's FP8 formats."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rapt.problem.dsv4.formats import FORMATS, ROPE_DIM, RowFormat
from rapt.problem.dsv4.records import RowWrite
from rapt.problem.tensors import FP8
from rapt.reference.dsv4.quantise import saturated, to_fp8
from rapt.reference.rows import write_rows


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
        field(form.scales_offset(page_size), form.scale_stride, form.all_scales_bytes),
        field(form.rope_offset, form.row_stride, ROPE_DIM * torch.bfloat16.itemsize),
    )


def read_rows(pool: Tensor, form: RowFormat, index: Tensor) -> Tensor:
    """fp32 [*index.shape, dim]. Every index is a row of the pool."""
    page, row = index // pool.shape[1], index % pool.shape[1]
    values, scales, rope = (field[page, row].contiguous() for field in _fields(pool, form))
    scales = (scales if form.scale_bytes == 4 else scales[..., : form.groups].int() << 23).view(torch.float32)
    scaled = values.view(FP8).float().unflatten(-1, (form.groups, form.group)) * scales[..., None]
    return torch.cat((scaled.flatten(-2), rope.view(torch.bfloat16).float()), -1)


def write_fp8_rows(call: RowWrite) -> None:
    form, (pages, page_size, _) = FORMATS[call.kv_format], call.kv.shape
    slots = torch.arange(len(call.rows), device=call.kv.device) if call.slots is None else call.slots.long()
    values, scales = to_fp8(call.rows[:, : form.fp8_dim], form.group)
    if form.scale_bytes == 1:
        scales = pad(scales.view(torch.int32) >> 23, (0, form.all_scales_bytes - form.groups)).to(torch.uint8)
    parts = values, scales, saturated(call.rows[:, form.fp8_dim :], 7).bfloat16()
    wanted = (slots >= 0) & (slots < pages * page_size)
    for field, part in zip(_fields(call.kv, form), parts, strict=True):
        write_rows(field, slots // page_size, slots % page_size, part.contiguous().view(torch.uint8), wanted)
