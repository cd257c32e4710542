"""DeepSeek's FP8 row formats, as FlashMLA and the engines store them. Host arithmetic only.

A row is e4m3 columns, which share a scale in groups, and then ROPE_DIM columns of bf16. A pool is uint8
[pages, page_size, row_bytes]. Each page is contiguous, and padding may follow it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.problem.memory import VECTOR_BYTES, address, is_fake
from rapt.problem.scalars import check_choice
from rapt.problem.tensors import check_tensor

ROPE_DIM = 64
LEAST_ALIGNMENT = 4  # of a page's start: that of an fp32 scale
# A group's scale is the least power of two that brings its largest magnitude, or else this one, within e4m3's range.
LEAST_MAGNITUDE = 1e-4
# DeepSeek's own numerics: the columns that share a scale in a row's FP8 part, and in the indexer's FP4.
FP8_GROUP, FP4_GROUP = 64, 32
FP4_MAX = 6.0
LEAST_FP4_MAGNITUDE = FP4_MAX * 2.0**-126


class RowFormat(NamedTuple):
    """Sizes and offsets are in bytes. Row r of a page starts at `r * row_stride`, with its e4m3 columns."""

    dim: int
    group: int  # the columns that share a scale
    row_bytes: int  # with its scales
    row_stride: int
    rope_offset: int  # within the row
    scale_bytes: int  # 4: fp32. 1: e8m0, an exponent with a bias of 127.
    scale_stride: int  # from one row's scales to the next one's

    @property
    def fp8_dim(self) -> int:
        return self.dim - ROPE_DIM

    @property
    def groups(self) -> int:
        return self.fp8_dim // self.group

    @property
    def all_scales_bytes(self) -> int:
        """Of one row, with any spare."""
        return self.row_bytes - self.fp8_dim - 2 * ROPE_DIM

    def scales_offset(self, page_size: int) -> int:
        """Within a page, of its first row's scales: they follow that row's e4m3 columns, or else all the rows."""
        return self.fp8_dim if self.row_stride == self.row_bytes else page_size * self.row_stride


FORMATS = {
    "dsv32": RowFormat(576, 128, row_bytes=656, row_stride=656, rope_offset=528, scale_bytes=4, scale_stride=656),
    "dsv4": RowFormat(512, 64, row_bytes=584, row_stride=576, rope_offset=448, scale_bytes=1, scale_stride=8),
}
LAYER_FORMAT = "dsv4"  # of a `Cache` with FP8 pools


def check_format(kv_format: str) -> RowFormat:
    check_choice("kv_format", kv_format, FORMATS)
    return FORMATS[kv_format]


def check_pool(name: str, value: object, kv_format: str, device: torch.device) -> Tensor:
    row_bytes, subject = FORMATS[kv_format].row_bytes, f"with kv_format={kv_format!r}"
    if isinstance(value, Tensor) and value.dtype != torch.uint8:
        raise TypeError(f"{name} has dtype {value.dtype}; {subject} it must be torch.uint8")
    pool = check_tensor(name, value, (torch.uint8,), device)
    if pool.ndim != 3 or pool.shape[2] != row_bytes or pool.shape[1] == 0:
        raise ValueError(f"{name} has shape {list(pool.shape)}; {subject} it must be [pages, page_size, {row_bytes}]")
    pages, page_size, _ = pool.shape
    if pages == 0:
        return pool
    if pool.stride(2) != 1 or (page_size > 1 and pool.stride(1) != row_bytes):
        raise ValueError(f"{name} has strides {list(pool.stride())}; {subject} each page must be contiguous")
    if pages > 1 and pool.stride(0) < page_size * row_bytes:
        raise ValueError(f"{name} has strides {list(pool.stride())}, so its pages of {page_size} rows overlap")
    if not is_fake(pool) and not pages_are_aligned(pool, LEAST_ALIGNMENT):
        raise ValueError(
            f"{name} has strides {list(pool.stride())} and starts {address(pool) % VECTOR_BYTES} bytes past a "
            f"boundary; {subject} each page must start at a multiple of {LEAST_ALIGNMENT} bytes"
        )
    return pool


def pages_are_aligned(pool: Tensor, multiple: int = VECTOR_BYTES) -> bool:
    """If a page starts at a multiple of 16 bytes, so do its rows and their bf16 columns."""
    return address(pool) % VECTOR_BYTES % multiple == 0 and (pool.shape[0] <= 1 or pool.stride(0) % multiple == 0)
