"""A layer over whole sequences, with no cache: PyTorch operations around `sparse_attention`, all differentiable."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm

from rapt.dsv4.config import Config, roundings
from rapt.dsv4.frequencies import turns
from rapt.dsv4.fusion import call_norm, fuses_norm, refuse_bypassed
from rapt.dsv4.launch import beside_attention, launch
from rapt.dsv4.projections import are_plain, input_dtypes, project_in_fp32
from rapt.dsv4.weights import compressors_of, fp32_projections, gate_projections, project_output
from rapt.ops.indexer import select_entries
from rapt.ops.sparse import sparse_attention
from rapt.problem.dsv4.records import NormRope, Vectors
from rapt.problem.tensors import check_shape, check_tensor
from rapt.reference.dsv4.quantise import rounded
from rapt.reference.dsv4.rotary import normalise, rotate, rotations_at

# The indexer's kernel is compiled for its block size, so that may not follow the length.
KEYS_A_BLOCK = 64


def attend_whole(
    layer: Any, x: Tensor, pipeline: str | None, keep: Callable[[Tensor, Sequence[Tensor]], None] | None = None
) -> Tensor:
    """`keep` gets what a cache stores, so that no module is called twice: the tokens' rows, and the gates."""
    refuse_bypassed(layer, cached=keep is not None)
    config, eps = layer.config, layer.config.rms_norm_eps
    device, axes = layer.sinks.device, ("batch", "tokens", "hidden_size")
    batch, length, _ = check_tensor("hidden_states", x, input_dtypes(layer.q_a_proj, device), device, axes).shape
    check_shape("hidden_states", x, (batch, length, config.hidden_size), "[batch, tokens, hidden_size], with no step")
    position = torch.arange(length, dtype=torch.int32, device=x.device)
    rotations = rotations_at(position, turns(config, layer.kind, x.device))

    latent = layer.q_a_proj(x)
    dtype = latent.dtype
    latent = _norm("q_a_norm", layer.q_a_norm, latent, dtype, eps).to(dtype)
    q = layer.q_b_proj(latent).unflatten(2, (config.num_attention_heads, config.head_dim))
    q = rotate(_norm_heads(layer, q).to(dtype), rotations[:, None])
    kv = rotate(_norm("kv_norm", layer.kv_norm, layer.kv_proj(x), dtype, eps), rotations).to(dtype)
    rows = kv = rounded(kv, roundings(config)[0], config.qk_rope_head_dim)
    linears = gate_projections(layer)
    gates, indexes = _gates(layer, x, linears[:2]), _runs_indexer(layer, length)
    if indexes or keep is not None:
        with torch.no_grad():
            gates += _gates(layer, x, linears[2:])
    # Rows are numbered within their sequence at first: its tokens, then its entries.
    listed = position[:, None] - position[: config.sliding_window]
    listed = listed.expand(batch, *listed.shape)
    if layer.compressor is not None:
        entries = _compress(layer, 0, gates[:2], rotations, dtype)
        picks = _pick(layer, latent, gates[2:] if indexes else (), rotations, beside_attention(pipeline))
        rows = torch.cat((rows, entries), 1)
        listed = torch.cat((listed, torch.where(picks < 0, -1, picks + length)), 2)
    first = torch.arange(batch, dtype=torch.int32, device=x.device)[:, None, None] * rows.shape[1]
    indices = torch.where(listed < 0, -1, listed + first).flatten(0, 1)

    out = sparse_attention(q.flatten(0, 1), rows.flatten(0, 1), indices, sinks=layer.sinks, pipeline=pipeline)
    out = rotate(cast(Tensor, out).view(q.shape), rotations[:, None], -1)
    out = project_output(layer, out.flatten(0, 1)).view(x.shape)
    if keep is not None:
        keep(kv, gates)
    return out


def _gates(layer: Any, x: Tensor, linears: Sequence[Any]) -> list[Tensor]:
    exact = fp32_projections(layer)
    return [project_in_fp32(x, linear) if linear in exact else linear(x) for linear in linears]


def _norm(name: str, norm: Any, x: Tensor, dtype: torch.dtype, eps: float) -> Tensor:
    """In fp32. A module that must be called gets its input in `dtype`, as in transformers."""
    return normalise(x, norm.weight, eps) if fuses_norm(norm, eps) else call_norm(name, norm, x.to(dtype)).float()


