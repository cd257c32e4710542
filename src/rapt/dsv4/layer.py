"""The attention module."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from rapt.dispatch.registry import BACKENDS
from rapt.dsv4.config import Config, check_config, check_layer_index
from rapt.dsv4.fusion import uncalled_modules, why_not_stock
from rapt.dsv4.projections import GroupedLinear, join_weights, stand_alone
from rapt.dsv4.serving import serve
from rapt.dsv4.step import Step
from rapt.dsv4.training import attend_whole
from rapt.dsv4.weights import input_projections, make_compressor, query_projections
from rapt.problem.scalars import check_choice
from rapt.problem.tracing import outside_graphs


class Attention(nn.Module):
    """One DeepSeek-V4 attention layer, with the `state_dict` of transformers' `DeepseekV4Attention`.

    Args:
        config: The model's sizes.
        layer_idx: Its place in the model, which gives its kind and its share of a cache.
        device: Of the parameters.
        dtype: Of the parameters.
    """

    def __init__(
        self,
        config: Config,
        layer_idx: int,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.config = check_config(config)
        self.layer_idx = check_layer_index("layer_idx", layer_idx, config)
        self.kind = config.layer_kinds[layer_idx]
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        all_heads, all_groups = config.num_attention_heads * config.head_dim, config.o_groups * config.o_lora_rank
        self.sinks = nn.Parameter(torch.zeros(config.num_attention_heads, **factory))
        self.q_a_proj = nn.Linear(config.hidden_size, config.q_lora_rank, bias=False, **factory)
        self.q_a_norm = nn.RMSNorm(config.q_lora_rank, config.rms_norm_eps, **factory)
        self.q_b_proj = nn.Linear(config.q_lora_rank, all_heads, bias=False, **factory)
        self.kv_proj = nn.Linear(config.hidden_size, config.head_dim, bias=False, **factory)
        self.kv_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps, **factory)
        self.o_a_proj = GroupedLinear(all_heads // config.o_groups, all_groups, bias=False, **factory)
        self.o_b_proj = nn.Linear(all_groups, config.hidden_size, bias=False, **factory)
        self.compressor = make_compressor(config, self.kind, **factory)
        self._join_weights()
        self.register_state_dict_post_hook(stand_alone)

    def forward(self, hidden_states: Tensor, step: Step | None = None, *, pipeline: str | None = None) -> Tensor:
        """Returns a tensor of the shape of hidden_states.

        Args:
            hidden_states: With a step, its packed new tokens, [step.tokens, hidden]; a padding row gives 0. Without,
                whole sequences, [batch, tokens, hidden].
            step: From a `Cache`, which then keeps the tokens. Only a call without one is differentiable.
            pipeline: Forces the back end "hopper", "portable" or "torch".
        """
        if pipeline is not None:
            check_choice("pipeline", pipeline, BACKENDS)
        run: Callable[..., Tensor] = attend_whole if step is None else serve
        # A tracer could follow neither the books nor the kernels that write in place.
        run = outside_graphs(run)
        return run(self, hidden_states, pipeline) if step is None else run(self, hidden_states, step, pipeline)

    def extra_repr(self) -> str:
        return f"layer_idx={self.layer_idx}, kind={self.kind!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A move or a cast gives each parameter a buffer of its own."""
        super()._apply(fn, recurse)
        self._join_weights()
        return self

    def _join_weights(self) -> None:
        if any(why_not_stock(module) for _, module in uncalled_modules(self)):
            return  # A wrapper may hide the projections. The next call names it.
        join_weights(input_projections(self))
        join_weights(query_projections(self))
