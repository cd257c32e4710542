"""The layer that replaces transformers' own, and the hook that prepares each call of the model for all such layers."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from rapt.dsv4.config import Config
from rapt.dsv4.converted.padding import Padding, read_padding
from rapt.dsv4.converted.past import past_in
from rapt.dsv4.converted.releases import POOLS_PADDING, forward_parameters, model_class, unsupported_release
from rapt.dsv4.fusion import refuse_bypassed, why_not_stock, why_not_stock_forward
from rapt.dsv4.serving import keep_tokens, serve
from rapt.dsv4.step import Step
from rapt.dsv4.training import attend_whole
from rapt.dsv4.weights import fp32_projections, gate_projections, input_projections
from rapt.problem.errors import UnsupportedError
from rapt.problem.scalars import wrong_type

POSITIONAL, CACHE = forward_parameters()
PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


@dataclass
class Batch:
    """Reaches the layers among the keyword arguments that the model hands on."""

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
        # The same dicts, so that hooks from before the switch still run and their handles still remove them.
        of_calls = [name for name in vars(nn.Module()) if "forward" in name or "backward" in name]
        vars(self).update({name: vars(stock)[name] for name in of_calls})

    @torch.compiler.disable
    def forward(self, hidden_states: Tensor, rapt_batch: Batch | None = None, **_: Any) -> tuple[Tensor, None]:
        """`prepare` has dealt with the model's other arguments."""
        if (batch := rapt_batch) is None:
            raise unsupported_release(
                "a converted layer runs only within a call of its model: model(...), not .forward. "
                "If this was one, the model did not hand its keyword arguments on to the layer"
            )
        differentiable = _records_gradient(self, hidden_states, batch.continues)
        x, device = hidden_states.flatten(0, 1), hidden_states.device
        real, closed_up = (None if rows is None else rows.to(device) for rows in batch.padding[1:3])
        packed = x if real is None else x[real]
        step = None if batch.steps is None else batch.steps[device]
        if step is not None and not differentiable:
            with torch.no_grad():
                out = serve(self, packed, step, None)
        else:
            keep = None if step is None else partial(self._keep, packed, step, closed_up)
            whole = _spread(packed, closed_up, len(x)).view(hidden_states.shape)
            out = _pack(attend_whole(self, whole, None, keep), closed_up)
        return _spread(out, real, len(x)).view(hidden_states.shape), None

    @torch.no_grad()
    def _keep(self, packed: Tensor, step: Step, places: Tensor | None, kv: Tensor, gates: Sequence[Tensor]) -> None:
        keep_tokens(self, packed, step, _pack(kv, places), [_pack(gate, places).contiguous() for gate in gates])

    def extra_repr(self) -> str:
        return f"layer_idx={self.layer_idx}, kind={self.kind!r}"


def _pack(whole: Tensor, places: Tensor | None) -> Tensor:
    return whole.flatten(0, 1) if places is None else whole.flatten(0, 1)[places]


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


def convert(model: object, numerics: str) -> None:
    bodies = (
        [part for part in model.modules() if isinstance(part, model_class())] if isinstance(model, nn.Module) else []
    )
    if not bodies:
        raise wrong_type("model", model, "a transformers DeepseekV4ForCausalLM or DeepseekV4Model")
    for part in cast(nn.Module, model).modules():
        if isinstance(part, ConvertedAttention) and part.config.numerics != numerics:
            raise ValueError(f"numerics is {numerics!r}, but the model was converted with {part.config.numerics!r}")
    body: Any
    bodies = [body for body in bodies if not any(isinstance(part, ConvertedAttention) for part in body.modules())]
    # All that can be refused comes first, so that a model is never left half switched.
    for body, attentions in [(body, _attentions_for(body, numerics)) for body in bodies]:
        for layer, attention in zip(body.layers, attentions, strict=True):
            layer.self_attn = attention
            for linear in gate_projections(attention)[len(fp32_projections(attention)) :]:
                linear.register_forward_pre_hook(_widen_input)
            layer.input_layernorm.register_forward_hook(_narrow_output)
            layer.post_attention_layernorm.register_forward_hook(_narrow_output)
        body.norm.register_forward_hook(_narrow_output)
        body.register_forward_pre_hook(prepare, with_kwargs=True)


