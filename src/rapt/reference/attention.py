"""Attention by online softmax over blocks of keys, so that memory is linear in length.

Scores and softmax state have the axes [requests, kv_heads, group, rows, ...].
"""

import contextlib
import math

import torch
from torch import Tensor

from rapt.problem.spec import Addressing, Operands, Problem
from rapt.reference.rows import write_rows
from rapt.reference.tiling import Tile, key_blocks, tiles


def attend(problem: Problem, operands: Operands) -> None:
    operands.out.zero_()
    if operands.lse is not None:
        operands.lse.fill_(-math.inf)
    device = operands.q.device
    with _without_autocast(device):
        for tile in tiles(problem, operands.lengths, device):
            _attend_tile(problem, operands, tile)


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _attend_tile(problem: Problem, operands: Operands, tile: Tile) -> None:
    token = (tile.queries.start[:, None] + _indices(tile.rows, tile)).clamp(max=problem.q_rows - 1)
    entry = _batch_entry(problem, tile).expand_as(token)
    q = _split_heads(problem, operands.q[entry, token].float().transpose(1, 2)).contiguous()

    # The state starts as the sink alone; without one its logit is -inf, and the first block scales its weight to 0.
    peak = q.new_full((*q.shape[:-1], 1), -math.inf)
    if operands.sinks is not None:
        peak[:] = _split_heads(problem, operands.sinks[None, :, None, None])
    total = torch.ones_like(peak)
    weighted = q.new_zeros((*q.shape[:-1], problem.v_dim))

    for block in key_blocks(problem, tile) if operands.k.numel() else ():
        k, v = _load_keys(problem, operands, tile, block)
        visible = _visible(problem, operands, tile, block, token)
        scores = _scores(problem, operands, tile, block, q, k).masked_fill_(~visible, -math.inf)
        # A zero weight does not hide a NaN, so the values that no row sees are cleared.
        v = v.masked_fill_(~visible.flatten(2, 3).any(2)[..., None], 0)

        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        finite_peak = new_peak.masked_fill(new_peak == -math.inf, 0)
        weights, decay = scores.sub_(finite_peak).exp_(), (peak - finite_peak).exp_()
        total = total * decay + weights.sum(-1, keepdim=True)
        weighted = weighted * decay + (weights.flatten(2, 3) @ v).view_as(weighted)
        peak = new_peak

    where = entry.flatten(), token.flatten()
    out = (weighted / total.masked_fill(total == 0, 1)).to(problem.dtype)
    write_rows(operands.out, *where, _by_token(out), tile.real.flatten())
    if operands.lse is not None:
        write_rows(operands.lse, *where, _by_token(peak + total.log()).squeeze(-1), tile.real.flatten())


def _load_keys(problem: Problem, operands: Operands, tile: Tile, block: range) -> tuple[Tensor, Tensor]:
    """Copies of K and V, [requests, kv_heads, keys, dim] in fp32. Keys that a request lacks hold anything."""
    row = (tile.keys.start[:, None] + _indices(block, tile)).clamp(max=problem.kv_rows - 1)
    if operands.page_table is None:
        where = _batch_entry(problem, tile), row
    else:
        page = operands.page_table[tile.requests[:, None], row // problem.page_size]
        where = page.long().clamp(0, operands.k.shape[0] - 1), row % problem.page_size
    return _true_values(operands.k[where], operands.k_scale), _true_values(operands.v[where], operands.v_scale)


def _true_values(stored: Tensor, scale: Tensor | float | None) -> Tensor:
    values = stored.float()
    if scale is not None:
        values *= scale.float()[:, None] if isinstance(scale, Tensor) else scale
    return values.transpose(1, 2)


def _scores(problem: Problem, operands: Operands, tile: Tile, block: range, q: Tensor, k: Tensor) -> Tensor:
    scores = (q.flatten(2, 3) @ k.mT).unflatten(2, q.shape[2:4]).mul_(problem.scale)
    if problem.softcap is not None:
        scores.div_(problem.softcap).tanh_().mul_(problem.softcap)
    if operands.bias is not None:
        scores += _dense_block(problem, operands.bias, tile, block).float()
    if operands.alibi_slopes is not None:
        slopes = _split_heads(problem, operands.alibi_slopes[tile.requests].float()[..., None, None])
        scores -= slopes * (tile.diagonal[..., None] - _indices(block, tile)).abs()[:, None, None]
    return scores


def _visible(problem: Problem, operands: Operands, tile: Tile, block: range, token: Tensor) -> Tensor:
    key = _indices(block, tile)
    visible = (tile.first_key[..., None] <= key) & (key < tile.end_key[..., None])
    if operands.tree_mask is not None:
        column = key - (tile.keys.length - tile.queries.length)[:, None, None]
        allowed = operands.tree_mask[token[..., None], column.clamp(0, problem.tree_width - 1)]
        visible &= (column < 0) | (allowed & (column < problem.tree_width))
    visible = visible[:, None, None]
    return visible if operands.mask is None else visible & _dense_block(problem, operands.mask, tile, block)


def _dense_block(problem: Problem, tensor: Tensor, tile: Tile, block: range) -> Tensor:
    return _split_heads(problem, tensor[tile.requests, :, tile.rows.start : tile.rows.stop, block.start : block.stop])


def _batch_entry(problem: Problem, tile: Tile) -> Tensor:
    """[requests, 1]: where each request lies along the operands' batch axis."""
    requests = tile.requests[:, None]
    return requests if problem.addressing is Addressing.DENSE else torch.zeros_like(requests)


def _indices(span: range, tile: Tile) -> Tensor:
    return torch.arange(span.start, span.stop, device=tile.requests.device)


def _split_heads(problem: Problem, tensor: Tensor) -> Tensor:
    return tensor.unflatten(1, (problem.kv_heads, problem.group))


def _by_token(tensor: Tensor) -> Tensor:
    """[requests, kv_heads, group, rows, n] as [requests * rows, heads, n]."""
    return tensor.flatten(1, 2).transpose(1, 2).flatten(0, 1)
