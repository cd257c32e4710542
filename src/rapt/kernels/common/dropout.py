"""Dropout by a counter-based generator: a pure function of the seed, request, query head, token and key.

Tokens and keys count from the start of their request, so tiling, layout and packing do not change what is dropped.
Each row and each column gets a hashed, odd 32-bit code, and an element takes the top bits of their product, as in
multiply-shift hashing. An odd factor is a bijection, so a row's elements are as independent as the columns' codes, and
the reverse. That costs one multiplication an element, whichever way a tile lies in registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import Opaque, Pointer, Scalar, opaque, reveal
from rapt.problem.spec import Operands, Problem, dropout_threshold


class Dropout(NamedTuple):
    """`seed` is None without dropout."""

    seed: Pointer | None = None
    threshold: Opaque | None = None
    gain: Scalar | None = None  # of the weights that are kept


def dropout_record(problem: Problem, operands: Operands) -> Dropout:
    if not problem.dropout_p:
        return Dropout()
    return Dropout(operands.dropout_seed, opaque(dropout_threshold(problem.dropout_p)), 1 / (1 - problem.dropout_p))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    """A bijection of uint32 in which every input bit flips about half of the output's."""
    bits = (bits ^ bits >> 16) * 0x7FEB352D
    bits = (bits ^ bits >> 15) * 0x846CA68B
    return bits ^ bits >> 16


@triton.jit
def _absorb(state: tl.tensor, counter: tl.tensor) -> tl.tensor:
    return _mix(state + tl.cast(counter, tl.uint32) * 0x9E3779B9)


@triton.jit
def _seed(dropout: Dropout, WORD: tl.constexpr) -> tl.tensor:
    return tl.load(dropout.seed + WORD).to(tl.uint32)


@triton.jit
def row_codes(dropout: Dropout, request: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    return _absorb(_absorb(_absorb(_seed(dropout, 0), request) ^ _seed(dropout, 1), head), token) | 1


@triton.jit
def column_codes(dropout: Dropout, request: tl.tensor, key: tl.tensor) -> tl.tensor:
    return _absorb(_absorb(_seed(dropout, 2), request) ^ _seed(dropout, 3), key) | 1


@triton.jit
def least_kept(dropout: Dropout) -> tl.tensor:
    return reveal(dropout.threshold).to(tl.uint32) << 2


@triton.jit
def kept(dropout: Dropout, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Keep mask, from row and column codes that broadcast against each other."""
    return rows * columns >= least_kept(dropout)
