"""How the programs of the quantising kernels find their request, and move its rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from rapt.kernels.common.arguments import (
    MaybeNone,
    Opaque,
    Reach,
    Table,
    View,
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
from rapt.kernels.passes.quantize.config import query_blocks
from rapt.kernels.passes.quantize.layout import BLOCK_KEYS, Blocks, QuantizedParams, first_block, stored_block
from rapt.problem.spec import Operands, Problem

_SEARCHED = tl.constexpr(256)  # requests at a time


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


class KeyBlock(NamedTuple):
    keys: Keys
    first: tl.tensor  # key
    index: tl.tensor  # among the stored blocks of all KV heads


def sources_record(problem: Problem, operands: Operands) -> Sources:
    key_mask = operands.mask[:, 0, 0] if operands.mask is not None and problem.has_key_mask else None
    return Sources(
        view(operands.q),
        view(operands.k),
        view(operands.v),
        table(key_mask),
        batch_record(problem, operands.lengths),
        window_reach(problem),
        Blocks(*map(opaque, query_blocks(problem))),
        opaque(problem.group),
    )


@triton.jit
def owner_of(axis: Axis, requests: tl.tensor, blocks: Blocks, index: tl.tensor) -> tl.tensor:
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
def keys_of(sources: Sources, request: tl.tensor, head: tl.tensor) -> Keys:
    sequence = load_sequences(sources.batch, request)
    first, end = first_key(0, sequence, sources.window), end_key(sequence.q_len - 1, sequence, sources.window)
    return Keys(request, head, sequence, first, end)


@triton.jit
def key_counts(sources: Sources, keys: Keys, key: tl.tensor) -> tl.tensor:
    """Whether a key may affect means and scales."""
    counts = (key >= keys.first) & (key < keys.end)
    if sources.key_mask is not None:
        counts = counts & (tl.load(entry(sources.key_mask, (keys.request, key)), counts, 0) != 0)
    return counts


@triton.jit
def key_block(
    sources: Sources, stored: QuantizedParams, request: tl.tensor, index: tl.tensor, head: tl.tensor
) -> KeyBlock:
    """A KV head's index-th block, which is that request's."""
    keys = keys_of(sources, request, head)
    own = index - first_block(stored.blocks, request, keys.sequence.kv_start)
    return KeyBlock(keys, own * BLOCK_KEYS, stored_block(stored, request, head, keys.sequence.kv_start, own))


@triton.jit
def load_rows(
    tensor: View, starts: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr, FIRST: tl.constexpr = 0
) -> tl.tensor:
    columns = FIRST + tl.arange(0, WIDTH)[None, :]
    pointers = starts[:, None] + columns * tl.cast(tensor.strides[3], tl.int64)
    return tl.load(pointers, wanted[:, None] & (columns < DIM), 0.0)


@triton.jit
def locate_keys(tensor: View, keys: Keys, key: tl.tensor) -> tl.tensor:
    return locate(tensor, keys.request, keys.sequence.kv_start + key, keys.head)


@triton.jit
def load_keys(
    tensor: View, keys: Keys, key: tl.tensor, counts: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return load_rows(tensor, locate_keys(tensor, keys, key), counts, DIM, WIDTH)


@triton.jit
def store_values(
    stored: QuantizedParams, block: KeyBlock, v: tl.tensor, WIDTH: tl.constexpr, FIRST: tl.constexpr = 0
) -> None:
    """Transposes [places, columns] values, which start at column FIRST."""
    places = (tl.arange(0, v.shape[1]) + FIRST)[None, :] * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)[:, None]
    tl.store(stored.v + block.index * (WIDTH * BLOCK_KEYS) + places, v)
