"""Chunked local attention, in which a token sees only its own chunk of the context."""

import torch
from torch import Tensor

from rapt.problem.arithmetic import ceil_div


def split_at_chunks(
    page_table: Tensor, kv_lens: Tensor, q_offsets: Tensor | None, *, longest: int, chunk: int, page_size: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The same metadata, with a request for each chunk that `longest` new tokens could touch.

    Unlike a mask, this keeps the fastest kernels and reads no earlier chunk, which SGLang may have freed.
    """

    def steps(count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=kv_lens.device)

    pieces, pages = ceil_div(max(longest, 1) - 1, chunk) + 1, chunk // page_size
    older = (kv_lens - (1 if q_offsets is None else q_offsets.diff())).clamp_(min=0)[:, None]
    starts = (older // chunk + steps(pieces)) * chunk
    columns = (starts[:, :1] // page_size + steps(pieces * pages)).clamp_(max=page_table.shape[1] - 1)
    table = page_table.gather(1, columns.long()).view(-1, pages)
    lens = (kv_lens[:, None] - starts).clamp_(0, chunk).flatten()
    if q_offsets is None:
        return table, lens, None
    first_rows = torch.minimum(q_offsets[:-1, None] + (starts - older).clamp_(min=0), q_offsets[1:, None])
    return table, lens, torch.cat([first_rows.flatten(), q_offsets[-1:]])
