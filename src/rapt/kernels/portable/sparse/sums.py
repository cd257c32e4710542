"""The sums of the listed rows' gradients: in fp32, or in fixed point with a scale for each row."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Opaque, Pointer, opaque, reveal
from rapt.kernels.common.numbers import narrow
from rapt.kernels.common.sparse_tiling import SparseSums, head_tiles
from rapt.kernels.common.tiling import BlockConfig
from rapt.kernels.portable.blocks import held_columns
from rapt.problem.arithmetic import ceil_div
from rapt.problem.sparse import SparseProblem, pool_rows
from rapt.runtime.launch import launch_kernel

_ELEMENTS = 2048
_INFINITY_BITS = tl.constexpr(0x7F800000)


class Sums(NamedTuple):
    data: Pointer
    bounds: Pointer | None  # None for sums in fp32
    bits: Opaque  # of one term's magnitude, so few that the sum of all terms fits int64


def sums_record(problem: SparseProblem, blocking: BlockConfig, scratch: SparseSums) -> Sums:
    terms = problem.entries * head_tiles(problem, blocking)
    return Sums(scratch.kv, scratch.bounds, opaque(62 - terms.bit_length()))


@triton.jit
def bound_rows(sums: Sums, index: tl.tensor, real: tl.tensor, terms: tl.tuple) -> None:
    """Raises each row's bound to its largest term. As integers, magnitudes keep their order, and NaN is highest."""
    for chunk in tl.static_range(len(terms)):
        magnitudes = terms[chunk].to(tl.int32, bitcast=True) & 0x7FFFFFFF
        tl.atomic_max(sums.bounds + index, tl.max(magnitudes, 1), real, "relaxed")


@triton.jit
def _power_of_2(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _scaled(values: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """values * 2**exponent in two steps, since the whole factor may lie outside fp32's range."""
    return values * _power_of_2(exponent >> 1) * _power_of_2(exponent - (exponent >> 1))


@triton.jit
def _fraction_bits(sums: Sums, bounds: tl.tensor) -> tl.tensor:
    return reveal(sums.bits) - ((bounds >> 23) - 126)


@triton.jit
def add_rows(sums: Sums, index: tl.tensor, real: tl.tensor, terms: tl.tuple, K: tl.constexpr) -> None:
    columns = held_columns(K)
    if sums.bounds is not None:
        exponent = _fraction_bits(sums, tl.load(sums.bounds + index, real, 0))[:, None]
    for chunk in tl.static_range(len(terms)):
        pointers = sums.data + index.to(tl.int64)[:, None] * K.DIM + columns[chunk][None, :]
        term = terms[chunk]
        if sums.bounds is not None:
            term = _scaled(term, exponent).to(tl.int64)
        tl.atomic_add(pointers, term, real[:, None] & (columns[chunk] < K.DIM)[None, :], "relaxed")


@triton.jit(do_not_specialize=["first_row", "rows"])
def sparse_round(
    sums: Sums, result: tl.tensor, first_row: tl.tensor, rows: tl.tensor, DIM: tl.constexpr, ELEMENTS: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    stored = at < rows.to(tl.int64) * DIM
    values = tl.load(sums.data + first_row.to(tl.int64) * DIM + at, stored, 0).to(tl.float32)
    if sums.bounds is not None:
        bounds = tl.load(sums.bounds + first_row + at // DIM, stored, 0)
        values = tl.where(bounds < _INFINITY_BITS, _scaled(values, -_fraction_bits(sums, bounds)), float("nan"))
    tl.store(result + at, narrow(values, result.dtype.element_ty), stored)


def launch_rounding(sums: Sums, d_kv: Tensor, d_extra_kv: Tensor | None) -> None:
    """Rounds the sums into the two gradients, which are contiguous."""
    for result, first_row in ((d_kv, 0), (d_extra_kv, pool_rows(d_kv))):
        if result is not None and result.numel():
            grid, sizes = (ceil_div(result.numel(), _ELEMENTS),), (pool_rows(result), result.shape[-1], _ELEMENTS)
            launch_kernel(sparse_round, grid, sums, result, first_row, *sizes, enable_fp_fusion=False)
