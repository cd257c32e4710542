"""How the portable kernel adds a block's terms to the sums of `passes.sparse_sums`."""

import triton
import triton.language as tl

from rapt.kernels.passes.sparse_sums import Sums, add_to_bounds, fixed_point, magnitudes
from rapt.kernels.portable.blocks import held_columns


@triton.jit
def bound_rows(sums: Sums, index: tl.tensor, real: tl.tensor, terms: tl.tuple) -> None:
    for chunk in tl.static_range(len(terms)):
        add_to_bounds(sums, index, real, tl.max(magnitudes(terms[chunk]), 1))


@triton.jit
def add_rows(sums: Sums, index: tl.tensor, real: tl.tensor, terms: tl.tuple, K: tl.constexpr) -> None:
    columns = held_columns(K)
    if sums.bounds is not None:
        bounds = tl.load(sums.bounds + index, real, 0)[:, None]
    for chunk in tl.static_range(len(terms)):
        pointers = sums.data + index.to(tl.int64)[:, None] * K.DIM + columns[chunk][None, :]
        term = terms[chunk]
        if sums.bounds is not None:
            term = fixed_point(term, bounds, tl.int64)
        tl.atomic_add(pointers, term, real[:, None] & (columns[chunk] < K.DIM)[None, :], "relaxed")
