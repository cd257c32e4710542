"""Ranges of a prompt, such as an image's tokens, that see each other whatever the causal mask says."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt.problem.spec import MAX_ROWS


class Ranges(NamedTuple):
    first: Tensor  # [tokens]: of the range that holds each new token; past every key if none does
    last: Tensor
    row_of_position: Tensor  # [requests]: add a position to get its row in q
    longest: int

    def options(self, left: int | None, is_clamped: bool) -> dict[str, Any]:
        """For a layer whose window reaches `left` keys back. `is_clamped` keeps a range within that window too."""
        first, last, row_of_position, longest = self
        reach = MAX_ROWS // 4 if left is None else left

        def is_seen(request: Any, head: Any, query: Any, key: Any) -> Any:
            row = row_of_position[request] + query
            return ((key <= query) & (query - key <= reach)) | ((first[row] <= key) & (key <= last[row]))

        # The window skips the blocks that the function would hide.
        window = left if left is None or is_clamped else max(left, longest), longest
        return {"causal": False, "window": window, "mask_mod": is_seen}


def token_ranges(
    by_request: dict[int, list[tuple[int, int]]] | None, q_offsets: Tensor, kv_lens: Tensor, tokens: int
) -> Ranges | None:
    """`by_request` has inclusive positions. A table by token keeps their number out of the kernel."""
    lists = [[(a, b) for a, b in (by_request or {}).get(request) or () if a < b] for request in range(len(kv_lens))]
    if not (most := max(map(len, lists), default=0)):
        return None
    padded = [own + [(0, -1)] * (most - len(own)) for own in lists]
    table = torch.tensor(padded, dtype=torch.int32, device="cpu", pin_memory=kv_lens.is_cuda)
    row, row_of_position = torch.arange(tokens, dtype=torch.int32, device=kv_lens.device), q_offsets[1:] - kv_lens
    request = torch.searchsorted(q_offsets[1:], row, right=True).clamp_(max=len(lists) - 1)
    position = (row - row_of_position[request])[:, None]
    first, last = table.to(kv_lens.device, non_blocking=True)[request].unbind(-1)
    is_outside = (position < first) | (last < position)
    bounds = first.masked_fill(is_outside, MAX_ROWS).amin(1), last.masked_fill(is_outside, -1).amax(1)
    return Ranges(*bounds, row_of_position, max(b - a for own in lists for a, b in own))
