"""The masks of a verification step."""

from typing import Any

import torch
from sglang.srt.runtime_context import get_spec
from torch import Tensor


def tree_of(drafts: Any, older: Tensor) -> Tensor:
    """Rapt's `tree_mask`, for requests with `older` keys. SGLang's is flat, and on a GPU covers those keys too."""
    from sglang.srt.speculative.eagle_utils import TreeMaskMode, default_tree_mask_mode

    mask, width = drafts.custom_mask, drafts.draft_token_num
    if not len(mask):  # an idle data-parallel rank, whose requests are all padding
        mask = mask.new_ones(1)
    skipped = older.long() if default_tree_mask_mode() == TreeMaskMode.FULL_MASK else torch.zeros_like(older).long()
    row_lengths = (skipped + width)[:, None].expand(-1, width).flatten()
    entries = row_lengths.cumsum(0)[:, None] + torch.arange(-width, 0, device=older.device)
    # The mask ends before the requests that pad a graph's batch.
    return mask[entries.clamp_(max=len(mask) - 1)].bool()


def tree_positions(tree_mask: Tensor, kv_lens: Tensor) -> Tensor:
    """A draft sees itself and its ancestors, so their number gives its depth."""
    width = tree_mask.shape[1]
    return (tree_mask.sum(1, dtype=torch.int32).view(-1, width) + (kv_lens - (width + 1))[:, None]).flatten()


def unread_mask(runner: Any) -> Any:
    """For chains of drafts. Without it, SGLang fills a mask of all keys in every step."""
    from sglang.srt.layers.attention.verify_mask import VerifyMask
    from sglang.srt.speculative.eagle_utils import TreeMaskMode

    requests, width = runner.req_to_token_pool.size, get_spec().speculative_num_draft_tokens
    buffer = torch.zeros(requests * width * width, dtype=torch.bool, device=runner.device)
    return VerifyMask(buffer=buffer, mode=TreeMaskMode.QLEN_ONLY, max_bs=requests, is_read=False)
