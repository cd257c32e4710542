"""Turns selected entries into pool rows."""

import torch

from rapt.problem.dsv4.records import Translate
from rapt.problem.spec import INT32_MAX
from rapt.reference.rows import write_rows


def translate(call: Translate) -> None:
    tokens, topk = call.picks.shape
    batch, width = call.table.shape
    edges = call.offsets[: tokens + 1].long().clamp(0, len(call.out))
    if call.skips is None:
        skips = call.positions[:tokens].long().clamp(-1, call.window - 1) + 1
    else:
        skips = call.skips[:tokens].long().clamp(0, len(call.out))
    owners = call.batch_ids[:tokens, None].long()
    column = torch.arange(topk, device=edges.device)
    wanted = (owners >= 0) & (owners < batch) & (column < (edges.diff() - skips)[:, None])

    picks = call.picks.long()
    blocks = call.table[owners.clamp(0, batch - 1), (picks // call.capacity).clamp(0, width - 1)].long()
    rows = call.base + blocks.clamp(0, INT32_MAX + 1) * call.capacity + picks % call.capacity
    rows = rows.masked_fill((picks < 0) | (blocks < 0) | (rows > INT32_MAX), -1).to(call.out.dtype)
    places = (edges[:-1, None] + column).flatten()
    write_rows(call.out[:, None], places, torch.zeros_like(places), rows.flatten(), wanted.flatten())
