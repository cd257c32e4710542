"""Rapt as the `core_attention` of a Megatron-Core layer spec. Importing this needs megatron-core."""

# mypy: disable-error-code="import-not-found, import-untyped"

from contextlib import nullcontext
from typing import Any, cast

import megatron.core.transformer.dot_product_attention as theirs
from megatron.core import tensor_parallel
from torch import Tensor

import rapt
from rapt.integrations._refusals import refuse
from rapt.problem.errors import UnsupportedError

__all__ = ["DotProductAttention"]

_CAUSAL_TYPES = ("causal", "padding_causal", "causal_bottom_right")


class DotProductAttention(theirs.DotProductAttention):
    """Megatron's own module, with its parameters and checkpoints, and Rapt in place of its forward pass."""

    def __init__(
        self, config: Any, *args: Any, k_channels: int | None = None, v_channels: int | None = None, **kwargs: Any
    ) -> None:
        """Latent attention passes the two head dims, which Rapt reads from the tensors."""
        _refuse_context_parallelism("context_parallel_size", config.context_parallel_size)
        for name in ("qk_clip", "log_max_attention_logit"):
            if getattr(config, name, False):
                raise UnsupportedError(f"{name} is set, but this module does not record the largest logits")
        super().__init__(config, *args, **kwargs)
        # Query-key layer scaling divides the scores and then multiplies them again, to keep them within fp16.
        self._scale = self.softmax_scale * (self.scale_mask_softmax.scale or 1)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """Takes [tokens, batch, heads, dim], or packed [tokens, heads, dim], and joins the output's last two axes."""
        options = {
            "causal": (attn_mask_type or self.attn_mask_type).name in _CAUSAL_TYPES,
            "window": self.scale_mask_softmax.window_size,
            "scale": self._scale,
            "softcap": getattr(self.config, "attn_logit_softcapping", None),
            "sinks": self.softmax_offset,
            "dropout_p": self.attention_dropout.p if self.training else 0.0,
            "deterministic": self.config.deterministic_mode or None,
        }
        # Ranks that hold different heads must drop different weights.
        forks = options["dropout_p"] > 0 and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else nullcontext():
            if packed_seq_params is not None:
                refuse("packed_seq_params says what each token sees", attention_mask=attention_mask)
                refuse("packed sequences take no bias", attention_bias=attention_bias)
                return _attend_packed(query, key, value, packed_seq_params, options).flatten(-2)
            hidden = attention_mask[1] if isinstance(attention_mask, tuple) else attention_mask  # queries', keys'
            options |= {"mask": None if hidden is None else ~hidden, "bias": attention_bias}
            return cast(Tensor, rapt.attention(query, key, value, layout="sbhd", **options)).flatten(-2)


def _attend_packed(query: Tensor, key: Tensor, value: Tensor, packing: Any, options: dict[str, Any]) -> Tensor:
    if packing.qkv_format != "thd":
        raise UnsupportedError(f"packed_seq_params has qkv_format={packing.qkv_format!r}; it must be 'thd'")
    _refuse_context_parallelism("local_cp_size", getattr(packing, "local_cp_size", None) or 1)
    q_offsets, q_lens = _offsets_and_lengths(packing.cu_seqlens_q, packing.cu_seqlens_q_padded)
    kv_offsets, kv_lens = _offsets_and_lengths(packing.cu_seqlens_kv, packing.cu_seqlens_kv_padded)
    out = rapt.varlen_attention(query, key, value, q_offsets, kv_offsets, q_lens=q_lens, kv_lens=kv_lens, **options)
    return cast(Tensor, out)


def _offsets_and_lengths(real: Tensor, padded: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return (real, None) if padded is None else (padded, real.diff())


def _refuse_context_parallelism(name: str, ranks: int) -> None:
    if ranks > 1:
        raise UnsupportedError(f"{name} is {ranks}, but this module sees only its own rank's keys; it must be 1")
