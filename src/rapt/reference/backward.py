"""Attention's gradients, from weights recomputed block by block, so that memory is linear in length.

A zero weight does not hide a NaN, so whatever takes no part is cleared as it is loaded: rows without a softmax, their
incoming gradients, and keys that no row of the tile sees.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rapt.problem.functions.derivative import derivative
from rapt.problem.spec import Gradients, Operands, Problem
from rapt.reference import blocks
from rapt.reference.dropout import dropout_factors
from rapt.reference.rows import write_rows
from rapt.reference.tiling import Tile, key_blocks, tiles

# From here on, an LSE's rounding error shows in the weights.
_COARSE_LSE = 2.0**8


class _Sums(NamedTuple):
    """The gradients that several tiles add to, in fp32."""

    k: Tensor
    v: Tensor
    bias: Tensor | None
    sinks: Tensor | None


class _Rows(NamedTuple):
    """A tile's rows, each [requests, kv_heads, group, rows, n] in fp32."""

    live: Tensor  # bool: the row is real, and has a key or a sink
    q: Tensor
    grad_out: Tensor
    lse: Tensor
    delta: Tensor  # what the softmax subtracts from the gradient of each of the row's weights
    remainder: Tensor | float = 0.0  # what rounding took from the LSE


def differentiate(problem: Problem, operands: Operands) -> None:
    gradients, device = operands.gradients, operands.q.device
    assert gradients is not None
    sums = _Sums(
        _zeros(gradients.k),
        _zeros(gradients.v),
        None if gradients.bias is None else _zeros(gradients.bias),
        None if gradients.sinks is None else _zeros(gradients.sinks),
    )
    gradients.q.zero_()
    with blocks.without_autocast(device):
        for tile in tiles(problem, operands.lengths, device):
            _differentiate_tile(problem, operands, gradients, sums, tile)
    for result, total in zip((gradients.k, gradients.v, gradients.bias, gradients.sinks), sums, strict=True):
        if result is not None and total is not None:
            result.copy_(total)


def _zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.float32)


def _differentiate_tile(problem: Problem, operands: Operands, gradients: Gradients, sums: _Sums, tile: Tile) -> None:
    entry, token = blocks.query_rows(problem, tile)
    rows = _load_rows(problem, operands, gradients, tile, (entry, token))
    coarse = rows.live & (rows.lse.abs() >= _COARSE_LSE)
    if coarse.any() if coarse.is_cpu else problem.may_offset_rows:
        rows = rows._replace(remainder=_lse_remainder(problem, operands, tile, token, rows).where(coarse, 0))
    if sums.sinks is not None:
        weights = (_sink_exponents(problem, operands, rows) - rows.remainder).exp()
        sums.sinks.sub_((weights * rows.delta).where(rows.live, 0).sum((0, 3, 4)).flatten())

    grad_q = torch.zeros_like(rows.q)
    for block in key_blocks(problem, tile) if operands.k.numel() else ():
        visible = blocks.visible(problem, operands, tile, block, token) & rows.live
        if problem.has_masks and visible.is_cpu and not visible.any():
            continue
        grad_q += _differentiate_block(problem, operands, sums, tile, block, rows, visible)
    grad_q = blocks.by_token(grad_q).to(problem.dtype)
    write_rows(gradients.q, entry.flatten(), token.flatten(), grad_q, tile.real.flatten())


def _load_rows(
    problem: Problem, operands: Operands, gradients: Gradients, tile: Tile, where: tuple[Tensor, Tensor]
) -> _Rows:
    assert operands.lse is not None
    lse = blocks.by_head(problem, operands.lse[where][..., None])
    live = tile.real[:, None, None, :, None] & (lse != -math.inf)

    def load(tensor: Tensor) -> Tensor:
        return blocks.by_head(problem, tensor[where]).where(live, 0)

    out, grad_out = load(operands.out), load(gradients.out)
    if operands.sinks is not None:
        only_sink = (lse == _sinks(problem, operands.sinks)) & (out == 0).all(-1, keepdim=True)
        grad_out = grad_out.masked_fill(only_sink, 0)
    delta = (grad_out * out).sum(-1, keepdim=True)
    if gradients.lse is not None:
        delta -= load(gradients.lse[..., None])
    return _Rows(live, load(operands.q), grad_out, lse, delta)


