"""Writes new tokens to a paged cache."""

import torch
from torch import Tensor

from rapt.problem.append import Append, CacheWrite, SlotWrite
from rapt.reference.rows import clamped_spans, write_rows


def append(call: Append) -> None:
    tokens = call.writes[0].rows.shape[0]
    pages, page_size = call.writes[0].cache.shape[:2]
    batch, table_width = call.page_table.shape
    capacity = table_width * page_size

    token = torch.arange(tokens, device=call.page_table.device)
    if call.q_offsets is None:
        request, start, end = token, token, token + 1
    else:
        spans = clamped_spans(call.q_offsets, None, batch, tokens, token.device)
        request = (torch.searchsorted(spans.start, token, right=True) - 1).clamp(min=0)
        start, end = spans.start[request], (spans.start + spans.length)[request]
    kv_len = call.kv_lens[request].long()
    position = (kv_len - (end - token)).clamp(0, capacity - 1)
    page = call.page_table[request, position // page_size].long()
    wanted = (start <= token) & (token < end) & (end - token <= kv_len) & (kv_len <= capacity)
    wanted &= (page >= 0) & (page < pages)
    for write in call.writes:
        write_rows(write.cache, page, position % page_size, _stored_values(write), wanted)


def write_slots(call: SlotWrite) -> None:
    pages, page_size = call.writes[0].cache.shape[:2]
    slots = call.slots.long()
    wanted = (slots >= 0) & (slots < pages * page_size)
    for write in call.writes:
        write_rows(write.cache, slots // page_size, slots % page_size, _stored_values(write), wanted)


def _stored_values(write: CacheWrite) -> Tensor:
    if write.scale is None:
        return write.rows
    rows = write.rows.float()
    # Some devices divide by a Python number by multiplying with its reciprocal, which rounds differently.
    scale = write.scale.float()[:, None] if isinstance(write.scale, Tensor) else rows.new_full((), write.scale)
    largest = torch.finfo(write.cache.dtype).max
    return (rows / scale).clamp(-largest, largest).to(write.cache.dtype)
