"""A layer's parameters, under the names that transformers gives them."""

from typing import Any

import torch
from torch import Tensor, nn

from rapt.dsv4.config import Config


class Compressor(nn.Module):
    def __init__(self, config: Config, ratio: int, dim: int, width: int, **factory: Any) -> None:
        super().__init__()
        self.position_bias = nn.Parameter(torch.zeros(ratio, width, **factory))
        self.kv_proj = nn.Linear(config.hidden_size, width, bias=False, **factory)
        self.gate_proj = nn.Linear(config.hidden_size, width, bias=False, **factory)
        self.kv_norm = nn.RMSNorm(dim, config.rms_norm_eps, **factory)


def make_compressor(config: Config, kind: str, **factory: Any) -> Compressor | None:
    if kind == "sliding":
        return None
    if kind == "hca":
        return Compressor(config, config.hca_ratio, config.head_dim, config.head_dim, **factory)
    heads, dim = config.index_n_heads, config.index_head_dim
    compressor = Compressor(config, config.csa_ratio, config.head_dim, 2 * config.head_dim, **factory)
    compressor.indexer = indexer = Compressor(config, config.csa_ratio, dim, 2 * dim, **factory)
    indexer.q_b_proj = nn.Linear(config.q_lora_rank, heads * dim, bias=False, **factory)
    indexer.scorer = nn.ModuleDict({"weights_proj": nn.Linear(config.hidden_size, heads, bias=False, **factory)})
    return compressor


def compressors_of(layer: Any) -> list[Any]:
    """Attention's, then the indexer's."""
    if layer.kind == "sliding":
        return []
    return [layer.compressor, layer.compressor.indexer] if layer.kind == "csa" else [layer.compressor]


def gate_projections(layer: Any) -> list[nn.Module]:
    """Each compressor's kv and score, and the weights of the indexer's heads."""
    gates = [linear for module in compressors_of(layer) for linear in (module.kv_proj, module.gate_proj)]
    return [*gates, layer.compressor.indexer.scorer.weights_proj] if layer.kind == "csa" else gates


def fp32_projections(layer: Any) -> list[nn.Module]:
    """The first of `gate_projections`, which DeepSeek's numerics do not round."""
    return gate_projections(layer)[: 2 * len(compressors_of(layer))] if layer.config.numerics == "deepseek" else []


def input_projections(layer: Any) -> list[nn.Module]:
    return [layer.q_a_proj, layer.kv_proj, *gate_projections(layer)]


def query_projections(layer: Any) -> list[nn.Module]:
    return [layer.q_b_proj, layer.compressor.indexer.q_b_proj] if layer.kind == "csa" else [layer.q_b_proj]


def project_output(layer: Any, heads: Tensor) -> Tensor:
    """From [tokens, heads, dim] to [tokens, hidden]."""
    return layer.o_b_proj(layer.o_a_proj(heads.flatten(1).unflatten(1, (layer.config.o_groups, -1))).flatten(1))
