"""Describes the calls of DeepSeek-V4's indexer: scoring paged keys, and picking the best of them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.problem.memory import check_writable
from rapt.problem.scalars import integer
from rapt.problem.spec import MAX_ROWS
from rapt.problem.tensors import COMPUTE_DTYPES, FP8, INDEX_DTYPES, check_shape, check_tensor


class Indexing(NamedTuple):
    """A token's *length* is `visible`, clamped to `reach`. It is 0 if the token's batch id names no request.

    An entry whose block is not in the pool has a key of zeros.
    """

    q: Tensor  # [tokens, heads, dim]
    weights: Tensor  # [tokens, heads]
    key_pool: Tensor  # [blocks, capacity, dim]
    block_tables: Tensor  # [batch, max_blocks]
    batch_ids: Tensor  # [tokens]
    visible: Tensor  # [tokens]
    max_entries: int
    mean_tokens: int  # of a request, over the whole call
    key_scales: Tensor | None = None  # fp32 [blocks, capacity], for e4m3 keys

    @property
    def reach(self) -> int:
        """The most entries that any token can see."""
        return min(self.max_entries, self.block_tables.shape[1] * self.key_pool.shape[1])

    def of_tokens(self, tokens: slice) -> "Indexing":
        return self._replace(
            q=self.q[tokens],
            weights=self.weights[tokens],
            batch_ids=self.batch_ids[tokens],
            visible=self.visible[tokens],
        )


class TopK(NamedTuple):
    """Of the first `lengths[t]` scores in row t, the k highest. NaN is above all else, and ties go to the left."""

    scores: Tensor  # [rows, columns], fp32
    lengths: Tensor  # [rows]; clamped to the columns
    k: int


class Picking(NamedTuple):
    """Each token's k best entries."""

    indexing: Indexing
    k: int


class ScoresConfig(NamedTuple):
    heads: int  # padded, like dim
    dim: int
    tokens: int  # neighbours that share their keys
    keys: int
    span: int  # the tokens whose work is shared out together
    workers: int  # the programs for a span
    warps: int
    stages: int
    converts_fp8: bool  # e4m3 is widened by an instruction, and not by hand
    multiplies_fp8: bool  # q and the keys are e4m3, and the tensor cores take them as they are


class TopKConfig(NamedTuple):
    tile: int  # the candidates that one program can rank
    small_tile: int  # a quicker size, for rows that turn out short
    group: int  # the neighbours that one maximum stands for
    warps: int
    threads: int
    readers: int  # the programs that find one row's maxima
    read_block: int
    read_warps: int


class TopKScratch(NamedTuple):
    """It serves fewer rows too."""

    maxima: Tensor  # fp32 [levels, rows, groups]; no levels if a row fits a tile
    words: Tensor  # int32 [rows, the groups of a tile]


def describe_indexing(
    q: Tensor,
    weights: Tensor,
    key_pool: Tensor,
    block_tables: Tensor,
    batch_ids: Tensor,
    visible: Tensor,
    max_entries: int,
    key_scales: Tensor | None = None,
    requests: int | None = None,
) -> Indexing:
    tokens, heads, dim = check_tensor("q", q, (*COMPUTE_DTYPES, FP8), None, ("tokens", "heads", "dim")).shape
    if heads == 0 or dim == 0:
        raise ValueError(f"q has shape {list(q.shape)}; it must have at least one head and one column")
    check_tensor("weights", weights, COMPUTE_DTYPES, q.device)
    check_shape("weights", weights, (tokens, heads), "[tokens, heads], as in q")
    check_tensor(
        "key_pool", key_pool, (FP8,) if q.dtype == FP8 else (q.dtype, FP8), q.device, ("blocks", "capacity", "dim")
    )
    check_shape("key_pool", key_pool, (*key_pool.shape[:2], dim), "[blocks, capacity, dim], with q's dim")
    if key_pool.shape[1] == 0:
        raise ValueError(f"key_pool has shape {list(key_pool.shape)}; a block must hold at least one entry")
    if key_pool.dtype == FP8:
        if key_scales is None:
            raise ValueError("key_scales is None, but key_pool is FP8; it must be fp32 [blocks, capacity]")
        check_tensor("key_scales", key_scales, (torch.float32,), q.device)
        check_shape("key_scales", key_scales, tuple(key_pool.shape[:2]), "one for each key of key_pool")
    elif key_scales is not None:
        raise ValueError(f"key_scales was given, but key_pool has dtype {key_pool.dtype}; only {FP8} keys have scales")
    check_tensor("block_tables", block_tables, INDEX_DTYPES, q.device, ("batch", "max_blocks"))
    for name, vector in (("batch_ids", batch_ids), ("visible", visible)):
        check_shape(name, check_tensor(name, vector, INDEX_DTYPES, q.device), (tokens,), "one for each token of q")
    max_entries = integer("max_entries", max_entries, least=0, most=MAX_ROWS)
    mean_tokens = tokens // max(block_tables.shape[0] if requests is None else requests, 1)
    return Indexing(q, weights, key_pool, block_tables, batch_ids, visible, max_entries, mean_tokens, key_scales)


def describe_top_k(scores: Tensor, lengths: Tensor, k: int) -> TopK:
    rows, columns = check_tensor("scores", scores, (torch.float32,), None, ("rows", "columns")).shape
    if columns > MAX_ROWS:
        raise ValueError(f"scores has {columns} columns; it must have at most {MAX_ROWS}")
    check_tensor("lengths", lengths, INDEX_DTYPES, scores.device)
    check_shape("lengths", lengths, (rows,), "one for each row of scores")
    return TopK(scores, lengths, check_k(k))


def check_k(k: object) -> int:
    return integer("k", k, least=1, most=MAX_ROWS)


def check_result(out: object, shape: tuple[int, int], dtype: torch.dtype, call: Any) -> Tensor:
    tensor = check_tensor("out", out, (dtype,), call[0].device)
    check_shape("out", tensor, shape, "the shape of the result")
    check_writable("out", tensor, call._asdict())
    return tensor
