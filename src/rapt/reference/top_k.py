"""Top-k in PyTorch."""

import torch
from torch import Tensor

from rapt.problem.indexer import TopK


def top_k(call: TopK, out: Tensor) -> None:
    out.fill_(-1)
    lengths = call.lengths.clamp(0, call.scores.shape[1])
    longest = int(lengths.max())
    column = torch.arange(longest, device=out.device)
    undefined = column >= lengths[:, None]
    # A stable sort leaves undefined columns behind real ones of -inf. A GPU's sort looks at a NaN's sign, and a zero's.
    scores = call.scores[:, :longest].masked_fill(undefined, -torch.inf)
    scores = scores.masked_fill_(scores.isnan(), torch.nan).add_(0.0)
    picks = scores.sort(dim=1, descending=True, stable=True).indices[:, : call.k].sort(dim=1).values
    out[:, : picks.shape[1]] = picks.masked_fill_(picks >= lengths[:, None], -1)
