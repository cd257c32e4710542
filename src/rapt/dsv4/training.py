"""A layer over whole sequences, with no cache: PyTorch operations around `sparse_attention`, all differentiable."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm

from rapt.dsv4.frequencies import turns
from rapt.dsv4.launch import beside_attention
from rapt.dsv4.projections import input_dtypes
from rapt.dsv4.weights import project_output
from rapt.ops.indexer import select_entries
from rapt.ops.sparse import sparse_attention
from rapt.problem.tensors import check_shape, check_tensor
from rapt.reference.dsv4.rotary import normalise, rotate, rotations_at

# The indexer's kernel is compiled for its block size, so that may not follow the length.
KEYS_A_BLOCK = 64


def attend_whole(layer: Any, x: Tensor, pipeline: str | None) -> Tensor:
    config, eps = layer.config, layer.config.rms_norm_eps
    device, axes = layer.sinks.device, ("batch", "tokens", "hidden_size")
    batch, length, _ = check_tensor("hidden_states", x, input_dtypes(layer.q_a_proj, device), device, axes).shape
    check_shape("hidden_states", x, (batch, length, config.hidden_size), "[batch, tokens, hidden_size], with no step")
    position = torch.arange(length, dtype=torch.int32, device=x.device)
    rotations = rotations_at(position, turns(config, layer.kind, x.device))

    latent = layer.q_a_proj(x)
    dtype = latent.dtype
    latent = normalise(latent, layer.q_a_norm.weight, eps).to(dtype)
    q = layer.q_b_proj(latent).unflatten(2, (config.num_attention_heads, config.head_dim))
    q = rotate(rms_norm(q, (config.head_dim,), eps=eps).to(dtype), rotations[:, None])
    rows = rotate(normalise(layer.kv_proj(x), layer.kv_norm.weight, eps), rotations).to(dtype)
    # Rows are numbered within their sequence at first: its tokens, then its entries.
    listed = position[:, None] - position[: config.sliding_window]
    listed = listed.expand(batch, *listed.shape)
    if layer.compressor is not None:
        entries = _compress(layer.compressor, x, rotations, eps).to(dtype)
        picks = _pick(layer, x, latent, rotations, beside_attention(pipeline))
        rows = torch.cat((rows, entries), 1)
        listed = torch.cat((listed, torch.where(picks < 0, -1, picks + length)), 2)
    first = torch.arange(batch, dtype=torch.int32, device=x.device)[:, None, None] * rows.shape[1]
    indices = torch.where(listed < 0, -1, listed + first).flatten(0, 1)

    out = sparse_attention(q.flatten(0, 1), rows.flatten(0, 1), indices, sinks=layer.sinks, pipeline=pipeline)
    out = rotate(cast(Tensor, out).view(q.shape), rotations[:, None], -1)
    return project_output(layer, out.flatten(0, 1)).view(x.shape)


def _compress(module: Any, x: Tensor, rotations: Tensor, eps: float) -> Tensor:
    """fp32 [batch, entries, dim]."""
    ratio, width = module.position_bias.shape
    dim, count = len(module.kv_norm.weight), x.shape[1] // ratio
    values, scores = (
        linear(x)[:, : count * ratio].unflatten(1, (count, ratio)) for linear in (module.kv_proj, module.gate_proj)
    )
    scores = scores.float() + module.position_bias.float()
    if width > dim:
        values, scores = _overlapped(values, 0.0), _overlapped(scores, -torch.inf)
    mean = (scores.softmax(2) * values).sum(2)
    return rotate(normalise(mean, module.kv_norm.weight, eps), rotations[: count * ratio : ratio])


def _overlapped(groups: Tensor, absent: float) -> Tensor:
    """Puts the first half of the columns of the group before each one ahead of the second half of its own."""
    early, late = groups.chunk(2, 3)
    before_the_first = early.new_full((len(early), 1, *early.shape[2:]), absent)
    return torch.cat((torch.cat((before_the_first, early), 1)[:, :-1], late), 2)


@torch.no_grad()
def _pick(layer: Any, x: Tensor, latent: Tensor, rotations: Tensor, backend: str | None) -> Tensor:
    """Each token's entries or -1, [batch, tokens, k]. The indexer only selects, so it gets no gradient."""
    config, (batch, length, _) = layer.config, x.shape
    ratio = len(layer.compressor.position_bias)
    count = length // ratio
    visible = torch.arange(1, length + 1, dtype=torch.int32, device=x.device) // ratio
    if layer.kind == "hca" or count <= config.index_topk or batch == 0:
        entry = torch.arange(count, dtype=torch.int32, device=x.device)
        return torch.where(entry < visible[:, None], entry, -1).expand(batch, length, count)

    indexer = layer.compressor.indexer
    q = rotate(indexer.q_b_proj(latent).unflatten(2, (config.index_n_heads, config.index_head_dim)), rotations[:, None])
    keys = pad(_compress(indexer, x, rotations, config.rms_norm_eps).to(q.dtype), (0, 0, 0, -count % KEYS_A_BLOCK))
    pool = keys.view(-1, KEYS_A_BLOCK, config.index_head_dim)
    picks = select_entries(
        q.flatten(0, 1),
        indexer.scorer.weights_proj(x).flatten(0, 1),
        pool,
        torch.arange(len(pool), dtype=torch.int32, device=x.device).view(batch, -1),
        torch.arange(batch * length, dtype=torch.int32, device=x.device) // length,
        visible.repeat(batch),
        max_entries=count,
        k=config.index_topk,
        pipeline=backend,
    )
    return picks.view(batch, length, config.index_topk)
