"""The indexer's scores and their top-k, over chunks of tokens that bound the scratch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.dispatch.impl import Impl
from rapt.kernels.portable.top_k.config import ROW_MULTIPLE
from rapt.problem.arithmetic import ceil_div
from rapt.problem.hardware import MIB, Hardware
from rapt.problem.indexer import Picking, TopK
from rapt.problem.memory import VECTOR_BYTES
from rapt.runtime.workspace import Workspace

# 128 rows of the longest context, which is about a row for each processor of a large GPU.
SCORE_BYTES_AT_ONCE = 128 * MIB


class _Scratch(NamedTuple):
    ranking: TopK  # the scores and lengths of one chunk
    of_top_k: Any


def selection_impl(scorer: Impl, ranker: Impl) -> Impl:
    """Its config is the hardware, since each chunk has its own."""

    def lay_out(call: Picking, hardware: Hardware, workspace: Workspace) -> _Scratch:
        columns = max(ceil_div(call.indexing.reach, ROW_MULTIPLE), 1) * ROW_MULTIPLE
        fitting = SCORE_BYTES_AT_ONCE // (columns * torch.float32.itemsize)
        # Every chunk then starts as well aligned as the first. Triton would compile again for one that did not.
        chunk = max(min(call.indexing.q.shape[0], fitting // VECTOR_BYTES * VECTOR_BYTES or fitting), 1)
        scores = workspace.take("scores", (chunk, columns), torch.float32)
        ranking = TopK(scores, workspace.take("lengths", (chunk,), torch.int32), call.k)
        return _Scratch(ranking, ranker.select(ranking, hardware).carve(workspace))

    def launch(call: Picking, hardware: Hardware, scratch: _Scratch, out: Tensor) -> None:
        scores, lengths, k = scratch.ranking
        start = 0
        while start < out.shape[0]:
            tokens = slice(start, start + scores.shape[0])
            count = out[tokens].shape[0]
            ranking = TopK(scores[:count], lengths[:count], k)
            scorer.select(call.indexing.of_tokens(tokens), hardware).launch(None, ranking[:2])
            ranker.select(ranking, hardware).launch(scratch.of_top_k, out[tokens])
            start = tokens.stop

    name = f"{scorer.backend}.select_entries"
    return scorer._replace(name=name, launch=launch, configure=lambda call, hardware: hardware, lay_out=lay_out)
