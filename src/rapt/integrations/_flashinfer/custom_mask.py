"""Prefill's `custom_mask`: each request's [queries, keys] booleans, flattened, one after another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt.problem.tensors import check_shape, check_tensor


def as_mask_mod(custom_mask: Tensor, q_offsets: Tensor, kv_lens: Tensor, device: torch.device) -> Callable[..., Any]:
    q_lens, kv_lens = q_offsets.cpu().diff().long(), kv_lens.cpu().long()
    sizes = q_lens * kv_lens
    flat = check_tensor("custom_mask", custom_mask, (torch.bool, torch.uint8)).flatten()
    check_shape("custom_mask", flat, (int(sizes.sum()),), "queries times keys, summed over the requests")
    # A request's first q_index is kv_len - q_len.
    origins, widths = torch.stack([sizes.cumsum(0) - sizes - (kv_lens - q_lens) * kv_lens, kv_lens]).to(device)
    seen = flat.to(device, torch.bool, copy=True)
    return lambda batch, head, q_index, kv_index: seen[origins[batch] + q_index * widths[batch] + kv_index]
