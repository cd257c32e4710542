"""One layer's attention and cache write."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import rapt
from rapt.integrations.vllm.metadata import RaptMetadata
from rapt.problem.errors import UnsupportedError

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class RaptImpl(AttentionImpl):
    can_return_lse_for_decode = supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        # vLLM and some of its models read these, and its transformers models set `scale` later.
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.logits_soft_cap, self.sinks = float(scale), logits_soft_cap or None, sinks
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name

        self.has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._fp8, self._left = _FP8.get(kv_cache_dtype), None if sliding_window is None else sliding_window - 1
        # vLLM's window is on both sides of a token that is not causal.
        self._options: dict[str, Any] = {"softcap": self.logits_soft_cap}
        self._options |= {"window": (self._left, self._left), "alibi_slopes": self.alibi_slopes}
        slopes = None if alibi_slopes is None else tuple(map(float, alibi_slopes))
        shapes = num_heads, self.num_kv_heads, head_size, kv_cache_dtype
        self.kind = *shapes, self.logits_soft_cap, sliding_window, slopes
        self._options["invariant"] = bool(envs.VLLM_BATCH_INVARIANT)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.has_cache:
            if (tokens := slot_mapping.shape[0]) < key.shape[0]:
                key, value = key[:tokens], value[:tokens]
            k_cache, v_cache = self._split(kv_cache)
            rapt.write_kv(key, value, k_cache, v_cache, slot_mapping, **self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: RaptMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise UnsupportedError("vLLM asked for a quantised output, which Rapt's back end does not give")
        if attn_metadata is None:  # vLLM is measuring its memory
            return output.zero_()
        return self.attend(layer, query, key, value, kv_cache, attn_metadata, output)

    def attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        step: RaptMetadata,
        output: Tensor,
    ) -> Tensor:
        q, out = query, output
        if (tokens := step.num_actual_tokens) < q.shape[0]:  # a view costs the host as much as a launch
            q, out = q[:tokens], out[:tokens]
        options: dict[str, Any] = self._options | {"scale": self.scale}
        if not self.has_cache:
            self._over_new_keys(q, key, value, step, **options, out=out)
            return output
        kind: Any = self.kind, self.scale, out.shape[-1]
        if step.shard is not None:
            plan = step.plans.plan(layer, kind, options)
            caches, scales = self._split(kv_cache), self._scales(layer)
            older = step.shard.reduce(*plan.run(step.shard.gather(q), *caches, return_lse=True, **scales))
            new = self._over_new_keys(q, key, value, step, **options, causal=step.causal, return_lse=True)
            rapt.merge(*zip(older, new, strict=True), out=out)
            return output
        if step.mm_prefix_range_tensor is not None and layer.use_mm_prefix:
            kind = kind, layer.mm_prefix_clamp_sliding_window
            options |= step.mm_prefix_range_tensor.options(self._left, layer.mm_prefix_clamp_sliding_window)
        plan = step.plans.plan(layer, kind, options)
        plan.run(q, *self._split(kv_cache), sinks=self.sinks, out=out, **self._scales(layer))
        return output

    def _over_new_keys(self, q: Tensor, key: Tensor, value: Tensor, step: RaptMetadata, **options: Any) -> Any:
        offsets = step.query_start_loc
        return rapt.varlen_attention(q, key[: len(q)], value[: len(q)], offsets, offsets, sinks=self.sinks, **options)

    def _split(self, kv_cache: Tensor) -> Sequence[Tensor]:
        """vLLM's cache is [pages, kv_heads, page_size, dim + v_dim], and bytes if it is FP8."""
        rows = (kv_cache if self._fp8 is None else kv_cache.view(self._fp8)).transpose(1, 2)
        return rows.split_with_sizes((self.head_size, rows.shape[3] - self.head_size), 3)

    def _scales(self, layer: Any) -> dict[str, Any]:
        return {} if self._fp8 is None else {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
