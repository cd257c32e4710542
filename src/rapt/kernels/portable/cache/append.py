"""Writes new tokens to a paged cache. A program takes some heads of one token, for both keys and values."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.numbers import fp8_bits
from rapt.problem.append import Append, CacheWrite, SlotWrite
from rapt.problem.arithmetic import ceil_div, next_power_of_2
from rapt.runtime.launch import launch_kernel

TILE_ELEMENTS = 1024


class WriteView(NamedTuple):
    rows: Tensor
    row_strides: tuple[int, ...]  # token, head, column
    cache: Tensor  # as bytes, if it is FP8
    cache_strides: tuple[int, ...]  # page, slot, head, column
    scale: float | None  # an FP8 cache has this or `scales`
    scales: Tensor | None
    scales_stride: int
    DIM: tl.constexpr
    COLUMNS: tl.constexpr
    MANTISSA: tl.constexpr  # an FP8 cache's bits of it


@triton.jit
def _owner(q_offsets: tl.tensor, stride: tl.tensor, batch: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The last request that starts at or before the token. Bad offsets still give one of the batch."""
    low = tl.full([], 0, tl.int64)
    high = batch.to(tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        started = tl.load(q_offsets + middle * stride) <= token
        low = tl.where(started, middle, low)
        high = tl.where(started, high, middle)
    return low


@triton.jit
def _copy(
    write: tl.tuple, token: tl.tensor, page: tl.tensor, slot: tl.tensor, head: tl.tensor, real: tl.tensor
) -> None:
    column = tl.arange(0, write.COLUMNS).to(tl.int64)[None, :]
    inside = real & (column < write.DIM)
    source = write.row_strides
    values = tl.load(write.rows + token * source[0] + head * source[1] + column * source[2], inside, 0.0)
    if write.scales is not None:
        scales = tl.load(write.scales + head * write.scales_stride, real, 1.0).to(tl.float32)
        values = fp8_bits(tl.div_rn(values.to(tl.float32), scales), write.MANTISSA)
    elif write.scale is not None:
        values = fp8_bits(tl.div_rn(values.to(tl.float32), tl.cast(write.scale, tl.float32)), write.MANTISSA)
    target = write.cache_strides
    tl.store(write.cache + page * target[0] + slot * target[1] + head * target[2] + column * target[3], values, inside)


@triton.jit
def _token_and_heads(KV_HEADS: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    HEAD_BLOCKS: tl.constexpr = (KV_HEADS + HEADS - 1) // HEADS
    program = tl.program_id(0).to(tl.int64)
    return program // HEAD_BLOCKS, (program % HEAD_BLOCKS * HEADS + tl.arange(0, HEADS))[:, None]


# All of these change from step to step, or with how the caller slices its metadata.
@triton.jit(
    do_not_specialize=[
        "table_row_stride",
        "table_column_stride",
        "lens_stride",
        "offsets_stride",
        "batch",
        "tokens",
        "capacity",
        "pages",
    ],
    do_not_specialize_on_alignment=["page_table", "kv_lens", "q_offsets"],
)
def append_kernel(
    writes: tl.tuple,
    page_table: tl.tensor,
    kv_lens: tl.tensor,
    q_offsets: tl.tensor,
    table_row_stride: tl.tensor,
    table_column_stride: tl.tensor,
    lens_stride: tl.tensor,
    offsets_stride: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    pages: tl.tensor,
    WRITES: tl.constexpr,  # Triton 3.6 cannot take the len() of a tuple with a None inside
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    token, head = _token_and_heads(KV_HEADS, HEADS)
    if q_offsets is None:
        request, start, end = token, token, token + 1
    else:
        request = _owner(q_offsets, offsets_stride, batch, token)
        start = tl.load(q_offsets + request * offsets_stride)
        end = tl.minimum(tl.load(q_offsets + (request + 1) * offsets_stride).to(tl.int64), tokens)
    kv_len = tl.load(kv_lens + request * lens_stride).to(tl.int64)

    if (start <= token) & (token < end) & (end - token <= kv_len) & (kv_len <= capacity):
        position = kv_len - (end - token)
        entry = page_table + request * table_row_stride + position // PAGE_SIZE * table_column_stride
        page = tl.load(entry).to(tl.int64)
        if (page >= 0) & (page < pages):
            for index in tl.static_range(WRITES):
                _copy(writes[index], token, page, position % PAGE_SIZE, head, head < KV_HEADS)


@triton.jit(do_not_specialize=["slots_stride", "pages"], do_not_specialize_on_alignment=["slots"])
def write_kernel(
    writes: tl.tuple,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    pages: tl.tensor,
    WRITES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    token, head = _token_and_heads(KV_HEADS, HEADS)
    slot = tl.load(slots + token * slots_stride).to(tl.int64)
    if (slot >= 0) & (slot // PAGE_SIZE < pages):
        for index in tl.static_range(WRITES):
            _copy(writes[index], token, slot // PAGE_SIZE, slot % PAGE_SIZE, head, head < KV_HEADS)


def append(call: Append) -> None:
    """Writes the new rows to their requests' pages. `call` is not empty."""
    rows, cache, _ = call.writes[0]
    batch, table_width = call.page_table.shape
    grid, views, constants = _tiles(call.writes)
    metadata = call.page_table, call.kv_lens, call.q_offsets
    strides = (
        *call.page_table.stride(),
        call.kv_lens.stride(0),
        0 if call.q_offsets is None else call.q_offsets.stride(0),
    )
    sizes = batch, rows.shape[0], table_width * cache.shape[1], cache.shape[0]
    launch_kernel(append_kernel, grid, views, *metadata, *strides, *sizes, **constants)


def write_slots(call: SlotWrite) -> None:
    """Writes the new rows to their slots. `call` is not empty."""
    grid, views, constants = _tiles(call.writes)
    launch_kernel(
        write_kernel, grid, views, call.slots, call.slots.stride(0), call.writes[0].cache.shape[0], **constants
    )


def _tiles(writes: tuple[CacheWrite, ...]) -> tuple[tuple[int], tuple[WriteView, ...], dict[str, Any]]:
    """Either kernel's grid, first argument and keywords."""
    _, page_size, kv_heads, _ = writes[0].cache.shape
    columns = max(next_power_of_2(write.rows.shape[-1]) for write in writes)
    heads = min(next_power_of_2(kv_heads), TILE_ELEMENTS // columns)
    constants = {"WRITES": len(writes), "PAGE_SIZE": page_size, "KV_HEADS": kv_heads, "HEADS": heads}
    grid = (writes[0].rows.shape[0] * ceil_div(kv_heads, heads),)
    return grid, tuple(map(_view, writes)), constants | {"num_warps": 4, "enable_fp_fusion": False}


def _view(write: CacheWrite) -> WriteView:
    rows, cache, scale = write
    scales = scale if isinstance(scale, Tensor) else None
    return WriteView(
        rows,
        rows.stride(),
        cache if scale is None else cache.view(torch.uint8),
        cache.stride(),
        None if isinstance(scale, Tensor) else scale,
        scales,
        0 if scales is None else scales.stride(0),
        tl.constexpr(rows.shape[-1]),
        tl.constexpr(next_power_of_2(rows.shape[-1])),
        tl.constexpr(2 if cache.dtype == torch.float8_e5m2 else 3),
    )
