"""The pipelines of top-k."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from rapt.problem.hardware import Hardware
from rapt.problem.indexer import TopK
from rapt.reference.top_k import top_k as torch_top_k
from rapt.workspace import Workspace


class TopKPipeline(NamedTuple):
    name: str
    lay_out: Callable[[TopK, Hardware, Workspace], Tensor | None]
    launch: Callable[[TopK, Hardware, Tensor | None, Tensor], None]  # the call, the machine, its scratch, the result


TOP_K = (TopKPipeline("torch.top_k", lambda *_: None, lambda call, _, __, out: torch_top_k(call, out)),)
