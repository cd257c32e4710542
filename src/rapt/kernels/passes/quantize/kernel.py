"""The quantising kernel. A program takes one block of one head: of keys and values, or of queries."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rapt.kernels.common.arguments import (
    MaybeNone,
    Opaque,
    Reach,
    Table,
    View,
    constants,
    entry,
    locate,
    opaque,
    reveal,
    table,
    view,
    window_reach,
)
from rapt.kernels.common.lengths import Axis, Batch, batch_record, load_sequences, span
from rapt.kernels.common.mask import Sequence, end_key, first_key
from rapt.kernels.common.numbers import INTERPRETING
from rapt.kernels.passes.quantize.config import key_blocks, query_blocks
from rapt.kernels.passes.quantize.layout import (
    BLOCK_KEYS,
    Blocks,
    QuantizedParams,
    first_block,
    locate_v_mean,
    stored_block,
    to_e4m3,
)
from rapt.problem import eight_bit
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel

_SAMPLED_KEYS = tl.constexpr(eight_bit.SAMPLED_KEYS)
_LEAST_MAGNITUDE = tl.constexpr(eight_bit.LEAST_MAGNITUDE)
_SEARCHED = tl.constexpr(256)  # requests at a time
_SCANNED = tl.constexpr(64)  # keys at a time, in each part of a key mask


class QuantizeTraits(NamedTuple):
    DIM: tl.constexpr
    V_DIM: tl.constexpr
    WIDTH: tl.constexpr
    V_WIDTH: tl.constexpr
    ROTATED: tl.constexpr
    NATIVE_FP8: tl.constexpr


class Sources(NamedTuple):
    q: View
    k: View
    v: View
    key_mask: Table | MaybeNone  # [requests, keys]
    batch: Batch
    window: Reach
    q_blocks: Blocks
    group: Opaque


class Keys(NamedTuple):
    """One KV head of a request, and the range of keys that its rows see."""

    request: tl.tensor
    head: tl.tensor
    sequence: Sequence
    first: tl.tensor
    end: tl.tensor


@triton.jit
def quantize(sources: Sources, stored: QuantizedParams, S: QuantizeTraits) -> None:
    # Heads vary fastest, so that neighbouring programs read neighbouring memory.
    program, kv_heads = tl.program_id(0), reveal(stored.kv_heads)
    key_programs = reveal(stored.blocks.per_head) * kv_heads
    if program < key_programs:
        _quantize_keys(sources, stored, program // kv_heads, program % kv_heads, S)
    else:
        heads = kv_heads * reveal(sources.group)
        _quantize_queries(sources, stored, (program - key_programs) // heads, (program - key_programs) % heads, S)


@triton.jit
def _owner(axis: Axis, requests: tl.tensor, blocks: Blocks, index: tl.tensor) -> tl.tensor:
    """The request that has a block, or -1. Offsets need not be sorted, so all are looked at."""
    if axis.offsets is None:
        owner = index // reveal(blocks.step)
    else:
        owner = index * 0 - 1
        for chunk in range(0, requests, _SEARCHED):
            request = chunk + tl.arange(0, _SEARCHED)
            start, length = span(axis, request, request < requests)
            block = index - first_block(blocks, request, start)
            owns = (block >= 0) & (block < tl.cdiv(length, BLOCK_KEYS))
            owner = tl.maximum(owner, tl.max(tl.where(owns, request, -1), 0))
    return owner


@triton.jit
def _keys_of(sources: Sources, request: tl.tensor, head: tl.tensor) -> Keys:
    sequence = load_sequences(sources.batch, request)
    first, end = first_key(0, sequence, sources.window), end_key(sequence.q_len - 1, sequence, sources.window)
    return Keys(request, head, sequence, first, end)


@triton.jit
def _counts(sources: Sources, keys: Keys, key: tl.tensor) -> tl.tensor:
    """Whether a key may affect means and scales."""
    counts = (key >= keys.first) & (key < keys.end)
    if sources.key_mask is not None:
        counts = counts & (tl.load(entry(sources.key_mask, (keys.request, key)), counts, 0) != 0)
    return counts


@triton.jit
def _load(tensor: View, starts: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, WIDTH)[None, :]
    pointers = starts[:, None] + columns * tl.cast(tensor.strides[3], tl.int64)
    return tl.load(pointers, wanted[:, None] & (columns < DIM), 0.0)


@triton.jit
def _load_keys(
    tensor: View, keys: Keys, key: tl.tensor, counts: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return _load(tensor, locate(tensor, keys.request, keys.sequence.kv_start + key, keys.head), counts, DIM, WIDTH)


@triton.jit
def _ranks(count: tl.tensor) -> tl.tensor:
    return (tl.arange(0, _SAMPLED_KEYS).to(tl.int64) * tl.maximum(count - 1, 0) // (_SAMPLED_KEYS - 1)).to(tl.int32)


@triton.jit
def _sampled_keys(sources: Sources, keys: Keys) -> tl.tensor:
    """Evenly spaced among the keys that count, from the first to the last. If there are none, none of these counts."""
    count = tl.maximum(keys.end - keys.first, 0)
    if sources.key_mask is None:
        key = keys.first + _ranks(count)
    else:
        # Two scans of the mask: one finds the part that holds each rank, and one its key there.
        length, step = tl.cdiv(count, _SAMPLED_KEYS), tl.arange(0, _SCANNED)[None, :]
        starts = keys.first + tl.arange(0, _SAMPLED_KEYS)[:, None] * length
        sums = tl.zeros([_SAMPLED_KEYS, _SCANNED], tl.int32)
        for at in range(0, length, _SCANNED):
            sums += (_counts(sources, keys, starts + at + step) & (at + step < length)).to(tl.int32)
        by_part = tl.sum(sums, 1)[None, :]
        rank = _ranks(tl.sum(by_part))
        is_before = (tl.cumsum(by_part, 1) <= rank[:, None]).to(tl.int32)
        key, rank = keys.first + tl.sum(is_before, 1) * length, rank - tl.sum(is_before * by_part, 1)
        starts = key[:, None]
        for at in range(0, length, _SCANNED):
            counts = _counts(sources, keys, starts + at + step).to(tl.int32)
            key += tl.sum((tl.cumsum(counts, 1) <= rank[:, None]).to(tl.int32), 1)
            rank -= tl.sum(counts, 1)
    return key


@triton.jit
def _rotate(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """16-bit rows as fp32 ones that are sqrt(SIZE) times as long. The matrix holds only signs, so nothing is lost."""
    row, column = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    bits = (row & column) ^ (row & (row >> 3))
    bits ^= bits >> 4
    signs = 1.0 - 2.0 * ((0x6996 >> (bits & 15)) & 1).to(tl.float32)  # the constant lists the parities of 0 to 15
    if INTERPRETING:  # its bf16 arithmetic is wrong
        x = x.to(tl.float32)
    return tl.reshape(tl.dot(tl.reshape(x, (x.numel // SIZE, SIZE)), signs.to(x.dtype)), x.shape)


@triton.jit
def _rotated_mean(sources: Sources, keys: Keys, sampled: tl.tensor, S: tl.constexpr) -> tl.tensor:
    sample = _load_keys(sources.k, keys, sampled, _counts(sources, keys, sampled), S.DIM, S.WIDTH)
    return tl.sum(_rotate(sample, S.ROTATED), 0)[None, :] * (1 / _SAMPLED_KEYS)


@triton.jit
def _value_mean(sources: Sources, keys: Keys, sampled: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """0 in the columns that keep theirs."""
    sample = _load_keys(sources.v, keys, sampled, _counts(sources, keys, sampled), S.V_DIM, S.V_WIDTH).to(tl.float32)
    mean = tl.sum(sample, 0) * (1 / _SAMPLED_KEYS)
    ratios = sample * (1 / tl.where(mean == 0, 1.0, mean))[None, :]  # the values' own squares could overflow
    of_first = tl.sum(tl.where(tl.arange(0, _SAMPLED_KEYS)[:, None] == 0, ratios, 0.0), 0)
    return tl.where((tl.sum(ratios * ratios, 0) < 2 * _SAMPLED_KEYS) & (of_first > 0.5), mean, 0.0)


@triton.jit
def _largest(x: tl.tensor) -> tl.tensor:
    """Each row's largest magnitude, with infinity for NaN, which a maximum would drop."""
    return tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1)


