"""DeepSeek's indexer, which picks the entries that a token attends to.

Scores only select, so no result here has a gradient. The kernels read nothing on the host, and their time follows the
lengths on the device rather than the sizes of the tensors.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.ops import registries
from rapt.ops.operation import Operation
from rapt.ops.runner import Call, Results, Runner
from rapt.problem.indexer import Picking, TopK, check_k, check_result, describe_indexing, describe_top_k
from rapt.problem.options import Options
from rapt.runtime.launch import overwritten


@torch.no_grad()
def indexer_scores(
    q: Tensor,
    weights: Tensor,
    key_pool: Tensor,
    block_tables: Tensor,
    batch_ids: Tensor,
    visible: Tensor,
    *,
    max_entries: int,
    key_scales: Tensor | None = None,
    out: Tensor | None = None,
    pipeline: str | None = None,
) -> Tensor:
    """For token t and entry e, the sum over heads j of weights[t, j] * relu(q[t, j] . key of e).

    Args:
        q: [tokens, heads, dim]. With FP8 keys it may be float8_e4m3fn too; its scales then belong in weights.
        weights: [tokens, heads].
        key_pool: [blocks, capacity, dim], in q's dtype or float8_e4m3fn.
        block_tables: [batch, max_blocks]. A block that is not in the pool reads as zeros.
        batch_ids: [tokens]: each token's row of block_tables. A token with any other number is padding, and sees none.
        visible: [tokens]: how many entries each token sees. It is clamped to max_entries and to the table.
        max_entries: The width of the result.
        key_scales: fp32 [blocks, capacity], with FP8 keys: what each key's score is multiplied by.
        out: Where to write it.
        pipeline: Forces "portable" or "torch".

    Returns:
        fp32 [tokens, max_entries]. The columns that a token does not see are undefined.
    """
    arguments = q, weights, key_pool, block_tables, batch_ids, visible, max_entries, key_scales
    return _SCORES(arguments, {"out": out, "pipeline": pipeline})[0]


@torch.no_grad()
def top_k(scores: Tensor, lengths: Tensor, k: int, *, out: Tensor | None = None, pipeline: str | None = None) -> Tensor:
    """The columns of each row's k highest scores, in ascending order, and then -1 if the row has fewer.

    NaN ranks above infinity, as in `torch.topk`. Of equal scores the leftmost win, so the result is unique.

    Args:
        scores: fp32 [rows, columns].
        lengths: [rows]: how many of each row's columns count. It is clamped to the columns.
        k: The width of the result.
        out: Where to write it.
        pipeline: Forces "portable" or "torch".

    Returns:
        int32 [rows, k].
    """
    return _TOP_K((scores, lengths, k), {"out": out, "pipeline": pipeline})[0]


@torch.no_grad()
def select_entries(
    q: Tensor,
    weights: Tensor,
    key_pool: Tensor,
    block_tables: Tensor,
    batch_ids: Tensor,
    visible: Tensor,
    *,
    max_entries: int,
    k: int,
    key_scales: Tensor | None = None,
    requests: int | None = None,
    pipeline: str | None = None,
) -> Tensor:
    """`top_k` of `indexer_scores`: int32 [tokens, k], all -1 for a padding token.

    Tokens are taken in chunks that bound the scratch, so the tighter max_entries is, the fewer the launches.
    `requests` says how many rows of block_tables the tokens share, if not all; it only chooses the tiles.
    """
    scoring = _Scoring(q, weights, key_pool, block_tables, batch_ids, visible, max_entries, key_scales)
    return _SELECT_ENTRIES.run((scoring, requests, k), {"pipeline": pipeline})[0]


class _Scoring(NamedTuple):
    q: Tensor
    weights: Tensor
    key_pool: Tensor
    block_tables: Tensor
    batch_ids: Tensor
    visible: Tensor
    max_entries: int
    key_scales: Tensor | None


class _Selecting(NamedTuple):
    scoring: _Scoring
    requests: int | None
    k: int


def _describe_scores(arguments: _Scoring, options: Options) -> Call:
    call = describe_indexing(*arguments)
    return Call(call, call._asdict(), lambda out: (out, None) if out.numel() else None)


def _describe_top_k(arguments: TopK, options: Options) -> Call:
    call = describe_top_k(*arguments)
    return Call(call, call._asdict(), lambda out: out if out.numel() else None)


def _describe_picking(arguments: _Selecting, options: Options) -> Call:
    indexing = describe_indexing(*arguments.scoring, arguments.requests)
    return Call(Picking(indexing, check_k(arguments.k)), indexing._asdict(), lambda out: out)


def _result(arguments: _Scoring | TopK, columns: int, dtype: torch.dtype, out: Tensor | None) -> Results:
    shape = arguments[0].shape[0], columns
    if out is None:
        return (arguments[0].new_empty(shape, dtype=dtype),)
    return (overwritten(check_result(out, shape, dtype, arguments)),)


_OPTIONS = ("out", "workspace", "pipeline")
_SCORES = Operation(
    "indexer_scores",
    _Scoring,
    _describe_scores,
    registries.SCORES,
    lambda arguments, options: _result(arguments, arguments.max_entries, torch.float32, options.out),
    results=1,
    options=_OPTIONS,
)
_TOP_K = Operation(
    "top_k",
    TopK,
    _describe_top_k,
    registries.TOP_K,
    lambda arguments, options: _result(arguments, arguments.k, torch.int32, options.out),
    results=1,
    options=_OPTIONS,
)
_SELECT_ENTRIES = Runner(
    _Selecting,
    _describe_picking,
    registries.SELECT_ENTRIES,
    lambda arguments, options: _result(arguments.scoring, arguments.k, torch.int32, None),
)
