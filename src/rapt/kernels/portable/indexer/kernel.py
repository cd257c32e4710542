"""The indexer's scores over paged keys.

The grid is fixed, and the lengths decide the work. Tokens are cut into *tiles* of neighbours, and those of one request
in a tile form a *unit*, which loads its keys once. Each program lays the units' blocks of keys end to end and takes an
equal share, so one long request fills the GPU and short ones cost little.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapt.kernels.common.arguments import MaybeNone, Opaque, Table, View, constants, entry, opaque, reveal, table
from rapt.kernels.common.numbers import INTERPRETING, widen
from rapt.problem.arithmetic import ceil_div
from rapt.problem.indexer import Indexing, ScoresConfig
from rapt.problem.tensors import FP8
from rapt.runtime.launch import launch_kernel


class Tokens(NamedTuple):
    batch_ids: Table
    visible: Table
    total: Opaque
    requests: Opaque
    reach: Opaque


class Keys(NamedTuple):
    pool: View
    scales: View | MaybeNone
    block_tables: Table
    blocks: Opaque


class IndexerTraits(NamedTuple):
    HEADS: tl.constexpr
    DIM: tl.constexpr
    CAPACITY: tl.constexpr
    PADDED_HEADS: tl.constexpr
    PADDED_DIM: tl.constexpr
    TOKENS: tl.constexpr
    BLOCK_N: tl.constexpr
    SPAN: tl.constexpr  # the tokens whose work is shared out together
    CONVERTS_FP8: tl.constexpr
    MULTIPLIES_FP8: tl.constexpr


@triton.jit
def _describe(tokens: Tokens, token: tl.tensor) -> tl.tuple:
    """Each token's request and length, which are -1 and 0 for padding."""
    real = token < reveal(tokens.total)
    request = tl.load(entry(tokens.batch_ids, (token,)), real, -1)
    visible = tl.load(entry(tokens.visible, (token,)), real, 0)
    owned = (request >= 0) & (request < reveal(tokens.requests))
    length = tl.minimum(tl.maximum(visible, 0), reveal(tokens.reach))
    return tl.where(owned, request, -1).to(tl.int32), tl.where(owned, length, 0).to(tl.int32)


