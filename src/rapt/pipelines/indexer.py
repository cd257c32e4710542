"""The pipelines of the indexer's scores."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from rapt.problem.hardware import Hardware
from rapt.problem.indexer import Indexing
from rapt.reference.indexer import indexer_scores, token_lengths


class ScoresPipeline(NamedTuple):
    name: str
    launch: Callable[[Indexing, Hardware, Tensor, Tensor | None], None]  # writes scores and, if asked, lengths


def _torch_scores(call: Indexing, hardware: Hardware, out: Tensor, lengths: Tensor | None) -> None:
    indexer_scores(call, out)
    if lengths is not None:
        lengths.copy_(token_lengths(call))


SCORES = (ScoresPipeline("torch.indexer", _torch_scores),)
