"""DeepSeek-V4's indexer, which picks the compressed entries that a token attends to. Private.

Scores only select, so no result here has a gradient. The kernels read nothing on the host, and their time follows the
lengths on the device rather than the sizes of the tensors.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt.dispatch.auxiliary import choose
from rapt.kernels.portable.indexer.config import SCORES
from rapt.kernels.portable.top_k.config import ROW_MULTIPLE, TOP_K
from rapt.ops.launch import on_device, overwritten
from rapt.problem.arithmetic import ceil_div
from rapt.problem.hardware import MIB, device_hardware
from rapt.problem.indexer import TopK, check_k, check_result, describe_indexing, describe_top_k
from rapt.problem.memory import VECTOR_BYTES
from rapt.problem.options import check_pipeline_name
from rapt.runtime.workspace import Workspace, measure

# 128 rows of the longest context, which is about a row for each processor of a large GPU.
SCORE_BYTES_AT_ONCE = 128 * MIB


class _Scratch(NamedTuple):
    ranking: TopK  # the scores and lengths of one chunk of tokens
    of_top_k: object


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
    out: Tensor | None = None,
    pipeline: str | None = None,
) -> Tensor:
    """For token t and entry e, the sum over heads j of weights[t, j] * relu(q[t, j] . key of e).

    Args:
        q: [tokens, heads, dim].
        weights: [tokens, heads].
        key_pool: [blocks, capacity, dim], in q's dtype.
        block_tables: [batch, max_blocks]. A block that is not in the pool reads as zeros.
        batch_ids: [tokens]: each token's row of block_tables. A token with any other number is padding, and sees none.
        visible: [tokens]: how many entries each token sees. It is clamped to max_entries and to the table.
        max_entries: The width of the result.
        out: Where to write it.
        pipeline: Forces "portable" or "torch".

    Returns:
        fp32 [tokens, max_entries]. The columns that a token does not see are undefined.
    """
    check_pipeline_name(pipeline)
    call = describe_indexing(q, weights, key_pool, block_tables, batch_ids, visible, max_entries)
    hardware = device_hardware(q.device)
    chosen, _ = choose(SCORES, hardware, pipeline)
    shape = (len(q), call.max_entries)
    if out is None:
        out = q.new_empty(shape, dtype=torch.float32)
    else:
        overwritten(check_result(out, shape, torch.float32, call))
    if out.numel():
        with on_device(q.device):
            chosen.launch(call, hardware, out, None)
    return out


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
    check_pipeline_name(pipeline)
    call = describe_top_k(scores, lengths, k)
    hardware = device_hardware(scores.device)
    chosen, _ = choose(TOP_K, hardware, pipeline)
    needed = measure(lambda sizing: chosen.lay_out(call, hardware, sizing))
    shape = (len(scores), call.k)
    if out is None:
        out = scores.new_empty(shape, dtype=torch.int32)
    else:
        overwritten(check_result(out, shape, torch.int32, call))
    if out.numel():
        scratch = chosen.lay_out(call, hardware, Workspace(scores.new_empty(needed, dtype=torch.uint8)))
        with on_device(scores.device):
            chosen.launch(call, hardware, scratch, out)
    return out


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
    requests: int | None = None,
    pipeline: str | None = None,
) -> Tensor:
    """`top_k` of `indexer_scores`: int32 [tokens, k], all -1 for a padding token.

    Tokens are taken in chunks that bound the scratch, so the tighter max_entries is, the fewer the launches.
    `requests` says how many rows of block_tables the tokens share, if not all; it only chooses the tiles.
    """
    check_pipeline_name(pipeline)
    call = describe_indexing(q, weights, key_pool, block_tables, batch_ids, visible, max_entries, requests)
    k = check_k(k)
    hardware = device_hardware(q.device)
    (scorer, _), (ranker, _) = choose(SCORES, hardware, pipeline), choose(TOP_K, hardware, pipeline)
    columns = max(ceil_div(call.reach, ROW_MULTIPLE), 1) * ROW_MULTIPLE
    fitting = SCORE_BYTES_AT_ONCE // (columns * torch.float32.itemsize)
    # Every chunk then starts as well aligned as the first. Triton would compile again for one that did not.
    chunk = max(min(len(q), fitting // VECTOR_BYTES * VECTOR_BYTES or fitting), 1)

    def lay_out(workspace: Workspace) -> _Scratch:
        scores = workspace.take("scores", (chunk, columns), torch.float32)
        ranking = TopK(scores, workspace.take("lengths", (chunk,), torch.int32), k)
        return _Scratch(ranking, ranker.lay_out(ranking, hardware, workspace))

    (scores, lengths, _), of_top_k = lay_out(Workspace(q.new_empty(measure(lay_out), dtype=torch.uint8)))
    out = q.new_empty((len(q), k), dtype=torch.int32)
    with on_device(q.device):
        for start in range(0, len(q), chunk):
            picks = out[start : start + chunk]
            ranking = TopK(scores[: len(picks)], lengths[: len(picks)], k)
            scorer.launch(call.of_tokens(slice(start, start + chunk)), hardware, ranking.scores, ranking.lengths)
            ranker.launch(ranking, hardware, of_top_k, picks)
    return out