@triton.jit
def _unit_blocks(
    tokens: Tokens, token: tl.tensor, request: tl.tensor, longest: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """A unit's blocks of keys for its first token, and 0 for the others."""
    if S.TOKENS > 1:
        leads = request >= 0
        for index in tl.static_range(S.TOKENS):
            mate = token // S.TOKENS * S.TOKENS + index
            mates_request, mates_length = _describe(tokens, mate)
            longest = tl.maximum(longest, tl.where(mates_request == request, mates_length, 0))
            leads &= (mates_request != request) | (mate >= token)
        longest = tl.where(leads, longest, 0)
    return tl.cdiv(longest, S.BLOCK_N)


@triton.jit
def _locate_keys(
    keys: Keys, request: tl.tensor, block: tl.tensor, longest: tl.tensor, key: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Each key's *page*, which is one of the pool's blocks, its slot there, and whether the pool has that page."""
    if S.CAPACITY % S.BLOCK_N == 0:  # one page number saves half of the loop's instructions
        PER_PAGE: tl.constexpr = S.CAPACITY // S.BLOCK_N
        page = tl.load(entry(keys.block_tables, (request, block // PER_PAGE)))
        slot = block % PER_PAGE * S.BLOCK_N + key
    else:
        index = block * S.BLOCK_N + key
        page = tl.load(entry(keys.block_tables, (request, index // S.CAPACITY)), index < longest, -1)
        slot = index % S.CAPACITY
    return page.to(tl.int64), slot.to(tl.int64), (page >= 0) & (page < reveal(keys.blocks))


@triton.jit
def _load_keys(keys: Keys, request: tl.tensor, block: tl.tensor, longest: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Keys from `longest` on may hold anything: each has its own score."""
    page, slot, present = _locate_keys(keys, request, block, longest, tl.arange(0, S.BLOCK_N)[:, None], S)
    pool, column = keys.pool, tl.arange(0, S.PADDED_DIM).to(tl.int64)[None, :]
    within = slot * pool.strides[1] + column * pool.strides[2]
    return tl.load(pool.data + page * pool.strides[0] + within, present & (column < S.DIM), 0.0)


@triton.jit
def _load_scales(keys: Keys, request: tl.tensor, block: tl.tensor, longest: tl.tensor, S: tl.constexpr) -> tl.tensor:
    page, slot, present = _locate_keys(keys, request, block, longest, tl.arange(0, S.BLOCK_N), S)
    return tl.load(keys.scales.data + page * keys.scales.strides[0] + slot * keys.scales.strides[1], present, 0.0)


@triton.jit
def _operand(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Bytes are e4m3."""
    if x.dtype == tl.uint8:
        if S.CONVERTS_FP8:
            x = x.to(tl.float8e4nv, bitcast=True)
        if not S.MULTIPLIES_FP8:
            x = widen(x, tl.float16)
    if INTERPRETING:  # its bf16 products are wrong
        x = x.to(tl.float32)
    return x


@triton.jit
def _score(
    q: View,
    weights: View,
    keys: Keys,
    out: Table,
    tokens: Tokens,
    leader: tl.tensor,
    first_block: tl.tensor,
    end_block: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Scores some blocks of one unit. Keys are the product's rows, so a thread sums over heads mostly by itself."""
    request, _ = _describe(tokens, leader)
    tile = leader // S.TOKENS * S.TOKENS
    token = tile + tl.arange(0, S.TOKENS)
    requests, lengths = _describe(tokens, token)
    lengths = tl.where(requests == request, lengths, 0)
    longest = tl.max(lengths)

    pair = tl.arange(0, S.TOKENS * S.PADDED_HEADS)
    pairs_token, head = (tile + pair // S.PADDED_HEADS).to(tl.int64), (pair % S.PADDED_HEADS).to(tl.int64)
    real = (pairs_token < reveal(tokens.total)) & (head < S.HEADS)
    column = tl.arange(0, S.PADDED_DIM).to(tl.int64)[None, :]
    heads = q.data + pairs_token * q.strides[0] + head * q.strides[1]
    queries = _operand(tl.load(heads[:, None] + column * q.strides[2], real[:, None] & (column < S.DIM), 0.0), S)
    gains = tl.load(weights.data + pairs_token * weights.strides[0] + head * weights.strides[1], real, 0.0)
    gains = gains.to(tl.float32)[None, :]

    for block in range(first_block, end_block):
        index = block * S.BLOCK_N + tl.arange(0, S.BLOCK_N)
        loaded = _operand(_load_keys(keys, request, tl.cast(block, tl.int32), longest, S), S)
        products = tl.dot(loaded.to(queries.dtype), tl.trans(queries), input_precision="ieee")  # S^T = K Q^T
        terms = tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) * gains
        scores = tl.sum(tl.reshape(terms, (S.BLOCK_N, S.TOKENS, S.PADDED_HEADS)), 2)
        if keys.scales is not None:
            scores *= _load_scales(keys, request, tl.cast(block, tl.int32), longest, S)[:, None]
        tl.store(entry(out, (token[None, :], index[:, None])), scores, index[:, None] < lengths[None, :])


@triton.jit(do_not_specialize=["workers"], do_not_specialize_on_alignment=["out_lengths"])
def scores_kernel(
    q: View,
    weights: View,
    keys: Keys,
    tokens: Tokens,
    out: Table,
    out_lengths: tl.tensor,
    workers: tl.tensor,
    S: IndexerTraits,
) -> None:
    worker, first_token = tl.program_id(0) % workers, tl.program_id(0) // workers * S.SPAN
    token = first_token + tl.arange(0, S.SPAN)
    request, length = _describe(tokens, token)
    if out_lengths is not None:
        tl.store(out_lengths + token, length, (token < reveal(tokens.total)) & (worker == 0))

    blocks = _unit_blocks(tokens, token, request, length, S).to(tl.int64)
    ends = tl.cumsum(blocks, 0)
    total = tl.max(ends)
    share = tl.cdiv(total, workers)
    done = worker * share
    stop = tl.minimum(done + share, total)
    while done < stop:
        current = (ends > done) & (ends - blocks <= done)
        leader = tl.sum(tl.where(current, token, 0))
        skipped = tl.sum(tl.where(current, done - (ends - blocks), 0).to(tl.int32))
        taken = tl.sum(tl.where(current, tl.minimum(ends, stop) - done, 0).to(tl.int32))
        _score(q, weights, keys, out, tokens, leader, skipped, skipped + taken, S)
        done += taken


def _view(tensor: Tensor) -> View:
    """e4m3 goes as bytes, since not every target has the type."""
    return View(tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor, tensor.stride())


def indexer_scores(call: Indexing, config: ScoresConfig, out: Tensor, lengths: Tensor | None) -> None:
    """Writes the [tokens, entries] scores. `call` has tokens. `lengths`, if given, is contiguous."""
    count, heads, dim = call.q.shape
    blocks, capacity, _ = call.key_pool.shape
    sizes = map(opaque, (count, call.block_tables.shape[0], call.reach))
    tile = config.heads, config.dim, config.tokens, config.keys, config.span
    shape = constants(IndexerTraits, heads, dim, capacity, *tile, config.converts_fp8, config.multiplies_fp8)
    scales = None if call.key_scales is None else _view(call.key_scales)
    launch_kernel(
        scores_kernel,
        (config.workers * ceil_div(count, config.span),),
        _view(call.q),
        _view(call.weights),
        Keys(_view(call.key_pool), scales, table(call.block_tables), opaque(blocks)),
        Tokens(table(call.batch_ids), table(call.visible), *sizes),
        table(out),
        lengths,
        config.workers,
        shape,
        num_warps=config.warps,
        num_stages=config.stages,
        enable_fp_fusion=True,
    )
