"""The sums of the listed rows' gradients: in fp32, or in fixed point with a scale for each row.

Many tokens add to one row, in no fixed order. For the same bits every run, a first pass finds the largest magnitude
that goes to each row, and the second adds in fixed point below it: neither a maximum nor a sum of integers depends on
order.
"""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Opaque, Pointer, opaque, reveal
from rapt.kernels.common.numbers import narrow
from rapt.kernels.common.sparse_tiling import SparseSums, head_tiles
from rapt.kernels.common.stats import Stats
from rapt.kernels.common.tiling import BlockConfig
from rapt.kernels.passes import backward_sinks
from rapt.problem.arithmetic import ceil_div
from rapt.problem.sparse import SparseOperands, SparseProblem, pool_rows
from rapt.runtime.launch import launch_kernel

_ELEMENTS = 2048
_INFINITY_BITS = tl.constexpr(0x7F800000)


class Sums(NamedTuple):
    data: Pointer
    bounds: Pointer | None  # None for sums in fp32
    bits: Opaque  # of one term's magnitude, so few that the sum of all terms fits int64


@triton.jit
def magnitudes(terms: tl.tensor) -> tl.tensor:
    """As integers, which keep their order, and among which NaN is highest."""
    return terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def power_of_2(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _scaled(values: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """values * 2**exponent in two steps, since the whole factor may lie outside fp32's range."""
    return values * power_of_2(exponent >> 1) * power_of_2(exponent - (exponent >> 1))


@triton.jit
def fraction_bits(sums: Sums, bounds: tl.tensor) -> tl.tensor:
    return reveal(sums.bits) - ((bounds >> 23) - 126)


@triton.jit
def fixed_point(terms: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return _scaled(terms, exponent).to(tl.int64)


@triton.jit
def interleave(terms: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Reorders an accumulator's columns, of which four threads have two each in turn, so that they have RUN each."""
    if RUN == 4:
        runs = terms.reshape([terms.numel // 16, 2, 4, 2]).permute([0, 2, 1, 3]).reshape(terms.shape)
    else:
        runs = terms.reshape([terms.numel // 8, 4, 2]).permute([0, 2, 1]).reshape(terms.shape)
    return runs


@triton.jit
def _in_order(runs: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Undoes `interleave`."""
    if RUN == 4:
        terms = runs.reshape([runs.numel // 16, 4, 2, 2]).permute([0, 2, 1, 3]).reshape(runs.shape)
    else:
        terms = runs.reshape([runs.numel // 8, 2, 4]).permute([0, 2, 1]).reshape(runs.shape)
    return terms


@triton.jit(do_not_specialize=["first_row", "rows"])
def sparse_round(
    sums: Sums,
    result: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    DIM: tl.constexpr,
    ELEMENTS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    stored = at < rows.to(tl.int64) * DIM
    values = tl.load(sums.data + first_row.to(tl.int64) * DIM + at, stored, 0)
    if INTERLEAVED:
        values = _in_order(values, 4 if sums.bounds is None else 1)
    values = values.to(tl.float32)
    if sums.bounds is not None:
        bounds = tl.load(sums.bounds + first_row + at // DIM, stored, 0)
        values = tl.where(bounds < _INFINITY_BITS, _scaled(values, -fraction_bits(sums, bounds)), float("nan"))
    tl.store(result + at, narrow(values, result.dtype.element_ty), stored)


def _round(sums: Sums, d_kv: Tensor, d_extra_kv: Tensor | None, interleaved: bool) -> None:
    """Rounds the sums into the two gradients, which are contiguous."""
    for result, first_row in ((d_kv, 0), (d_extra_kv, pool_rows(d_kv))):
        if result is not None and result.numel():
            grid, sizes = (ceil_div(result.numel(), _ELEMENTS),), (pool_rows(result), result.shape[-1], _ELEMENTS)
            launch_kernel(sparse_round, grid, sums, result, first_row, *sizes, interleaved, enable_fp_fusion=False)


def launch(
    launch_pass: Callable[[Sums, Stats, bool], None],
    problem: SparseProblem,
    blocking: BlockConfig,
    scratch: SparseSums,
    operands: SparseOperands,
    interleaved: bool = False,
) -> None:
    """A whole backward pass, around a kernel that finds only the bounds, or else all but the sinks' gradient.

    With `interleaved`, the kernel leaves its sums in the order of `interleave`.
    """
    gradients = operands.gradients
    assert gradients is not None
    terms = problem.entries * head_tiles(problem, blocking)
    sums = Sums(scratch.kv, scratch.bounds, opaque(62 - terms.bit_length()))
    stats = Stats(scratch.stats, opaque(problem.heads), opaque(problem.tokens), opaque(0))
    scratch.kv.zero_()
    if scratch.bounds is not None:
        scratch.bounds.zero_()
        launch_pass(sums, stats, True)
    launch_pass(sums, stats, False)
    _round(sums, gradients.kv, gradients.extra_kv, interleaved)
    if gradients.sinks is not None:
        backward_sinks.launch_on_stats(problem.heads, stats, operands.inputs.sinks, gradients.sinks)