def _norm_heads(layer: Any, q: Tensor) -> Tensor:
    norm, eps = layer._modules.get("q_b_norm"), layer.config.rms_norm_eps
    if fuses_norm(norm, eps, weighted=False):
        return rms_norm(q, q.shape[-1:], eps=eps)
    # transformers has the heads before the tokens.
    return call_norm("q_b_norm", norm, q.transpose(1, 2)).transpose(1, 2)


def _compress(layer: Any, index: int, gates: Sequence[Tensor], rotations: Tensor, dtype: torch.dtype) -> Tensor:
    """[batch, entries, dim] of one of `compressors_of`, from the results of its two projections."""
    config, module, name = layer.config, compressors_of(layer)[index], ("compressor", "compressor.indexer")[index]
    ratio = len(module.position_bias)
    count = len(rotations) // ratio
    values, scores = (gate[:, : count * ratio].unflatten(1, (count, ratio)) for gate in gates)
    scores = scores.float() + module.position_bias.float()
    if layer.kind == "csa":
        values, scores = _overlapped(values, 0.0), _overlapped(scores, -torch.inf)
    mean = (scores.softmax(2) * values).sum(2)
    norm_dtype = dtype if config.numerics == "deepseek" else gates[0].dtype
    entries = _norm(f"{name}.kv_norm", module.kv_norm, mean, norm_dtype, config.rms_norm_eps)
    entries = rotate(entries, rotations[: count * ratio : ratio]).to(dtype)
    return rounded(entries, roundings(config)[index], config.qk_rope_head_dim)


def _overlapped(groups: Tensor, absent: float) -> Tensor:
    """Puts the first half of the columns of the group before each one ahead of the second half of its own."""
    early, late = groups.chunk(2, 3)
    before_the_first = early.new_full((len(early), 1, *early.shape[2:]), absent)
    return torch.cat((torch.cat((before_the_first, early), 1)[:, :-1], late), 2)


def _runs_indexer(layer: Any, length: int) -> bool:
    """While it has nothing to choose, it runs only for the sake of hooks."""
    if layer.kind != "csa":
        return False
    config, indexer = layer.config, layer.compressor.indexer
    if length // config.csa_ratio > config.index_topk:
        return True
    linears = (indexer.kv_proj, indexer.gate_proj, indexer.q_b_proj, indexer.scorer.weights_proj)
    return not (are_plain(linears) and fuses_norm(indexer.kv_norm, config.rms_norm_eps))


@torch.no_grad()
def _pick(layer: Any, latent: Tensor, gates: Sequence[Tensor], rotations: Tensor, backend: str | None) -> Tensor:
    """Each token's entries or -1, [batch, tokens, k]. The indexer only selects, so it gets no gradient.

    `gates` are the results of the indexer's three projections of the input, or empty if it does not run.
    """
    config, (batch, length, _), device = layer.config, latent.shape, latent.device
    ratio = len(layer.compressor.position_bias)
    count = length // ratio
    visible = torch.arange(1, length + 1, dtype=torch.int32, device=device) // ratio
    if gates:
        indexer = layer.compressor.indexer
        q = indexer.q_b_proj(latent).unflatten(2, (config.index_n_heads, config.index_head_dim))
        keys = _compress(layer, 1, gates[:2], rotations, q.dtype)
    if not gates or count <= config.index_topk or batch == 0:
        entry = torch.arange(count, dtype=torch.int32, device=device)
        return torch.where(entry < visible[:, None], entry, -1).expand(batch, length, count)

    pool = pad(keys, (0, 0, 0, -count % KEYS_A_BLOCK)).view(-1, KEYS_A_BLOCK, config.index_head_dim)
    picks = select_entries(
        _index_queries(config, q, rotations, backend),
        gates[2].flatten(0, 1),
        pool,
        torch.arange(len(pool), dtype=torch.int32, device=device).view(batch, -1),
        torch.arange(batch * length, dtype=torch.int32, device=device) // length,
        visible.repeat(batch),
        max_entries=count,
        k=config.index_topk,
        pipeline=backend,
    )
    return picks.view(batch, length, config.index_topk)


def _index_queries(config: Config, q: Tensor, rotations: Tensor, backend: str | None) -> Tensor:
    """Rotated, with the batch and the tokens on one axis."""
    if (rounding := roundings(config)[1]) is None:
        return rotate(q, rotations[:, None]).flatten(0, 1)
    # By the kernel, since each step in PyTorch would take a copy of them all in fp32.
    vectors = Vectors(q.flatten(0, 1).clone(memory_format=torch.contiguous_format), rotate=1, rounding=rounding)
    launch(NormRope((vectors,), rotations.repeat(len(q), 1, 1), config.rms_norm_eps), backend)
    return vectors.x
