"""What the forward and backward passes share: a tile's rows, and its keys, scores and mask in one block of keys.

Scores have the axes [requests, kv_heads, group, rows, keys].
"""

import contextlib

import torch
from torch import Tensor

from rapt.problem.functions.code import Function
from rapt.problem.scalars import FP32_MAX
from rapt.problem.spec import Addressing, Operands, Problem
from rapt.reference.functions import evaluate
from rapt.reference.tiling import Tile


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def query_rows(problem: Problem, tile: Tile) -> tuple[Tensor, Tensor]:
    """The batch entry and the token, each [requests, rows], at which a tile's rows are stored."""
    token = (tile.queries.start[:, None] + indices(tile.rows, tile)).clamp(max=problem.q_rows - 1)
    return _batch_entry(tile, problem.addressing is Addressing.DENSE).expand_as(token), token


def key_rows(problem: Problem, tile: Tile, block: range | Tensor) -> tuple[Tensor, Tensor]:
    """Likewise for a block's keys, before any page table."""
    key = indices(block, tile) if isinstance(block, range) else block
    row = (tile.keys.start[:, None] + key).clamp(max=problem.kv_rows - 1)
    return _batch_entry(tile, problem.kv_entries > 1).expand_as(row), row


def load_keys(problem: Problem, operands: Operands, tile: Tile, block: range | Tensor) -> tuple[Tensor, Tensor]:
    """Copies of K and V, [requests, kv_heads, keys, dim] in fp32. Keys that a request lacks hold anything."""
    entry, row = key_rows(problem, tile, block)
    if operands.page_table is None:
        where = entry, row
    else:
        page = operands.page_table[tile.requests[:, None], row // problem.page_size]
        where = page.long().clamp(0, operands.k.shape[0] - 1), row % problem.page_size
    k, v = (stored[where].float().transpose(1, 2) for stored in (operands.k, operands.v))
    return descaled(k, operands.k_scale, tile), descaled(v, operands.v_scale, tile)


def descaled(values: Tensor, scale: Tensor | float | None, tile: Tile) -> Tensor:
    """The true values of FP8 ones, [requests, kv_heads, ...]."""
    if isinstance(scale, Tensor):
        scale = scale[tile.requests] if scale.ndim == 2 else scale[None]
        scale = scale.float()[(..., *[None] * (values.ndim - 2))]
    return values if scale is None else values * scale


def products(problem: Problem, q: Tensor, k: Tensor) -> Tensor:
    """The scores, scaled and capped."""
    scores = (q.flatten(2, 3) @ k.mT).unflatten(2, q.shape[2:4]).mul_(problem.scale)
    if problem.softcap is not None:
        scores.div_(problem.softcap).tanh_().mul_(problem.softcap)
    return scores


def add_biases(problem: Problem, operands: Operands, tile: Tile, block: range, scores: Tensor) -> Tensor:
    """Works in place."""
    if operands.bias is not None:
        bias = _dense_block(problem, operands.bias, tile, block)
        if bias.dtype == torch.float64:  # a finite bias stays finite in fp32, or it would act as a mask
            bias = torch.where(bias.isinf(), bias, bias.clamp(-FP32_MAX, FP32_MAX))
        scores += bias.float()
    if operands.alibi_slopes is not None:
        slopes = split_heads(problem, operands.alibi_slopes[tile.requests].float()[..., None, None])
        scores -= slopes * (tile.diagonal[..., None] - indices(block, tile)).abs()[:, None, None]
    return scores


def visible(problem: Problem, operands: Operands, tile: Tile, block: range, token: Tensor) -> Tensor:
    key = indices(block, tile)
    visible = (tile.first_key[..., None] <= key) & (key < tile.end_key[..., None])
    if operands.tree_mask is not None:
        column = key - (tile.keys.length - tile.queries.length)[:, None, None]
        allowed = operands.tree_mask[token[..., None], column.clamp(0, problem.tree_width - 1)]
        visible &= (column < 0) | (allowed & (column < problem.tree_width))
    visible = visible[:, None, None]
    for function in (operands.mask_mod, operands.block_mask and operands.block_mask.exact):
        if function is not None:
            visible = visible & apply(function, problem, tile, block, key)
    return visible if operands.mask is None else visible & _dense_block(problem, operands.mask, tile, block)


def logits(problem: Problem, operands: Operands, tile: Tile, block: range, biased: Tensor) -> Tensor:
    """A tensor of its own, if there is a score function."""
    if operands.score_mod is None:
        return biased
    return torch.empty_like(biased).copy_(apply(operands.score_mod, problem, tile, block, biased))


def apply(function: Function, problem: Problem, tile: Tile, block: range, scores: Tensor, *rest: Tensor) -> Tensor:
    """A mask function ignores `scores`. `rest` are a derivative's own inputs."""
    head = indices(range(problem.heads), tile).view(problem.kv_heads, problem.group, 1, 1)
    batch, shift = (x.view(-1, 1, 1, 1, 1) for x in (tile.requests, tile.diagonal[:, 0] - tile.rows.start))
    inputs = scores, batch, head, indices(tile.rows, tile)[:, None], indices(block, tile), shift
    return evaluate(function, inputs + rest, scores.device)


def _dense_block(problem: Problem, tensor: Tensor, tile: Tile, block: range) -> Tensor:
    part = split_heads(problem, tensor[tile.requests, :, tile.rows.start : tile.rows.stop, block.start : block.stop])
    is_whole = problem.invariant or problem.is_eight_bit
    return torch.nn.functional.pad(part, (0, len(block) - part.shape[-1])) if is_whole else part


def _batch_entry(tile: Tile, padded: bool) -> Tensor:
    """[requests, 1]: where each request lies along a tensor's batch axis."""
    requests = tile.requests[:, None]
    return requests if padded else torch.zeros_like(requests)


def indices(span: range, tile: Tile) -> Tensor:
    return torch.arange(span.start, span.stop, device=tile.requests.device)


def split_heads(problem: Problem, tensor: Tensor) -> Tensor:
    return tensor.unflatten(1, (problem.kv_heads, problem.group))


def by_head(problem: Problem, rows: Tensor) -> Tensor:
    """[requests, rows, heads, n] as [requests, kv_heads, group, rows, n] in fp32."""
    return split_heads(problem, rows.float().transpose(1, 2)).contiguous()


def by_token(tensor: Tensor) -> Tensor:
    """[requests, kv_heads, group, rows, n] as [requests * rows, heads, n]."""
    return tensor.flatten(1, 2).transpose(1, 2).flatten(0, 1)
