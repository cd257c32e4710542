"""Merges attention results over disjoint keys. The parts are read where they lie, through their own strides."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.problem.arithmetic import ceil_div, next_power_of_2
from rapt.problem.merge import Part
from rapt.runtime.launch import launch_kernel

TILE_ELEMENTS = 1024


class PartView(NamedTuple):
    """A part's leading axes are listed innermost first."""

    out: Tensor
    lse: Tensor
    out_strides: tuple[int, ...]
    lse_strides: tuple[int, ...]
    column_stride: int


@triton.jit
def _row_offsets(row: tl.tensor, inner_sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = tl.zeros_like(row)
    for axis in tl.static_range(len(inner_sizes)):
        offset += row % inner_sizes[axis] * strides[axis]
        row = row // inner_sizes[axis]
    return offset + row * strides[len(inner_sizes)]


@triton.jit
def _out_pointers(part: tl.tuple, row: tl.tensor, column: tl.tensor, inner_sizes: tl.tuple) -> tl.tensor:
    return part.out + _row_offsets(row, inner_sizes, part.out_strides)[:, None] + column[None, :] * part.column_stride


@triton.jit
def _load_lse(part: tl.tuple, row: tl.tensor, real: tl.tensor, inner_sizes: tl.tuple) -> tl.tensor:
    lse = tl.load(part.lse + _row_offsets(row, inner_sizes, part.lse_strides), real, -float("inf"))
    return tl.where(lse == float("inf"), -float("inf"), lse)  # FlashAttention-2's mark of an empty row


@triton.jit(do_not_specialize=["rows"])
def merge_kernel(
    parts: tl.tuple,
    result: tl.tuple,
    inner_sizes: tl.tuple,
    rows: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = row < rows

    row_max = tl.full([ROWS], -float("inf"), tl.float32)
    for index in tl.static_range(len(parts)):
        row_max = tl.maximum(row_max, _load_lse(parts[index], row, real, inner_sizes))
    finite_max = tl.where(row_max == -float("inf"), 0.0, row_max)
    row_sum = tl.zeros([ROWS], tl.float32)
    for index in tl.static_range(len(parts)):
        row_sum += tl.exp(_load_lse(parts[index], row, real, inner_sizes) - finite_max)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)

    for first_column in range(0, DIM, COLUMNS):
        column = first_column + tl.arange(0, COLUMNS).to(tl.int64)
        inside = real[:, None] & (column < DIM)[None, :]
        merged = tl.zeros([ROWS, COLUMNS], tl.float32)
        for index in tl.static_range(len(parts)):
            lse = _load_lse(parts[index], row, real, inner_sizes)
            # An empty part's output may hold anything, and a zero weight does not hide a NaN.
            held = inside & (lse != -float("inf"))[:, None]
            out = tl.load(_out_pointers(parts[index], row, column, inner_sizes), held, 0.0)
            merged += (tl.exp(lse - finite_max) / row_sum)[:, None] * out.to(tl.float32)
        # The result may be one of the parts, so every warp must have read these elements before any writes them.
        tl.debug_barrier()
        tl.store(_out_pointers(result, row, column, inner_sizes), merged.to(result.out.dtype.element_ty), inside)
    tl.store(result.lse + _row_offsets(row, inner_sizes, result.lse_strides), row_max + tl.log(row_sum), real)


def merge(parts: Sequence[Part], result: Part) -> None:
    """`result`, which is not empty, may be one of the parts."""
    sizes, axes = _coalesce([tensor for part in (*parts, result) for tensor in part], result.lse.shape)
    rows, dim = result.lse.numel(), result.out.shape[-1]
    columns = min(next_power_of_2(dim), TILE_ELEMENTS)
    tile_rows = TILE_ELEMENTS // columns
    launch_kernel(
        merge_kernel,
        (ceil_div(rows, tile_rows),),
        tuple(_view(part, axes) for part in parts),
        _view(result, axes),
        sizes[:-1],
        rows,
        DIM=dim,
        ROWS=tile_rows,
        COLUMNS=columns,
        num_warps=4,
        enable_fp_fusion=True,
    )


def _coalesce(tensors: Sequence[Tensor], shape: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
    """Joins the leading axes that all tensors step through as one, so that contiguous parts need no division.

    Returns the joined axes' sizes, innermost first, and for each the original axis that has its stride.
    """
    sizes: list[int] = []
    axes: list[int] = []
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            continue
        if axes and all(tensor.stride(axis) == tensor.stride(axes[-1]) * sizes[-1] for tensor in tensors):
            sizes[-1] *= shape[axis]
        else:
            sizes.append(shape[axis])
            axes.append(axis)
    return tuple(sizes), axes


def _view(part: Part, axes: Sequence[int]) -> PartView:
    out, lse = part
    # A single row has no axes. It borrows the strides of contiguous rows, and with them their compiled kernel.
    out_strides = tuple(out.stride(axis) for axis in axes) or (out.shape[-1],)
    lse_strides = tuple(lse.stride(axis) for axis in axes) or (1,)
    return PartView(out, lse, out_strides, lse_strides, out.stride(-1))