def _attentions_for(body: Any, numerics: str) -> list[ConvertedAttention]:
    config = Config.from_transformers(body.config)
    # transformers generates past the positions that a config states.
    positions = max(config.max_position_embeddings, Config.max_position_embeddings)
    config = replace(config, max_position_embeddings=positions, numerics=numerics)
    return [_attention_for(index, layer.self_attn, config) for index, layer in enumerate(body.layers)]


def _attention_for(index: int, stock: Any, config: Config) -> ConvertedAttention:
    reason = why_not_stock_forward(stock)
    if not reason and not isinstance(getattr(stock, "sinks", None), nn.Parameter):
        reason = "has sinks that are not a plain parameter"
    if reason:
        raise UnsupportedError(f"layer {index}'s self_attn {reason}, which Rapt's layer cannot take over")
    try:
        attention = ConvertedAttention(stock, config)
        refuse_bypassed(attention, cached=False)
        input_projections(attention)
    except AttributeError as error:
        raise unsupported_release(f"layer {index}'s self_attn is not laid out as Rapt expects: {error}") from error
    return attention


@torch.compiler.disable
def prepare(body: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]] | None:
    call = dict(zip(POSITIONAL, args, strict=False)) | kwargs
    given = [call[name] for name in ("input_ids", "inputs_embeds") if call.get(name) is not None]
    if len(given) != 1 or len(call) != len(args) + len(kwargs):
        return None  # The model refuses these itself.
    inputs, layers = given[0], [layer.self_attn for layer in body.layers]
    _refuse_options(body, call, layers)
    # transformers still takes the old name where it has a new one.
    name = "past_key_values" if "past_key_values" in call and CACHE not in call else CACHE
    cache = _cache_of(body, call.get(name), call.get("use_cache"))
    _refuse_bypassed(body, layers, cached=cache is not None)
    past = None if cache is None else past_in(cache)
    columns, lengths = (past.columns, past.lengths) if past and past.columns else (0, [0] * len(inputs))
    if len(lengths) != len(inputs):
        raise ValueError(f"the batch has {len(inputs)} rows; it must have the {len(lengths)} of past_key_values")
    padding = read_padding(call.get("attention_mask"), call.get("position_ids"), inputs, columns, lengths)
    # Refuses before the cache moves on. Each layer asks again, since a hook may bring in a gradient.
    _records_gradient(body, inputs, columns > 0)
    if POOLS_PADDING and padding.precedes_tokens and not columns and any(layer.kind != "sliding" for layer in layers):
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
    # Given a dict of masks, the model builds none of its own.
    batch = Batch(padding, advance, columns > 0)
    return (), call | {"attention_mask": {"sliding_attention": None}, name: cache, "rapt_batch": batch}


def _refuse_bypassed(body: Any, layers: list[ConvertedAttention], cached: bool) -> None:
    """Each layer would refuse too, but only once the cache has moved on."""
    if reason := why_not_stock(body.rotary_emb):
        raise UnsupportedError(f"the model's rotary_emb {reason}, but Rapt takes its rotary angles from the config")
    for layer in layers:
        refuse_bypassed(layer, cached)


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


def _cache_of(body: Any, cache: object, use_cache: bool | None) -> object:
    """The one that the model would use."""
    checkpointing = body.gradient_checkpointing and body.training and torch.is_grad_enabled()
    if cache is not None and checkpointing:
        raise UnsupportedError("past_key_values was given, but gradient checkpointing runs without a cache")
    wanted = body.config.use_cache if use_cache is None else use_cache
    return DynamicCache(config=body.config) if cache is None and wanted and not checkpointing else cache


def _dtype_of(body: Any, inputs: Tensor, device: torch.device) -> torch.dtype:
    """That of the projections' results."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return inputs.dtype if inputs.is_floating_point() else body.embed_tokens.weight.dtype
