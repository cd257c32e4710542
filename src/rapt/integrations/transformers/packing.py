"""Where packed sequences start. Offsets count the tokens of the flattened batch."""

import torch
from torch import Tensor
from torch.nn import functional
from transformers.utils.import_utils import is_cuda_stream_capturing

from rapt.integrations.transformers.functions import Labels
from rapt.problem.tensors import count_requests

_MOST_COMPILED_OFFSETS = 2**20


def offsets_at(breaks: Tensor) -> Tensor:
    """`breaks` is [batch, tokens]: whether each token starts a sequence. A row's first does in any case."""
    first = torch.arange(breaks.shape[1], device=breaks.device) == 0
    starts = functional.pad((breaks | first).flatten(), (0, 1), value=True)
    if torch.compiler.is_compiling():
        return _bounded(starts.nonzero()[:, 0].int())
    if not is_cuda_stream_capturing():
        return starts.nonzero()[:, 0].int()
    # A graph's shapes are fixed, so there is room for a sequence at every token, and those left over are empty.
    places = torch.arange(len(starts), dtype=torch.int32, device=starts.device)
    return torch.where(starts, places, len(starts) - 1).sort().values


def _bounded(offsets: Tensor) -> Tensor:
    """Without bounds on their number, the compiler could not decide Rapt's checks of the batch size."""
    torch._check(offsets.shape[0] >= 2)
    torch._check(offsets.shape[0] <= _MOST_COMPILED_OFFSETS)
    return offsets


def around_padding(starts: Tensor, real: Tensor) -> tuple[Tensor, Tensor] | None:
    """Offsets, and each sequence's number of real tokens, which come first. None if padding splits a document.

    `starts` and `real` are [batch, tokens]. Left padding becomes a sequence without keys. This waits for the GPU.
    """
    breaks = starts | (real & (real.cumsum(1) == 1))
    if (real[:, 1:] & ~real[:, :-1] & ~breaks[:, 1:]).any():
        return None
    offsets = offsets_at(breaks)
    return offsets, functional.pad(real.flatten().cumsum(0, dtype=torch.int32), (1, 0))[offsets].diff()


def check_pair(cu_seq_lens_q: Tensor | None, cu_seq_lens_k: Tensor | None, device: torch.device) -> list[Tensor]:
    given = {"cu_seq_lens_q": cu_seq_lens_q, "cu_seq_lens_k": cu_seq_lens_k}
    queries, keys = (count_requests(name, offsets, None) for name, offsets in given.items())
    if queries != keys:
        raise ValueError(f"cu_seq_lens_q has {queries} sequences and cu_seq_lens_k has {keys}; they must be equal")
    return [offsets.to(device) for offsets in given.values() if offsets is not None]


def cut_at_both(found: Tensor, given: Tensor) -> Tensor:
    """An offset that both have makes an empty sequence."""
    offsets = torch.cat([found, given]).sort().values
    return _bounded(offsets) if torch.compiler.is_compiling() else offsets


def labels(q_offsets: Tensor, kv_offsets: Tensor, batch: int, queries: int, keys: int) -> Labels:
    def numbered(offsets: Tensor, tokens: int) -> Tensor:
        places = torch.arange(batch * tokens, dtype=offsets.dtype, device=offsets.device)
        return torch.bucketize(places, offsets.contiguous(), right=True).view(batch, tokens)

    return Labels(numbered(q_offsets, queries), numbered(kv_offsets, keys))
