"""The quantising kernels. A program of the second takes one block of one head: of keys and values, or of queries."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rapt.kernels.common.arguments import constants, locate, reveal
from rapt.kernels.common.numbers import INTERPRETING
from rapt.kernels.passes.quantize.config import key_blocks, query_blocks
from rapt.kernels.passes.quantize.layout import BLOCK_KEYS, QuantizedParams, first_block, key_at, locate_mean, stored_block, to_e4m3
from rapt.kernels.passes.quantize.sources import Keys, Sources, key_counts, keys_of, load_keys, load_rows, owner_of, sources_record
from rapt.problem import eight_bit
from rapt.problem.spec import Operands, Problem
from rapt.runtime.launch import launch_kernel

_SAMPLED_KEYS = tl.constexpr(eight_bit.SAMPLED_KEYS)
_LEAST_MAGNITUDE = tl.constexpr(eight_bit.LEAST_MAGNITUDE)
_SCANNED = tl.constexpr(64)  # keys at a time, in each part of a key mask


class QuantizeTraits(NamedTuple):
    DIM: tl.constexpr
    V_DIM: tl.constexpr
    WIDTH: tl.constexpr
    V_WIDTH: tl.constexpr
    ROTATED: tl.constexpr
    NATIVE_FP8: tl.constexpr


@triton.jit
def quantize_means(sources: Sources, stored: QuantizedParams, S: QuantizeTraits) -> None:
    keys = keys_of(sources, tl.program_id(0) // reveal(stored.kv_heads), tl.program_id(0) % reveal(stored.kv_heads))
    sampled = _sampled_keys(sources, keys)
    tl.store(_key_means(stored, keys, S), _rotated_mean(sources, keys, sampled, S))
    if stored.v is not None:
        tl.store(_value_means(stored, keys, S), _value_mean(sources, keys, sampled, S), tl.arange(0, S.V_WIDTH) < S.V_DIM)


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
def _key_means(stored: QuantizedParams, keys: Keys, S: tl.constexpr) -> tl.tensor:
    return locate_mean(stored.k_means, stored, keys.request, keys.head, S.WIDTH) + tl.arange(0, S.WIDTH)


@triton.jit
def _value_means(stored: QuantizedParams, keys: Keys, S: tl.constexpr) -> tl.tensor:
    return locate_mean(stored.v_means, stored, keys.request, keys.head, S.V_DIM) + tl.arange(0, S.V_WIDTH)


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
            sums += (key_counts(sources, keys, starts + at + step) & (at + step < length)).to(tl.int32)
        by_part = tl.sum(sums, 1)[None, :]
        rank = _ranks(tl.sum(by_part))
        is_before = (tl.cumsum(by_part, 1) <= rank[:, None]).to(tl.int32)
        key, rank = keys.first + tl.sum(is_before, 1) * length, rank - tl.sum(is_before * by_part, 1)
        starts = key[:, None]
        for at in range(0, length, _SCANNED):
            counts = key_counts(sources, keys, starts + at + step).to(tl.int32)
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
    sample = load_keys(sources.k, keys, sampled, key_counts(sources, keys, sampled), S.DIM, S.WIDTH)
    return tl.sum(_rotate(sample, S.ROTATED), 0) * (1 / _SAMPLED_KEYS)


@triton.jit
def _value_mean(sources: Sources, keys: Keys, sampled: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """0 in the columns that keep theirs."""
    sample = load_keys(sources.v, keys, sampled, key_counts(sources, keys, sampled), S.V_DIM, S.V_WIDTH).to(tl.float32)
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
    request = owner_of(sources.batch.queries, reveal(sources.batch.requests), sources.q_blocks, index)
    if request >= 0:
        keys = keys_of(sources, request, head // reveal(sources.group))
        start = keys.sequence.q_start
        token = (index - first_block(sources.q_blocks, request, start)) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
        real = token < keys.sequence.q_len
        mean = tl.load(_key_means(stored, keys, S))[None, :]
        q = load_rows(sources.q, locate(sources.q, request, start + token, head), real, S.DIM, S.WIDTH)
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
    request = owner_of(sources.batch.keys, reveal(sources.batch.requests), stored.blocks, index)
    if request >= 0:
        keys = keys_of(sources, request, head)
        block = index - first_block(stored.blocks, request, keys.sequence.kv_start)
        at, row = stored_block(stored, request, head, keys.sequence.kv_start, block), tl.arange(0, BLOCK_KEYS)
        counts = key_counts(sources, keys, block * BLOCK_KEYS + row)
        mean = tl.load(_key_means(stored, keys, S))[None, :]
        k = load_keys(sources.k, keys, block * BLOCK_KEYS + row, counts, S.DIM, S.WIDTH)
        k = tl.where(counts[:, None], _rotate(k, S.ROTATED) - mean, 0.0)
        scales = _scale(tl.max(tl.max(tl.reshape(_largest(k), (BLOCK_KEYS // 8, 4, 2)), 2), 0), 127)
        tl.store(stored.k_scales + at * 4 + tl.arange(0, 4), scales)
        by_key = tl.reshape(tl.broadcast_to(scales[None, :, None], (BLOCK_KEYS // 8, 4, 2)), (BLOCK_KEYS,))
        codes = stored.k + at * (BLOCK_KEYS * S.WIDTH) + row[:, None] * S.WIDTH + tl.arange(0, S.WIDTH)[None, :]
        tl.store(codes, _to_int8(k, by_key))
        if stored.v is not None:
            _quantize_values(sources, stored, keys, block, at, S)


@triton.jit
def _quantize_values(
    sources: Sources,
    stored: QuantizedParams,
    keys: Keys,
    block: tl.tensor,
    at: tl.tensor,
    S: tl.constexpr,
) -> None:
    place, columns = tl.arange(0, BLOCK_KEYS), tl.arange(0, S.V_WIDTH)
    mean = tl.load(_value_means(stored, keys, S), columns < S.V_DIM, 0.0)
    key = block * BLOCK_KEYS + key_at(place)
    counts = key_counts(sources, keys, key)
    v = load_keys(sources.v, keys, key, counts, S.V_DIM, S.V_WIDTH).to(tl.float32)
    v = tl.where(counts[:, None], v - mean[None, :], 0.0)
    scale = _scale(tl.max(_largest(v), 0), 448)
    tl.store(stored.v_scales + at, scale)
    codes = stored.v + at * (S.V_WIDTH * BLOCK_KEYS) + columns[None, :] * BLOCK_KEYS + place[:, None]
    tl.store(codes, to_e4m3(v * (1 / scale), S.NATIVE_FP8))


WARPS = 8


def launch(problem: Problem, operands: Operands, stored: QuantizedParams) -> None:
    """The values are converted by the hardware unless `stored` has them as bytes."""
    width, v_width = eight_bit.quantized_width(problem.dim), eight_bit.quantized_width(problem.v_dim)
    rotated, native_fp8 = min(width, eight_bit.ROTATED_COLUMNS), stored.v is not None and stored.v.dtype != torch.uint8
    traits = constants(QuantizeTraits, problem.dim, problem.v_dim, width, v_width, rotated, native_fp8)
    arguments = sources_record(problem, operands), stored, traits
    options = {"num_warps": 4 if max(width, v_width) <= 64 else WARPS, "num_stages": 1}
    launch_kernel(quantize_means, (problem.batch * problem.kv_heads,), *arguments, **options)
    programs = key_blocks(problem)[0] * problem.kv_heads + query_blocks(problem)[0] * problem.heads
    launch_kernel(quantize, (programs,), *arguments, **options)
