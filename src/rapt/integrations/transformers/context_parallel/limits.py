"""What a model may do outside attention that would come out wrong on a share of the tokens."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from rapt.integrations.transformers import mixing
from rapt.problem.errors import UnsupportedError
from rapt.problem.scalars import wrong_type


def check_model(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise wrong_type("model", model, "a transformers model, before any wrapper such as DDP or PEFT")
    if reason := _why_not(model):
        raise UnsupportedError(f"{type(model).__name__} cannot be context-parallel, since it {reason}")


def _why_not(model: Any) -> str | None:
    decoder = model.get_decoder()
    if not model.can_generate() or model.config.is_encoder_decoder:
        return "is not a decoder-only language model"
    if "position_ids" not in inspect.signature(type(model).forward).parameters:
        return "takes no position_ids"
    convolves = any(isinstance(part, nn.Conv1d) and part.kernel_size != (1,) for part in decoder.modules())
    if convolves or mixing.recurs(decoder if isinstance(decoder, PreTrainedModel) else model):
        return "has recurrent or convolution layers"
    # Its layers would show that only on a share that is long enough to have a compressed key.
    if any("compressed" in kind for kind in getattr(model.config.get_text_config(), "layer_types", None) or ()):
        return "compresses neighbouring tokens"
    if any(getattr(part, "attn_temperature_tuning", False) for part in decoder.modules()):
        return "scales its queries by their index, not by position_ids"
    return None


def check_positions(model: Any, given: Mapping[str, Any], positions: Tensor) -> None:
    """`positions` are those of all ranks."""
    embeddings = getattr(model.base_model, "embeddings", None)
    if "position_ids" not in given and hasattr(embeddings, "create_position_ids_from_input_ids"):
        raise ValueError(f"{type(model).__name__} does not count its positions from 0; pass position_ids")
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(x for x in rope.values() if isinstance(x, dict))):
        kind = each.get("rope_type", "")
        if kind == "longrope" or "dynamic" in kind:
            limit = each["original_max_position_embeddings"] if kind == "longrope" else config.max_position_embeddings
            if positions.max() >= limit:
                raise UnsupportedError(
                    f"from position {limit} on, each rank would scale a {kind!r} rotary embedding by its own highest "
                    "position; use a fixed scaling, such as 'yarn'"
                )