@triton.jit
def _scale(largest: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    return tl.where(largest < float("inf"), tl.maximum(largest, _LEAST_MAGNITUDE) * (1 / TOP), float("nan"))


@triton.jit
def _to_int8(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    # At 1.5 * 2**23, fp32's spacing is 1: the addition rounds, and leaves the integer in the low bits.
    return (x * (1 / scale)[:, None] + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _quantize_queries(
    sources: Sources, stored: QuantizedParams, index: tl.tensor, head: tl.tensor, S: tl.constexpr
) -> None:
    request = _owner(sources.batch.queries, reveal(sources.batch.requests), sources.q_blocks, index)
    if request >= 0:
        keys = _keys_of(sources, request, head // reveal(sources.group))
        start = keys.sequence.q_start
        token = (index - first_block(sources.q_blocks, request, start)) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
        real = token < keys.sequence.q_len
        mean = _rotated_mean(sources, keys, _sampled_keys(sources, keys), S)
        q = _load(sources.q, locate(sources.q, request, start + token, head), real, S.DIM, S.WIDTH)
        q = _rotate(q, S.ROTATED) * (1 / S.ROTATED)
        scale = _scale(_largest(q), 127)
        codes = locate(stored.q, request, start + token, head)[:, None] + tl.arange(0, S.WIDTH)[None, :]
        tl.store(codes, _to_int8(q, scale), real[:, None])
        terms = locate(stored.q_terms, request, start + token, head)
        tl.store(terms, scale, real)
        tl.store(terms + 1, tl.sum(q * mean, 1), real)


@triton.jit
def _quantize_keys(
    sources: Sources, stored: QuantizedParams, index: tl.tensor, head: tl.tensor, S: tl.constexpr
) -> None:
    request = _owner(sources.batch.keys, reveal(sources.batch.requests), stored.blocks, index)
    if request >= 0:
        keys = _keys_of(sources, request, head)
        block = index - first_block(stored.blocks, request, keys.sequence.kv_start)
        at, row = stored_block(stored, request, head, keys.sequence.kv_start, block), tl.arange(0, BLOCK_KEYS)
        counts = _counts(sources, keys, block * BLOCK_KEYS + row)
        sampled = _sampled_keys(sources, keys)
        mean = _rotated_mean(sources, keys, sampled, S)
        k = _load_keys(sources.k, keys, block * BLOCK_KEYS + row, counts, S.DIM, S.WIDTH)
        k = tl.where(counts[:, None], _rotate(k, S.ROTATED) - mean, 0.0)
        scales = _scale(tl.max(tl.max(tl.reshape(_largest(k), (BLOCK_KEYS // 8, 4, 2)), 2), 0), 127)
        tl.store(stored.k_scales + at * 4 + tl.arange(0, 4), scales)
        by_key = tl.reshape(tl.broadcast_to(scales[None, :, None], (BLOCK_KEYS // 8, 4, 2)), (BLOCK_KEYS,))
        codes = stored.k + at * (BLOCK_KEYS * S.WIDTH) + row[:, None] * S.WIDTH + tl.arange(0, S.WIDTH)[None, :]
        tl.store(codes, _to_int8(k, by_key))
        if stored.v is not None:
            _quantize_values(sources, stored, keys, _value_mean(sources, keys, sampled, S), block, at, S)


@triton.jit
def _quantize_values(
    sources: Sources,
    stored: QuantizedParams,
    keys: Keys,
    mean: tl.tensor,
    block: tl.tensor,
    at: tl.tensor,
    S: tl.constexpr,
) -> None:
    place, columns = tl.arange(0, BLOCK_KEYS), tl.arange(0, S.V_WIDTH)
    if block == 0:
        tl.store(locate_v_mean(stored, keys.request, keys.head, S.V_WIDTH) + columns, mean)
    key = block * BLOCK_KEYS + ((place & ~14) | ((place & 2) << 2) | ((place & 12) >> 1))
    counts = _counts(sources, keys, key)
    v = _load_keys(sources.v, keys, key, counts, S.V_DIM, S.V_WIDTH).to(tl.float32)
    v = tl.where(counts[:, None], v - mean[None, :], 0.0)
    scale = _scale(tl.max(_largest(v), 0), 448)
    tl.store(stored.v_scales + at, scale)
    codes = stored.v + at * (S.V_WIDTH * BLOCK_KEYS) + columns[None, :] * BLOCK_KEYS + place[:, None]
    tl.store(codes, to_e4m3(v * (1 / scale), S.NATIVE_FP8))


def launch(problem: Problem, operands: Operands, stored: QuantizedParams) -> None:
    """The values are converted by the hardware unless `stored` has them as bytes."""
    width, v_width = eight_bit.quantized_width(problem.dim), eight_bit.quantized_width(problem.v_dim)
    q_blocks, native_fp8 = query_blocks(problem), stored.v is not None and stored.v.dtype != torch.uint8
    key_mask = operands.mask[:, 0, 0] if operands.mask is not None and problem.has_key_mask else None
    sources = Sources(
        view(operands.q),
        view(operands.k),
        view(operands.v),
        table(key_mask),
        batch_record(problem, operands.lengths),
        window_reach(problem),
        Blocks(*map(opaque, q_blocks)),
        opaque(problem.group),
    )
    rotated = min(width, eight_bit.ROTATED_COLUMNS)
    launch_kernel(
        quantize,
        (key_blocks(problem)[0] * problem.kv_heads + q_blocks[0] * problem.heads,),
        sources,
        stored,
        constants(QuantizeTraits, problem.dim, problem.v_dim, width, v_width, rotated, native_fp8),
        num_warps=4 if max(width, v_width) <= 64 else 8,
        num_stages=1,
    )
