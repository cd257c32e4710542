"""Makes the compressed entries that a step completes."""

import torch
from torch import Tensor

from rapt.problem.dsv4.formats import FORMATS, LAYER_FORMAT
from rapt.problem.dsv4.records import Compress, Compressor, RowWrite
from rapt.reference.dsv4.fp8_rows import write_fp8_rows
from rapt.reference.dsv4.quantise import rounded, to_fp8
from rapt.reference.dsv4.rings import read_plan
from rapt.reference.dsv4.rotary import normalise, rotate, rotations_at
from rapt.reference.rows import write_rows


def compress(call: Compress) -> None:
    token, slot, position, wanted = read_plan(call.plan, call.slots, call.compressors[0].gates)
    for compressor in call.compressors:
        gates, gamma, pool = compressor[:3]
        (ratio, width), (blocks, capacity, _), dim = gates.bias.shape, pool.shape, len(gamma)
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
        rows = rounded(rows.to(call.dtype), compressor.rounding, 2 * len(call.turns))
        _store(compressor, block, entry % capacity, rows, placed)


def _store(compressor: Compressor, block: Tensor, row: Tensor, rows: Tensor, placed: Tensor) -> None:
    pool = compressor.pool
    if pool.dtype == torch.uint8:
        pages = pool.flatten(0, 1)[:, None, : FORMATS[LAYER_FORMAT].row_bytes]
        write_fp8_rows(RowWrite(rows, pages, torch.where(placed, block * pool.shape[1] + row, -1), LAYER_FORMAT))
    elif compressor.scales is not None:
        keys, scales = to_fp8(rows, rows.shape[1])
        write_rows(pool.view(torch.uint8), block, row, keys.view(torch.uint8), placed)
        write_rows(compressor.scales, block, row, scales[:, 0], placed)
    else:
        write_rows(pool, block, row, rows, placed)
