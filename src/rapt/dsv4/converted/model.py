"""The layer that replaces transformers' own, and the hook that prepares each call of the model for all such layers."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DeepseekV4Model, DynamicCache

from rapt.dsv4.config import Config
from rapt.dsv4.converted.padding import Padding, read_padding
from rapt.dsv4.converted.past import past_in
from rapt.dsv4.serving import serve
from rapt.dsv4.step import Step
from rapt.dsv4.training import attend_whole
from rapt.dsv4.weights import gate_projections
from rapt.problem.errors import UnsupportedError
from rapt.problem.scalars import wrong_type

POSITIONAL = ("input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds", "use_cache")
PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


@dataclass
class Batch:
    """Reaches the layers in place of the mask."""

    padding: Padding
    advance: Callable[[], dict[torch.device, Step]] | None
    continues: bool  # from tokens in the cache

    @cached_property
    def steps(self) -> dict[torch.device, Step] | None:
        """The cache moves on at the first layer, so that input which the model refuses before then leaves it whole."""
        return None if self.advance is None else self.advance()


class ConvertedAttention(nn.Module):
    """Holds the stock layer's own modules and parameters."""

    def __init__(self, stock: Any, config: Config) -> None:
        super().__init__()
        self.config, self.layer_idx, self.kind = config, stock.layer_idx, config.layer_kinds[stock.layer_idx]
        self.attention_dropout, self.training = stock.attention_dropout, stock.training
        self.sinks, self.compressor = stock.sinks, None
        for name, module in stock.named_children():
            setattr(self, name, module)
        for linear in gate_projections(self):
            linear.register_forward_pre_hook(_widen_input)

    @torch.compiler.disable
    def forward(self, hidden_states: Tensor, attention_mask: object = None, **_: Any) -> tuple[Tensor, None]:
        """`prepare` has dealt with the model's other arguments."""
        batch = attention_mask
        if not isinstance(batch, Batch):
            raise UnsupportedError("a converted layer runs only within a call of its model: model(...), not .forward")
        differentiable = _records_gradient(self, hidden_states, batch.continues)
        x, device = hidden_states.flatten(0, 1), hidden_states.device
        real, closed_up = (None if rows is None else rows.to(device) for rows in batch.padding[1:3])
        packed = x if real is None else x[real]
        if batch.steps is not None:
            with torch.no_grad():
                out = serve(self, packed, batch.steps[device], None, attend=not differentiable)
        if batch.steps is None or differentiable:
            out = attend_whole(self, _spread(packed, closed_up, len(x)).view(hidden_states.shape), None).flatten(0, 1)
            out = out if closed_up is None else out[closed_up]
        return _spread(out, real, len(x)).view(hidden_states.shape), None

    def extra_repr(self) -> str:
        return f"layer_idx={self.layer_idx}, kind={self.kind!r}"


def _spread(packed: Tensor, places: Tensor | None, rows: int) -> Tensor:
    return packed if places is None else packed.new_zeros((rows, packed.shape[1])).index_copy(0, places, packed)


def _records_gradient(module: nn.Module, inputs: Tensor, continues: bool) -> bool:
    recorded = torch.is_grad_enabled() and any(each.requires_grad for each in (inputs, *module.parameters()))
    if recorded and continues:
        raise UnsupportedError(
            "past_key_values holds earlier tokens, which gradients cannot reach; "
            "continue from it under torch.no_grad() or torch.inference_mode()"
        )
    return recorded


def _narrow_output(norm: nn.Module, args: tuple[Tensor, ...], out: Tensor) -> Tensor:
    """`from_pretrained` keeps the norms of a 16-bit model in fp32, and the projections after them refuse the result."""
    return out.to(args[0].dtype)


def _widen_input(linear: Any, args: tuple[Tensor, ...]) -> Tensor | None:
    """In an fp16 model it also keeps the compressors' projections in fp32."""
    return args[0].float() if getattr(getattr(linear, "weight", None), "dtype", None) == torch.float32 else None


