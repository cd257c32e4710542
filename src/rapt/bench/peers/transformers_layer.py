"""transformers' DeepSeek-V4 attention layer, with the weights and the cached state of Rapt's. It is optional."""

import copy
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt import dsv4
from rapt.bench.timing import Call
from rapt.dsv4.config import SHARED_FIELDS


class Memory(NamedTuple):
    """What a layer has kept, at a position where no compressor has tokens waiting."""

    position: int
    window: Tensor  # [sequences, window - 1, dim]
    entries: list[Tensor]  # [sequences, entries, dim]: attention's, then the indexer's


def decode_step(layer: dsv4.Attention, x: Tensor, memory: Memory) -> Call:
    """As in a model, the rotary tables and the mask are made once for all layers, and so are not in the call."""
    tokens, positions = x[:, None], torch.full((len(x), 1), memory.position, device=x.device)
    stock, rotations = _layer_and_rotations(layer, tokens, positions)
    mask: Any = x.new_zeros((len(x), 1, 1, layer.config.sliding_window))
    # Of tokens, before each and after all.
    counts = torch.arange(memory.position + 2, device=x.device).repeat(len(x), 1)
    cache = _cache(stock.config, memory, counts)
    if _has_compressed_streams():
        mask = {"sliding_attention": mask, "compression": counts}

    @torch.no_grad()
    def run() -> Tensor:
        return stock(tokens, rotations, positions, mask, _fork(cache))[0][:, 0]

    return run


def whole_sequences(layer: dsv4.Attention, x: Tensor) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """The module, and its forward pass without a cache for inputs like x, [batch, tokens, hidden]."""
    counts = torch.arange(x.shape[1] + 1, device=x.device).repeat(len(x), 1)
    positions = counts[:, :-1]
    stock, rotations = _layer_and_rotations(layer, x, positions)
    distance = positions[:, None, :, None] - positions[:, None, None]
    mask: Any = torch.where((distance >= 0) & (distance < layer.config.sliding_window), 0.0, -torch.inf).to(x.dtype)
    if _has_compressed_streams():
        mask = {"sliding_attention": mask, "compression": counts}
    return stock, lambda tokens: stock(tokens, rotations, positions, mask)[0]


def _layer_and_rotations(layer: dsv4.Attention, tokens: Tensor, positions: Tensor) -> tuple[Any, dict[str, Any]]:
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError("transformers is not installed (pip install transformers)")
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention, DeepseekV4RotaryEmbedding

    config = _config(layer)
    with tokens.device:
        stock, rotary = DeepseekV4Attention(config, 0).eval(), DeepseekV4RotaryEmbedding(config)
    # Casting the module instead would round its rotary frequencies too.
    stock.load_state_dict(layer.state_dict(), assign=True)
    return stock, {name: rotary(tokens, positions, name) for name in ("main", "compress")}


def _config(layer: dsv4.Attention) -> Any:
    from transformers import DeepseekV4Config

    ours = layer.config
    yarn = {
        "rope_type": "yarn",
        "factor": ours.yarn_factor,
        "beta_fast": ours.yarn_beta_fast,
        "beta_slow": ours.yarn_beta_slow,
        "original_max_position_embeddings": ours.yarn_original_length,
    }
    ratio = {"sliding": 0, "csa": ours.csa_ratio, "hca": ours.hca_ratio}[layer.kind]
    settings: dict[str, Any] = {name: getattr(ours, name) for name in SHARED_FIELDS}
    settings.update(num_hidden_layers=1, compress_ratios=[ratio], rope_parameters=yarn, attn_implementation="eager")
    return DeepseekV4Config(**settings)


def _has_compressed_streams() -> bool:
    """In 5.27 the cache itself keeps the entries, and the layer takes its masks by name; in 5.17 neither is so."""
    from transformers import DynamicCache

    return hasattr(DynamicCache, "update_compressed_states")


def _cache(config: Any, memory: Memory, counts: Tensor) -> Any:
    from transformers import DynamicCache

    cache = DynamicCache(config=config)
    cache.update(memory.window[:, None], memory.window[:, None], 0)
    kept: Any = cache.layers[0]
    kept.cumulative_length = memory.position
    for name, entries in zip(("compressor", "indexer"), memory.entries, strict=False):
        if _has_compressed_streams():
            kept.update_compressed_states(entries, counts, 1, name=name)
        else:
            kept.update_compressor_states(name, entries)
    return cache


def _fork(cache: Any) -> Any:
    """The cache cannot go back, so each step gets a copy. It replaces its tensors, so they can be shared."""
    forked, kept = copy.copy(cache), copy.copy(cache.layers[0])
    vars(kept).update({name: dict(value) for name, value in vars(kept).items() if isinstance(value, dict)})
    forked.layers = [kept]
    return forked
