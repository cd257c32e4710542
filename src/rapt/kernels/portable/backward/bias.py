"""The kernels for the bias's gradient.

A program takes one block of the gradient and sums, in a fixed order, the blocks of scores that the bias was broadcast
to. That needs no scratch. Only a gradient of too few blocks to fill the GPU has its sums split into *parts*, which a
second kernel adds up.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import Geometry, Opaque, Pointer, Table, entry, opaque, reveal, table
from rapt.kernels.common.lengths import load_sequences
from rapt.kernels.common.mask import end_key, first_key, inner_blocks, token_span
from rapt.kernels.common.numbers import narrow
from rapt.kernels.common.results import tile_rows
from rapt.kernels.common.tiling import BlockConfig
from rapt.kernels.portable.backward.pairs import Inputs, differentiate, load_keys, load_queries, shared_arguments
from rapt.kernels.portable.blocking import bias_blocks
from rapt.kernels.portable.blocks import Width
from rapt.problem.arithmetic import ceil_div
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel

_SUM_ELEMENTS = tl.constexpr(128)
_SUM_PARTS = tl.constexpr(16)


class Target(NamedTuple):
    gradient: Table
    shape: tuple[Opaque, ...]
    partials: Pointer  # fp32 [parts, *shape]; not used if there is one part
    parts: Opaque


class Blocks(NamedTuple):
    """The counts of `bias_blocks`, and the GQA group size."""

    apart: tuple[Opaque, ...]
    summed: tuple[Opaque, ...]
    group: Opaque


@triton.jit
def _unravel(index: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """The last axis varies fastest."""
    digits: tl.tuple = ()
    for axis in tl.static_range(3, 0, -1):
        digits += (index % reveal(shape[axis]),)
        index = index // reveal(shape[axis])
    return index, digits[2], digits[1], digits[0]


@triton.jit
def _count(shape: tl.tuple) -> tl.tensor:
    return tl.cast(reveal(shape[0]), tl.int64) * reveal(shape[1]) * reveal(shape[2]) * reveal(shape[3])


@triton.jit
def backward_bias(target: Target, blocks: Blocks, inputs: Inputs, G: Geometry, K: Width, V: Width) -> None:
    parts = reveal(target.parts)
    part, own = tl.program_id(0) % parts, _unravel(tl.program_id(0) // parts, blocks.apart)

    sums = tl.zeros([G.BLOCK_M, G.BLOCK_N], tl.float32)
    for term in range(
        part.to(tl.int64), tl.where(_is_outside(inputs, blocks, own, G), 0, _count(blocks.summed)), parts
    ):
        # On each axis, one of the two indices is 0.
        other = _unravel(tl.cast(term, tl.int64), blocks.summed)
        request, head, tile, block = [own[axis] + other[axis].to(tl.int32) for axis in (0, 1, 2, 3)]
        sums = _add_block(sums, inputs, request, head, head // reveal(blocks.group), tile, block, G, K, V)

    _store(target, part, own, sums, G)


@triton.jit
def _is_outside(inputs: Inputs, blocks: Blocks, own: tl.tuple, G: tl.constexpr) -> tl.tensor:
    """Whether the window hides every term. A test for each would keep their loads from being pipelined."""
    is_outside = False
    if inputs.batch.queries.lens is None and inputs.batch.keys.lens is None:
        sequence, key = load_sequences(inputs.batch, own[0]), own[3] * G.BLOCK_N
        first, last = token_span(own[2] * G.BLOCK_M, G.BLOCK_M, sequence, G)
        is_outside = (key >= end_key(last, sequence, inputs.window)) | (
            key + G.BLOCK_N <= first_key(first, sequence, inputs.window)
        )
        is_outside &= (reveal(blocks.summed[2]) == 1) & (reveal(blocks.summed[3]) == 1)
    return is_outside


@triton.jit
def _add_block(
    sums: tl.tensor,
    inputs: Inputs,
    request: tl.tensor,
    head: tl.tensor,
    kv_head: tl.tensor,
    tile: tl.tensor,
    block: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    sequence = load_sequences(inputs.batch, request)
    row, key = tile * G.BLOCK_M, block * G.BLOCK_N
    tokens = token_span(row, G.BLOCK_M, sequence, G)
    queries = load_queries(inputs, request, sequence, tile_rows(row, tl.arange(0, G.BLOCK_M), head, sequence, G), K, V)
    keys = load_keys(inputs, request, sequence, kv_head, tl.arange(0, G.BLOCK_N) + key, tokens, K, V)
    inner_first, inner_end = inner_blocks(row, G.BLOCK_M, sequence, inputs.window, None, G)
    on_edge = (inner_first > block) | (inner_end <= block)
    sums += differentiate(inputs, request, sequence, queries, keys, on_edge, True, 1, G, K, V).logits
    return sums


@triton.jit
def _store(target: Target, part: tl.tensor, own: tl.tuple, sums: tl.tensor, G: tl.constexpr) -> None:
    entries, heads, tokens, keys = [reveal(size) for size in target.shape]
    # The sum over a broadcast axis goes to all its places, of which only the first is stored.
    if tokens == 1:
        sums = tl.broadcast_to(tl.sum(sums, 0)[None, :], sums.shape)
    if keys == 1:
        sums = tl.broadcast_to(tl.sum(sums, 1)[:, None], sums.shape)
    token = (tl.arange(0, G.BLOCK_M) + own[2] * G.BLOCK_M)[:, None]
    key = (tl.arange(0, G.BLOCK_N) + own[3] * G.BLOCK_N)[None, :]
    stored = (token < tokens) & (key < keys)
    if reveal(target.parts) == 1:
        pointers = entry(target.gradient, (own[0], own[1], token, key))
        tl.store(pointers, narrow(sums, pointers.dtype.element_ty), stored)
    else:
        matrix = (part.to(tl.int64) * entries + own[0]) * heads + own[1]
        tl.store(target.partials + matrix * tokens * keys + (token * keys + key), sums, stored)


@triton.jit
def sum_bias_parts(target: Target) -> None:
    elements, parts = _count(target.shape), reveal(target.parts)
    element = tl.arange(0, _SUM_ELEMENTS) + tl.program_id(0) * _SUM_ELEMENTS
    sums = tl.zeros([_SUM_PARTS, _SUM_ELEMENTS], tl.float32)
    for first in range(0, parts, _SUM_PARTS):
        part = (tl.arange(0, _SUM_PARTS) + first)[:, None]
        stored = (part < parts) & (element < elements)[None, :]
        sums += tl.load(target.partials + part * elements + element[None, :], stored, 0.0)
    pointers = entry(target.gradient, _unravel(element, target.shape))
    tl.store(pointers, narrow(tl.sum(sums, 0), pointers.dtype.element_ty), element < elements)


def launch(problem: Problem, blocking: BlockConfig, operands: Operands, stats: Tensor, partials: Tensor) -> None:
    """`partials` is [parts, *shape], or empty if the sums are not split."""
    assert operands.gradients is not None and operands.gradients.bias is not None
    gradient, parts = operands.gradients.bias, max(partials.shape[0], 1)
    if not gradient.numel():
        return
    target = Target(table(gradient), tuple(map(opaque, gradient.shape)), partials, opaque(parts))
    apart, summed = bias_blocks(problem, blocking)
    blocks = Blocks(tuple(map(opaque, apart)), tuple(map(opaque, summed)), opaque(problem.group))
    arguments = shared_arguments(problem, blocking, operands, stats, 1)
    launch_kernel(backward_bias, (math.prod(apart) * parts,), target, blocks, **arguments)
    if parts > 1:
        launch_kernel(sum_bias_parts, (ceil_div(gradient.numel(), _SUM_ELEMENTS.value),), target, enable_fp_fusion=True)
