"""Quantises rows into a pool in one of DeepSeek's FP8 formats. A program takes one row."""

import triton
import triton.language as tl

from rapt.kernels.common.arguments import Table, View, entry, opaque, reveal, table, view
from rapt.kernels.common.sparse_rows import FormatTraits, format_traits, locate_fp8_rows
from rapt.kernels.portable.dsv4.quantise import store_row
from rapt.problem.arithmetic import next_power_of_2
from rapt.problem.dsv4.formats import FORMATS
from rapt.problem.dsv4.records import RowWrite
from rapt.runtime.launch import launch_kernel


@triton.jit
def fp8_rows_kernel(
    rows: View,
    pool: View,
    slots: Table,  # or None
    stored: tl.tensor,
    F: FormatTraits,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = token if slots is None else tl.load(entry(slots, (token,)))
    if (slot >= 0) & (slot < reveal(stored)):
        column = tl.arange(0, COLUMNS).to(tl.int64)[None, :]
        x = tl.load(rows.data + token * rows.strides[0] + column * rows.strides[1], column < DIM, 0.0)
        start, scales = locate_fp8_rows(pool, slot, F, PAGE_SIZE, F.SCALES_OFFSET)
        store_row(x, start, scales, F)


def write_fp8_rows(call: RowWrite) -> None:
    """`call` is not empty."""
    form, (pages, page_size, _) = FORMATS[call.kv_format], call.kv.shape
    launch_kernel(
        fp8_rows_kernel,
        (call.rows.shape[0],),
        view(call.rows),
        view(call.kv),
        table(call.slots),
        opaque(pages * page_size),
        format_traits(form, page_size),
        page_size,
        form.dim,
        next_power_of_2(form.dim),
        num_warps=2,
        enable_fp_fusion=False,
    )
