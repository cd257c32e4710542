"""Makes the compressed entries that a step completes."""

import torch

from rapt.problem.dsv4.records import Compress
from rapt.reference.dsv4.rings import read_plan
from rapt.reference.dsv4.rotary import normalise, rotate, rotations_at
from rapt.reference.rows import write_rows


def compress(call: Compress) -> None:
    token, slot, position, wanted = read_plan(call.plan, call.slots, call.compressors[0].gates)
    for gates, gamma, pool in call.compressors:
        (ratio, width), (blocks, capacity, dim) = gates.bias.shape, pool.shape
        pooled = ratio * (width // dim)
        source = torch.arange(pooled, device=pool.device)
        at, packed = position[:, None] - (pooled - 1 - source), token[:, None] - (pooled - 1 - source)
        earlier = source < call.plan[:, 3:]
        present = ((at >= 0) & (earlier | (packed >= 0)))[..., None]
        stored, packed = (slot[:, None], at % gates.kv_state.shape[1]), packed.clamp(min=0)
        fresh_scores = gates.score[packed].float() + gates.bias[at % ratio].float()
        values = torch.where(earlier[..., None], gates.kv_state[stored], gates.kv[packed].float())
        scores = torch.where(earlier[..., None], gates.score_state[stored], fresh_scores)
        if width > dim:
            values, scores = (torch.cat((x[:, :ratio, :dim], x[:, ratio:, dim:]), 1) for x in (values, scores))
        mean = (scores.masked_fill(~present, -torch.inf).softmax(1) * values.masked_fill(~present, 0)).sum(1)

        entry = position // ratio
        rows = rotate(normalise(mean, gamma, call.eps), rotations_at(entry * ratio, call.turns))
        column = entry // capacity
        block = call.table[slot, column.clamp(max=call.table.shape[1] - 1)].long()
        placed = wanted & (column < call.table.shape[1]) & (block >= 0) & (block < blocks)
        write_rows(pool, block, entry % capacity, rows.to(pool.dtype), placed)
