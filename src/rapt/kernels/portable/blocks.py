"""Blocks of rows of a [batch, tokens, heads, dim] tensor: loading, multiplying and storing them, at any head dim."""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import View, constants
from rapt.kernels.common.numbers import narrow
from rapt.kernels.common.tiling import BlockConfig
from rapt.kernels.portable.blocking import held_chunks
from rapt.kernels.portable.scores import operand_dtype
from rapt.problem.spec import Problem


class Width(NamedTuple):
    """Compile-time constants of the key dim or of the value dim. Grid axis 1 counts the slices of a `BlockConfig`."""

    DIM: tl.constexpr
    CHUNK: tl.constexpr
    REST: tl.constexpr  # 0 if the first chunk is enough
    STEP: tl.constexpr
    OPERAND: tl.constexpr


def widths(problem: Problem, blocking: BlockConfig) -> list[Width]:
    facts = blocking.step, operand_dtype(problem)
    return [constants(Width, dim, *held_chunks(dim, blocking), *facts) for dim in (problem.dim, problem.v_dim)]


class Block(NamedTuple):
    """A block of rows. Those that are not wanted read as 0."""

    starts: tl.tensor
    stride: tl.tensor
    wanted: tl.tensor
    chunks: tl.tuple  # the values in this program's columns; the compiler drops their loads where they are not used


@triton.jit
def held_columns(W: tl.constexpr) -> tl.tuple:
    columns: tl.tuple = (tl.arange(0, W.CHUNK),)
    if W.REST > 0:
        columns = (columns[0], tl.arange(0, W.REST) + W.CHUNK)
    elif W.STEP > 0:
        columns = (columns[0] + tl.program_id(1) * W.CHUNK,)
    return columns


@triton.jit
def _load(starts: tl.tensor, stride: tl.tensor, wanted: tl.tensor, columns: tl.tensor, W: tl.constexpr) -> tl.tensor:
    pointers = starts[:, None] + columns[None, :] * stride
    return tl.load(pointers, wanted[:, None] & (columns < W.DIM)[None, :], 0.0).to(tl.dtype(W.OPERAND))


@triton.jit
def load_block(tensor: View, starts: tl.tensor, wanted: tl.tensor, W: tl.constexpr) -> Block:
    stride = tl.cast(tensor.strides[3], tl.int64)
    return Block(starts, stride, wanted, [_load(starts, stride, wanted, columns, W) for columns in held_columns(W)])


@triton.jit
def row_products(a: Block, b: Block, W: tl.constexpr) -> tl.tensor:
    """A B^T in fp32, [rows of a, rows of b], over the whole head dim."""
    products = tl.zeros([a.starts.shape[0], b.starts.shape[0]], tl.float32)
    if W.STEP > 0:
        for first in range(0, W.DIM, W.STEP):
            columns = tl.arange(0, W.STEP) + first
            left = _load(a.starts, a.stride, a.wanted, columns, W)
            right = _load(b.starts, b.stride, b.wanted, columns, W)
            products = tl.dot(left, right.T, products, input_precision="ieee")
    else:
        for chunk in tl.static_range(len(a.chunks)):
            products = tl.dot(a.chunks[chunk], b.chunks[chunk].T, products, input_precision="ieee")
    return products


@triton.jit
def zero_sums(ROWS: tl.constexpr, W: tl.constexpr) -> tl.tuple:
    return [tl.zeros([ROWS, columns.shape[0]], tl.float32) for columns in held_columns(W)]


@triton.jit
def accumulate(sums: tl.tuple, factors: tl.tensor, block: Block, W: tl.constexpr) -> tl.tuple:
    """sums + factors @ block, in this program's columns."""
    factors = factors.to(tl.dtype(W.OPERAND))
    later: tl.tuple = ()
    for chunk in tl.static_range(len(sums)):
        later += (tl.dot(factors, block.chunks[chunk], sums[chunk], input_precision="ieee"),)
    return later


@triton.jit
def store_sums(
    tensor: View, starts: tl.tensor, real: tl.tensor, sums: tl.tuple, factor: tl.tensor, W: tl.constexpr
) -> None:
    chunks = held_columns(W)
    for chunk in tl.static_range(len(chunks)):
        columns = chunks[chunk][None, :]
        pointers = starts[:, None] + columns * tl.cast(tensor.strides[3], tl.int64)
        tl.store(pointers, narrow(sums[chunk] * factor, pointers.dtype.element_ty), real[:, None] & (columns < W.DIM))