def convert(model: object) -> None:
    bodies = (
        [part for part in model.modules() if isinstance(part, DeepseekV4Model)] if isinstance(model, nn.Module) else []
    )
    if not bodies:
        raise wrong_type("model", model, "a transformers DeepseekV4ForCausalLM or DeepseekV4Model")
    body: Any
    for body, config in [(body, Config.from_transformers(body.config)) for body in bodies]:
        if not isinstance(body.layers[0].self_attn, ConvertedAttention):
            # transformers generates past the positions that a config states.
            positions = max(config.max_position_embeddings, Config.max_position_embeddings)
            config = replace(config, max_position_embeddings=positions)
            for layer in body.layers:
                layer.self_attn = ConvertedAttention(layer.self_attn, config)
                layer.input_layernorm.register_forward_hook(_narrow_output)
                layer.post_attention_layernorm.register_forward_hook(_narrow_output)
            body.norm.register_forward_hook(_narrow_output)
            body.register_forward_pre_hook(prepare, with_kwargs=True)


@torch.compiler.disable
def prepare(body: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]] | None:
    call = dict(zip(POSITIONAL, args, strict=False)) | kwargs
    given = [call[name] for name in ("input_ids", "inputs_embeds") if call.get(name) is not None]
    if len(given) != 1 or len(call) != len(args) + len(kwargs):
        return None  # The model refuses these itself.
    inputs, layers = given[0], [layer.self_attn for layer in body.layers]
    _refuse_options(body, call, layers)
    cache = _cache_of(body, call)
    past = None if cache is None else past_in(cache)
    columns, lengths = (past.columns, past.lengths) if past and past.columns else (0, [0] * len(inputs))
    if len(lengths) != len(inputs):
        raise ValueError(f"the batch has {len(inputs)} rows; it must have the {len(lengths)} of past_key_values")
    padding = read_padding(call.get("attention_mask"), call.get("position_ids"), inputs, columns, lengths)
    # Refuses before the cache moves on. Each layer asks again, since a hook may bring in a gradient.
    _records_gradient(body, inputs, columns > 0)
    if padding.precedes_tokens and not columns and any(layer.kind != "sliding" for layer in layers):
        warnings.warn(
            "each row of this padded batch gets the result that it would get alone; the stock model's differs, "
            "as it pools padding into its compressed entries",
            stacklevel=1,
        )
    advance = None
    if past is not None:
        devices = [layer.sinks.device for layer in layers]
        dtype = _dtype_of(body, inputs, devices[0])
        advance = partial(past.advance, layers[0].config, devices, dtype, padding.counts, inputs.shape[1])
    # The model hands on the one value of a dict as it is, and builds no mask of its own.
    return (), call | {"attention_mask": {"rapt": Batch(padding, advance, columns > 0)}, "past_key_values": cache}


def _refuse_options(body: Any, call: dict[str, Any], layers: list[ConvertedAttention]) -> None:
    asked = {
        "output_attentions": call.get("output_attentions", body.config.output_attentions),
        "is_causal=False": call.get("is_causal", getattr(body.config, "is_causal", None)) is False,
        "attention_dropout": any(layer.training and layer.attention_dropout > 0 for layer in layers),
        "offloading of weights": any(layer.sinks.is_meta for layer in layers),
        **{name: call.get(name) is not None for name in PACKING},
    }
    for name, is_asked in asked.items():
        if is_asked:
            raise UnsupportedError(f"{name} was asked for, but a converted DeepSeek-V4 model does not support it")


def _cache_of(body: Any, call: dict[str, Any]) -> object:
    """The one that the model would use."""
    cache, checkpointing = call.get("past_key_values"), body.gradient_checkpointing and body.training
    if cache is not None and checkpointing:
        raise UnsupportedError("past_key_values was given, but gradient checkpointing runs without a cache")
    wanted = body.config.use_cache if call.get("use_cache") is None else call["use_cache"]
    return DynamicCache(config=body.config) if cache is None and wanted and not checkpointing else cache


def _dtype_of(body: Any, inputs: Tensor, device: torch.device) -> torch.dtype:
    """That of the projections' results."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return inputs.dtype if inputs.is_floating_point() else body.embed_tokens.weight.dtype
