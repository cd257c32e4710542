"""Where packed sequences start. Offsets count the tokens of the flattened batch."""

import torch
from torch import Tensor
from torch.nn import functional
from transformers.utils.import_utils import is_cuda_stream_capturing

from rapt.problem.tensors import count_requests

_MOST_COMPILED_OFFSETS = 2**20


def offsets_at(breaks: Tensor) -> Tensor:
    """`breaks` is [batch, tokens - 1]: whether each token after a row's first starts a sequence."""
    starts = functional.pad(functional.pad(breaks, (1, 0), value=True).flatten(), (0, 1), value=True)
    if torch.compiler.is_compiling():
        offsets = starts.nonzero()[:, 0].int()
        # Without bounds on their number, the compiler could not decide Rapt's checks of the batch size.
        torch._check(offsets.shape[0] >= 2)
        torch._check(offsets.shape[0] <= _MOST_COMPILED_OFFSETS)
        return offsets
    if not is_cuda_stream_capturing():
        return starts.nonzero()[:, 0].int()
    # A graph's shapes are fixed, so there is room for a sequence at every token, and those left over are empty.
    places = torch.arange(len(starts), dtype=torch.int32, device=starts.device)
    return torch.where(starts, places, len(starts) - 1).sort().values


def restarts(position_ids: Tensor, batch: int, device: torch.device) -> list[Tensor] | None:
    """The queries' and the keys' offsets, if positions go back to their lowest within a row."""
    breaks = position_ids[:, 1:] == position_ids.amin(1, keepdim=True)
    if torch.compiler.is_compiling() or is_cuda_stream_capturing():
        torch._assert_async(
            ~breaks.any(), "position_ids packs several sequences; in a graph that needs use_cache=False"
        )
        return None
    return [offsets_at(breaks.expand(batch, -1)).to(device)] * 2 if breaks.any() else None


def check_pair(cu_seq_lens_q: Tensor | None, cu_seq_lens_k: Tensor | None, device: torch.device) -> list[Tensor]:
    given = {"cu_seq_lens_q": cu_seq_lens_q, "cu_seq_lens_k": cu_seq_lens_k}
    queries, keys = (count_requests(name, offsets, None) for name, offsets in given.items())
    if queries != keys:
        raise ValueError(f"cu_seq_lens_q has {queries} sequences and cu_seq_lens_k has {keys}; they must be equal")
    return [offsets.to(device) for offsets in given.values() if offsets is not None]


def cut_at_both(found: Tensor, given: Tensor) -> Tensor:
    """An offset that both have makes an empty sequence."""
    if not torch.compiler.is_compiling():
        return torch.cat([found, given]).sort().values
    # The compiler could not bound the sum of the two lengths, and the given offsets almost always have every cut.
    following = given[torch.bucketize(found, given).clamp(max=len(given) - 1)]
    torch._assert_async(
        (following <= found).all(), "in a graph, cu_seq_lens must start a sequence where position_ids do"
    )
    return given


def same_sequence(q_offsets: Tensor, kv_offsets: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """As a mask, [batch, 1, queries, keys]."""

    def numbered(offsets: Tensor, tokens: int) -> Tensor:
        places = torch.arange(batch * tokens, dtype=offsets.dtype, device=offsets.device)
        return torch.bucketize(places, offsets.contiguous(), right=True).view(batch, 1, tokens)

    return numbered(q_offsets, queries)[..., None] == numbered(kv_offsets, keys)[..., None, :]
