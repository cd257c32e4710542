"""Loads a block of listed rows from pools in one of DeepSeek's FP8 formats, and dequantises it in registers."""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import reveal
from rapt.kernels.common.numbers import widen
from rapt.kernels.common.sparse_rows import Pool, extra_starts, fp8_row_starts, is_row
from rapt.problem.dsv4 import formats

_ROPE_DIM = tl.constexpr(formats.ROPE_DIM)


class Fp8Rows(NamedTuple):
    starts: tl.tensor
    scales: tl.tensor
    stored: tl.tensor  # it is a row in the format
    index: tl.tensor


@triton.jit
def find_rows(pool: Pool, index: tl.tensor, PAGE_SIZE: tl.constexpr) -> Fp8Rows:
    starts, scales = fp8_row_starts(pool, index, PAGE_SIZE)
    stored = is_row(pool, index)
    if pool.known.PLAIN_EXTRA:
        stored &= index < reveal(pool.kv_rows)
    return Fp8Rows(starts, scales, stored, index)


@triton.jit
def load_columns(pool: Pool, rows: Fp8Rows, first: tl.tensor, WIDTH: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """[rows, WIDTH] from column `first`, a multiple of WIDTH. A column past the row's end reads as 0.

    Every load has two axes: with three, Triton's pipeliner fails on targets before Hopper.
    """
    OPERAND: tl.constexpr = tl.dtype(K.OPERAND)
    columns = (tl.arange(0, WIDTH) + first)[None, :]
    # The two held chunks of dim 576 are just its two kinds of column.
    if K.REST > 0 and WIDTH == K.REST:
        values = _load_rope(pool, rows, first, WIDTH, OPERAND)
    else:
        values = _dequantise(pool, rows, first, WIDTH).to(OPERAND)
        if K.REST == 0:
            is_rope = (columns >= pool.format.FP8_DIM) & (columns < K.DIM)
            values = tl.where(is_rope, _load_rope(pool, rows, first, WIDTH, OPERAND), values)
    if pool.known.PLAIN_EXTRA:
        plain = (is_row(pool, rows.index) & ~rows.stored)[:, None]
        at = extra_starts(pool, rows.index)[:, None] + columns * tl.cast(pool.extra.strides[3], tl.int64)
        # One term is 0. A choice by row would put its mask in a product's layout, which Triton cannot lower.
        values += tl.load(at, plain & (columns < K.DIM), 0.0).to(OPERAND)
    return values


@triton.jit
def _dequantise(pool: Pool, rows: Fp8Rows, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    PIECE: tl.constexpr = min(WIDTH, pool.format.GROUP)  # columns that share a scale
    columns, piece = (tl.arange(0, WIDTH) + first)[None, :], (tl.arange(0, WIDTH // PIECE) * PIECE + first)[None, :]
    stored = rows.stored[:, None]
    codes = tl.load(rows.starts[:, None] + columns, stored & (columns < pool.format.FP8_DIM), 0)
    if pool.known.CONVERTS_FP8:
        codes = codes.to(tl.float8e4nv, bitcast=True)
    group, has_scale = piece // pool.format.GROUP, stored & (piece < pool.format.FP8_DIM)
    scales = _load_scales(pool, rows.scales[:, None], group, has_scale)
    return widen(codes, tl.float32) * _spread(scales[:, :, None], WIDTH // PIECE, PIECE)


@triton.jit
def _load_rope(pool: Pool, rows: Fp8Rows, first: tl.tensor, WIDTH: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    """The bf16 columns, repeated across the row, so that they are right where they belong."""
    PIECE: tl.constexpr = min(WIDTH, _ROPE_DIM)
    starts = (rows.starts + pool.format.ROPE_OFFSET).to(tl.pointer_type(tl.bfloat16))[:, None]
    rope = tl.load(starts + ((tl.arange(0, PIECE) + first) % _ROPE_DIM)[None, :], rows.stored[:, None], 0.0)
    return _spread(rope.to(tl.float32).to(OPERAND)[:, None, :], WIDTH // PIECE, PIECE)


@triton.jit
def _spread(x: tl.tensor, PIECES: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(x, (x.shape[0], PIECES, PIECE)), (x.shape[0], PIECES * PIECE))


@triton.jit
def _load_scales(pool: Pool, first: tl.tensor, group: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    if pool.format.SCALE_BYTES == 4:
        scales = tl.load(first.to(tl.pointer_type(tl.float32)) + group, wanted, 0.0)
    else:
        scales = (tl.load(first + group, wanted, 0).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scales
