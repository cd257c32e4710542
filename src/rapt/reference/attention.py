"""Attention by online softmax over blocks of keys, so that memory is linear in length.

Scores and softmax state have the axes [requests, kv_heads, group, rows, ...].
"""

import math

import torch

from rapt.problem.spec import Operands, Problem
from rapt.reference import blocks
from rapt.reference.dropout import dropout_factors
from rapt.reference.eight_bit import Quantizer, round_weights
from rapt.reference.rows import write_rows
from rapt.reference.tiling import Tile, key_blocks, tiles


def attend(problem: Problem, operands: Operands) -> None:
    if (rows := operands.q.shape[1]) < problem.q_rows:  # than a plan was made with
        problem = problem._replace(q_rows=rows, batch=problem.batch if problem.ragged_q else rows)
        kv_lens = operands.lengths.kv_lens
        assert kv_lens is not None
        operands = operands._replace(lengths=operands.lengths._replace(kv_lens=kv_lens[: problem.batch]))
    operands.out.zero_()
    if operands.lse is not None:
        operands.lse.fill_(-math.inf)
    device = operands.q.device
    with blocks.without_autocast(device):
        if operands.q_rope is not None:
            operands = operands._replace(q=torch.cat([operands.q, operands.q_rope], -1))
        for tile in tiles(problem, operands.lengths, device):
            _attend_tile(problem, operands, tile)


def _attend_tile(problem: Problem, operands: Operands, tile: Tile) -> None:
    entry, token = blocks.query_rows(problem, tile)
    q = blocks.descaled(blocks.by_head(problem, operands.q[entry, token]), operands.q_scale, tile)
    quantizer = Quantizer(problem, operands, tile) if problem.quantize and operands.k.numel() else None
    if quantizer is not None:
        q = quantizer.queries(q)

    # The state starts as the sink alone; without one its logit is -inf, and the first block scales its weight to 0.
    peak = q.new_full((*q.shape[:-1], 1), -math.inf)
    if operands.sinks is not None:
        peak[:] = blocks.split_heads(problem, operands.sinks[None, :, None, None])
    total = torch.ones_like(peak)
    largest = torch.full_like(peak, -math.inf)
    weighted = q.new_zeros((*q.shape[:-1], problem.v_dim))

    for block in key_blocks(problem, tile) if operands.k.numel() else ():
        visible = blocks.visible(problem, operands, tile, block, token)
        if problem.has_masks and visible.is_cpu and not visible.any():
            continue
        k, v = blocks.load_keys(problem, operands, tile, block)
        if problem.invariant:  # a matrix product's rounding follows its operands' strides
            k, v = k.contiguous(), v.contiguous()
        if quantizer is not None:
            k, v = quantizer.keys(k, block), quantizer.values(v, block) if problem.quantize == "qkv" else v
        scores = blocks.add_biases(problem, operands, tile, block, blocks.products(problem, q, k))
        scores = blocks.logits(problem, operands, tile, block, scores).masked_fill_(~visible, -math.inf)
        # A zero weight does not hide a NaN, so the values that no row sees are cleared.
        v = v.masked_fill_(~visible.flatten(2, 3).any(2)[..., None], 0)

        largest = torch.maximum(largest, scores.amax(-1, keepdim=True))
        new_peak = torch.maximum(peak, largest)
        finite_peak = new_peak.masked_fill(new_peak == -math.inf, 0)
        weights, decay = scores.sub_(finite_peak).exp_(), (peak - finite_peak).exp_()
        total = total * decay + weights.sum(-1, keepdim=True)
        if operands.dropout_seed is not None:
            weights *= dropout_factors(problem, operands.dropout_seed, tile, block)
        weighted = weighted * decay
        if quantizer is not None and problem.quantize == "qkv":
            weighted += weights.sum(-1, keepdim=True) * quantizer.v_mean[:, :, None]
        if problem.has_fp8_weights:
            weights = round_weights(weights)
        weighted += (weights.flatten(2, 3) @ v).view_as(weighted)
        peak = new_peak

    overlong = tile.queries.is_cut | tile.keys.is_cut
    if problem.tree_width:
        overlong |= tile.queries.length > problem.tree_width
    total = total.masked_fill(overlong.view(-1, 1, 1, 1, 1), math.nan)
    where = entry.flatten(), token.flatten()
    out = (weighted / total.masked_fill(total == 0, 1)).to(operands.out.dtype)
    write_rows(operands.out, *where, blocks.by_token(out), tile.real.flatten())
    if operands.lse is not None:
        write_rows(operands.lse, *where, blocks.by_token(peak + total.log()).squeeze(-1), tile.real.flatten())
    if operands.max_logits is not None:
        write_rows(operands.max_logits, *where, blocks.by_token(largest).squeeze(-1), tile.real.flatten())
