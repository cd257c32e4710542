"""Where packed sequences start. Offsets count the tokens of the flattened batch."""

import torch
from torch import Tensor
from torch.nn import functional
from transformers.utils.import_utils import is_cuda_stream_capturing

from rapt.problem.tensors import count_requests


def offsets_at(breaks: Tensor) -> Tensor:
    """`breaks` is [batch, tokens - 1]: whether each token after a row's first starts a sequence."""
    starts = functional.pad(functional.pad(breaks, (1, 0), value=True).flatten(), (0, 1), value=True)
    if torch.compiler.is_compiling() or not is_cuda_stream_capturing():
        offsets = starts.nonzero()[:, 0].int()
        torch._check(offsets.shape[0] > breaks.shape[0])  # which the compiler could not know
        return offsets
    # A graph's shapes are fixed, so there is room for a sequence at every token, and those left over are empty.
    places = torch.arange(len(starts), dtype=torch.int32, device=starts.device)
    return torch.where(starts, places, len(starts) - 1).sort().values


def restarts(position_ids: Tensor, batch: int) -> Tensor | None:
    """The offsets, if positions go back to 0 within a row."""
    breaks = position_ids[:, 1:] == 0
    if torch.compiler.is_compiling() or is_cuda_stream_capturing():
        torch._assert_async(
            ~breaks.any(), "position_ids packs several sequences; in a graph that needs use_cache=False"
        )
        return None
    return offsets_at(breaks.expand(batch, -1)) if breaks.any() else None


def check_pair(cu_seq_lens_q: Tensor | None, cu_seq_lens_k: Tensor | None, device: torch.device) -> list[Tensor]:
    given = {"cu_seq_lens_q": cu_seq_lens_q, "cu_seq_lens_k": cu_seq_lens_k}
    queries, keys = (count_requests(name, offsets, None) for name, offsets in given.items())
    if queries != keys:
        raise ValueError(f"cu_seq_lens_q has {queries} sequences and cu_seq_lens_k has {keys}; they must be equal")
    return [offsets.to(device) for offsets in given.values() if offsets is not None]


def cut_at_both(offsets: Tensor, others: Tensor) -> Tensor:
    """An offset that both have makes an empty sequence."""
    return torch.cat([offsets, others]).sort().values


def same_sequence(q_offsets: Tensor, kv_offsets: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """As a mask, [batch, 1, queries, keys]."""

    def numbered(offsets: Tensor, tokens: int) -> Tensor:
        places = torch.arange(batch * tokens, dtype=offsets.dtype, device=offsets.device)
        return torch.bucketize(places, offsets.contiguous(), right=True).view(batch, 1, tokens)

    return numbered(q_offsets, queries)[..., None] == numbered(kv_offsets, keys)[..., None, :]