def _sinks(problem: Problem, sinks: Tensor) -> Tensor:
    return blocks.split_heads(problem, sinks.float()[None, :, None, None])


def _sink_exponents(problem: Problem, operands: Operands, rows: _Rows) -> Tensor:
    if operands.sinks is None:
        return torch.full_like(rows.lse, -math.inf)
    return _sinks(problem, operands.sinks) - rows.lse


def _lse_remainder(problem: Problem, operands: Operands, tile: Tile, token: Tensor, rows: _Rows) -> Tensor:
    """Beside a bias of -1e9 on all n keys of a row, log(n) rounds to nothing, and each would weigh 1, not 1/n."""
    total = _sink_exponents(problem, operands, rows).exp()
    for block in key_blocks(problem, tile) if operands.k.numel() else ():
        k, _ = blocks.load_keys(problem, operands, tile, block)
        scores = blocks.add_biases(problem, operands, tile, block, blocks.products(problem, rows.q, k))
        scores = blocks.logits(problem, operands, tile, block, scores)
        visible = blocks.visible(problem, operands, tile, block, token)
        total += scores.sub_(rows.lse).exp_().where(visible, 0).sum(-1, keepdim=True)
    # The LSE may be that of more keys than this call's, so only what rounding can explain is put back.
    rounding = rows.lse.abs() * torch.finfo(torch.float32).eps
    return total.log().where(total.log().abs() <= rounding, 0)


def _differentiate_block(
    problem: Problem, operands: Operands, sums: _Sums, tile: Tile, block: range, rows: _Rows, visible: Tensor
) -> Tensor:
    """Adds to the sums, and returns the block's share of the queries' gradient."""
    seen = visible.flatten(2, 3).any(2)[..., None]
    k, v = (tensor.where(seen, 0) for tensor in blocks.load_keys(problem, operands, tile, block))
    scores = blocks.products(problem, rows.q, k)
    cap_slope = None if problem.softcap is None else 1 - (scores / problem.softcap).square()
    biased = blocks.add_biases(problem, operands, tile, block, scores)
    exponents = blocks.logits(problem, operands, tile, block, biased).sub_(rows.lse).sub_(rows.remainder)
    weights = exponents.exp_().where(visible, 0)

    grad_out = rows.grad_out.flatten(2, 3)
    grad_weights, kept_weights = (grad_out @ v.mT).view_as(weights), weights
    if operands.dropout_seed is not None:
        factors = dropout_factors(problem, operands.dropout_seed, tile, block)
        grad_weights, kept_weights = grad_weights * factors, weights * factors
    grad_scores = (weights * (grad_weights - rows.delta)).where(visible, 0)
    if operands.score_mod is not None and operands.gradients is not None:
        function = derivative(operands.score_mod, operands.gradients.learned)
        own = blocks.apply(function, problem, tile, block, biased, grad_scores, visible.new_ones(()))
        grad_scores = own.expand_as(weights).contiguous()
    if sums.bias is not None:
        _add_to_bias(sums.bias, tile, block, grad_scores.flatten(1, 2))
    if cap_slope is not None:
        grad_scores *= cap_slope
    grad_products = grad_scores.mul_(problem.scale).flatten(2, 3)

    # An index repeats only for keys that a request lacks. Those add zeros, so the order of additions changes no bit.
    where = blocks.key_rows(problem, tile, block)
    grad_k, grad_v = grad_products.mT @ rows.q.flatten(2, 3), kept_weights.flatten(2, 3).mT @ grad_out
    for total, share in ((sums.k, grad_k), (sums.v, grad_v)):
        total.index_put_(where, share.where(seen, 0).transpose(1, 2), accumulate=True)
    return (grad_products @ k).view_as(rows.q)


def _add_to_bias(total: Tensor, tile: Tile, block: range, grad_scores: Tensor) -> None:
    """`grad_scores` is [requests, heads, rows, keys]; `total` has size 1 on the axes along which the bias repeats."""
    for axis, span in ((2, tile.rows), (3, block)):
        if total.shape[axis] > 1:
            total = total.narrow(axis, span.start, len(span))
    if total.shape[0] == 1:
        total += grad_scores.sum_to_size(total.shape)
    else:
        total[tile.requests] += grad_scores.sum_to_size(len(tile.requests), *total.shape[1:])
